"""Every handler, started as the default container starts it. `-k NAME` runs one."""

import io

import pytest
from PIL import Image

from handlerkit.common.runtime import read_lock
from handlerkit.container import CONTAINER
from handlerkit.container.resolver import parse_pins
from handlerkit.workspace import all_handlers
from handlerkit.workspace.request_file import read_requests
from support import ROOT, write_files

pytestmark = pytest.mark.container


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("handler", all_handlers(ROOT), ids=lambda handler: handler.name)
def test_answers_its_examples_and_leaves_the_server_alone(container, handler):
    if handler.manifest.runtime.packages and (torch := parse_pins(read_lock(handler.folder)[1]).get("torch")):
        pytest.skip(f"{handler.name}'s lock names its own torch {torch.version}, a CUDA build of several GB")

    with container.load(handler.name, demo=True) as endpoint:
        files = contents(endpoint.folder)
        assert handler.examples
        for example in handler.examples:
            for line in read_requests(example):
                reply = endpoint(line.body)
                for item in reply if isinstance(reply, list) else [reply]:
                    assert isinstance(item["generated_text"], str), example.name
        with pytest.raises(ValueError, match="temperature"):
            endpoint({"inputs": "Hello", "parameters": {"temperature": "warm"}})
        report = endpoint.report()

    assert report["after"] == report["before"]
    assert report["after"]["imported"]["transformers"] == CONTAINER.packages["transformers"]
    assert report["after"]["imported"]["torch"].startswith(CONTAINER.packages["torch"])
    assert not report["writable"]
    assert contents(endpoint.folder) == files


PROBE = """
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from common.endpoint import Endpoint


class EndpointHandler(Endpoint):
    def load(self, settings):
        pass

    def __call__(self, data):
        if self._child:
            return self._child(data)
        from importlib.metadata import version

        seen = data["inputs"]
        seen = list(seen) if isinstance(seen, bytes) else list(seen.getpixel((0, 0)))
        return {"seen": seen, "versions": [version(name) for name in ("transformers", "torch")]}
"""


def test_bytes_and_images_reach_the_private_transformers_on_the_hosts_torch(container, tmp_path):
    lock = (ROOT / "handlers/teapot/runtime.lock").read_text()
    manifest = '[runtime]\npackages = ["transformers>=5"]'
    folder = write_files(tmp_path, {"handler.py": PROBE, "endpoint.toml": manifest, "runtime.lock": lock})
    Image.new("RGB", (2, 2), (1, 2, 3)).save(png := io.BytesIO(), format="PNG")

    with container.load(folder) as endpoint:
        assert endpoint.post(b"\x00\xff", "audio/wav")["seen"] == [0, 255]
        reply = endpoint.post(png.getvalue(), "image/png")

    assert reply["seen"] == [1, 2, 3]
    assert reply["versions"][0] == parse_pins(lock)["transformers"].version
    assert reply["versions"][1].startswith(CONTAINER.packages["torch"])
