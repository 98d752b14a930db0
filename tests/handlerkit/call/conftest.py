import json
import threading
from dataclasses import dataclass

import pytest

from handlerkit.cli import main
from support.loopback import Refusal, Service, route


class Echo(Service):
    """Replies with the `inputs` that it got. `before(inputs)` may hold a request back."""

    def __init__(self):
        super().__init__()
        self.before = lambda inputs: None
        self.release = threading.Event()

    @property
    def asked(self):
        return [request.json["inputs"] for request in self.requests]

    def close(self):
        self.release.set()
        super().close()

    @route("POST", "/.*")
    def _answer(self, request):
        inputs = request.json["inputs"]
        self.before(inputs)
        if inputs == "bad":
            raise Refusal(400, "inputs is bad")
        return inputs if isinstance(inputs, dict) else {"echo": inputs}


@dataclass
class Result:
    code: int
    replies: list
    log: str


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
        out, log = capsys.readouterr()
        return Result(code, [json.loads(line) for line in out.split("\n") if line], log)

    return run


@pytest.fixture
def requests(tmp_path):
    def write(*inputs):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps({"inputs": each}) + "\n" for each in inputs))
        return tmp_path / "in.jsonl"

    return write
