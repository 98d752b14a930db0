"""Every handler, started as the default container starts it. `-k NAME` runs one."""

import io
import re

import pytest
from PIL import Image

from handlerkit.container import CONTAINER
from handlerkit.container.resolver import parse_pins
from handlerkit.local.rehearsal.diagnosis import Broke
from handlerkit.local.rehearsal.session import Rehearsal
from handlerkit.workspace import Handler, all_handlers
from handlerkit.workspace.packaged import TEMPLATES
from support import ROOT, cli, write_files

pytestmark = pytest.mark.container


@pytest.mark.parametrize("handler", [*all_handlers(ROOT), Handler(TEMPLATES / "starter")], ids=lambda each: each.name)
def test_it_answers_its_examples_and_leaves_the_server_alone(handler):
    result = cli("rehearse", handler.folder, "--demo")

    assert result.returncode == 0, result.stdout + result.stderr
    answered, sent, gigabytes = re.search(
        r"(\d+) of (\d+) examples answered, peak memory (\S+)", result.stdout
    ).groups()
    assert int(answered) == int(sent) >= len(handler.examples) > 0 and float(gigabytes) > 0.3
    assert "Using the private runtime" in result.stderr
    assert f"transformers {CONTAINER.packages['transformers']}." in result.stderr.splitlines()[-1]


PROBE = """
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))

from common import request
from common.endpoint import Endpoint
from common.fields import field


@dataclass(kw_only=True)
class Request(request.Request):
    file: Any = field(bare=True, media="embedded")


class EndpointHandler(Endpoint):
    request_type = Request

    def load(self, settings):
        pass

    def predict(self, item):
        seen = list(item.file) if isinstance(item.file, bytes) else list(item.file.getpixel((0, 0)))
        return {"seen": seen, "versions": [version(name) for name in ("transformers", "torch")]}
"""


def test_the_private_runtime_gets_bytes_and_images_on_the_hosts_torch_and_names_a_failing_line(tmp_path):
    lock = (ROOT / "handlers/teapot/runtime.lock").read_text()
    files = {"endpoint.toml": '[runtime]\npackages = ["transformers>=5"]', "runtime.lock": lock}
    files |= {"handler.py": PROBE, "requirements.txt": (ROOT / "handlers/teapot/requirements.txt").read_text()}
    Image.new("RGB", (2, 2), (1, 2, 3)).save(png := io.BytesIO(), format="PNG")

    with Rehearsal(Handler(write_files(tmp_path, files))) as endpoint:
        assert endpoint.post(b"\x00\xff", "audio/wav")["seen"] == [0, 255]
        reply = endpoint.post(png.getvalue(), "image/png")
        with pytest.raises(Broke) as failure:
            endpoint({"inputs": "text"})
        installed = [path.name.partition("-")[0] for path in endpoint.layer.packages.glob("*.dist-info")]

    assert reply["seen"] == [1, 2, 3]
    assert reply["versions"][0] == parse_pins(lock)["transformers"].version
    assert reply["versions"][1].startswith(CONTAINER.packages["torch"])
    assert (failure.value.place, failure.value.kind) == ("handler.py:27", "AttributeError")
    assert installed == ["uv"]
