import json
import threading
from dataclasses import dataclass

import pytest

from handlerkit.cli import main
from support import write_files
from support.loopback import Refusal, Service, route
from support.serving import PLAIN


class Echo(Service):
    """Replies with the `inputs` that it got. `before(inputs)` may hold a request back.

    Set `reply` to answer otherwise, and `fields` to declare them as `serve` does.
    """

    def __init__(self):
        super().__init__()
        self.before = lambda inputs: None
        self.reply = lambda inputs: inputs if isinstance(inputs, dict) else {"echo": inputs}
        self.fields = None
        self.release = threading.Event()

    @property
    def asked(self):
        return [body["inputs"] for body in self.bodies]

    @property
    def bodies(self):
        return [request.json for request in self.seen("^POST")]

    def close(self):
        self.release.set()
        super().close()

    @route("POST", "/.*")
    def _answer(self, request):
        inputs = request.json["inputs"]
        self.before(inputs)
        if inputs == "bad":
            raise Refusal(400, "inputs is bad")
        return self.reply(inputs)

    @route("GET", "/openapi.json")
    def _document(self, request):
        if self.fields is None:
            raise Refusal(404, "Not Found")
        return {"components": {"schemas": {"Fields": {"properties": self.fields}}}}


@dataclass
class Result:
    code: int
    out: str
    log: str

    @property
    def replies(self):
        return [json.loads(line) for line in self.out.split("\n") if line]


@pytest.fixture
def echo():
    with Echo() as service:
        yield service


@pytest.fixture
def other():
    with Echo() as service:
        yield service


@pytest.fixture
def tool(cloud, capsys, tmp_path, monkeypatch):
    """Runs handlerkit in this process, in an empty folder, signed in to the loopback Hub."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main([str(each) for each in arguments])
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def requests(tmp_path):
    def write(*inputs):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps({"inputs": each}) + "\n" for each in inputs))
        return tmp_path / "in.jsonl"

    return write


@pytest.fixture
def deploy(cloud, tmp_path):
    """Runs the workspace's handler `plain` as the endpoint `name`, with `version` in its replies."""
    write_files(tmp_path / "handlers/plain", PLAIN)

    def start(name, version="v1"):
        folder = write_files(tmp_path / "repos" / name, {"handler.py": PLAIN["handler.py"].replace("v1", version)})
        cloud.hub.seed(f"tester/{name}", folder)
        hardware = {"accelerator": "cpu", "instance_size": "x1", "instance_type": "intel-spr"}
        cloud.hub.api().create_inference_endpoint(
            name, repository=f"tester/{name}", framework="custom", region="us", env={}, **hardware
        )
        assert cloud[f"tester/{name}"].settle() == "running"
        return cloud[f"tester/{name}"]

    return start


@pytest.fixture
def deployed(deploy):
    return deploy("plain")
