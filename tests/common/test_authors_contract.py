"""What someone who subclasses `Endpoint` may rely on."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from common.errors import Refusal
from common.hosting.child import Child
from support import ROOT, cli, write_files

BASE = """
from common.endpoint import Endpoint

class Base(Endpoint):
    def __init_subclass__(cls, **options):
        super().__init_subclass__(**options)

    def load(self, settings):
        pass

    def predict(self, request):
        return {"summary": self.manifest.summary, "folder": str(self.folder)}
"""
# As hf-serve loads it: the module is not registered.
UNREGISTERED = """
import importlib.util, json, sys
spec = importlib.util.spec_from_file_location("handler.EndpointHandler", sys.argv[1] + "/handler.py")
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
print(json.dumps(module.EndpointHandler(sys.argv[2])({"inputs": {}})))
"""
OVERRIDING = """
from common.endpoint import Endpoint, Refusal

class EndpointHandler(Endpoint):
    def __init__(self, path):
        super().__init__(path)
        self.mark = self.loaded + "!"
        with open(path + "/starts", "a") as starts:
            starts.write("x")

    def load(self, settings):
        self.loaded = "loaded"

    def predict(self, request):
        return {"text": ""}

    def __call__(self, data):
        if data == "refuse":
            raise Refusal("It is wrong.", "Mend it.", kind="mine")
        return {"text": super().__call__(data)["text"] + self.mark}
"""


@pytest.fixture
def page(tmp_path):
    """The example in docs/write-a-handler.md, as a folder."""
    text = (ROOT / "docs/write-a-handler.md").read_text()
    return write_files(tmp_path / "words", dict(re.findall(r"`(\w+\.py)`:\n\n```python\n(.*?)```", text, re.DOTALL)))


@pytest.mark.parametrize("module", ["common.base", "team.base"])
@pytest.mark.parametrize("use", ["class EndpointHandler(Base): pass", "EndpointHandler = Base"])
@pytest.mark.parametrize("bundled", [True, False], ids=["bundle", "workspace"])
def test_an_inherited_load_finds_the_handlers_folder(tmp_path, module, use, bundled):
    folder = tmp_path / "handlers/mine"
    root = folder if bundled else tmp_path
    shutil.copytree(ROOT / "common", root / "common")
    write_files(root, {module.replace(".", "/") + ".py": BASE})
    write_files(folder, {"handler.py": f"from {module} import Base\n{use}", "endpoint.toml": 'summary = "Mine"'})
    model_path = folder if use == "EndpointHandler = Base" and not bundled else tmp_path / "weights"

    reply = subprocess.check_output([sys.executable, "-c", UNREGISTERED, folder, model_path], cwd=root)

    assert json.loads(reply) == {"summary": "Mine", "folder": str(folder), "warnings": []}


@pytest.mark.parametrize("runtime", ["host", "private"])
def test_overrides_run_once_and_refusals_keep_their_parts(tmp_path, runtime):
    write_files(tmp_path, {"handler.py": OVERRIDING, "runtime.lock": "# format: 1\n"})
    variables = {"HANDLER_RUNTIME": runtime, "HANDLER_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    child = Child(tmp_path, tmp_path, os.environ | variables)
    try:
        assert child({"inputs": {}}) == {"text": "loaded!"}
        with pytest.raises(Refusal) as raised:
            child("refuse")
    finally:
        child.close()
    assert (raised.value.problem, raised.value.fix, raised.value.kind) == ("It is wrong.", "Mend it.", "mine")
    assert (tmp_path / "starts").read_text() == "x"


def test_the_documented_handler_runs(page):
    done = cli("run", page, "-", stdin='{"inputs": "the cat sat on a mat", "min_length": 3}\n{"inputs": " "}')
    counted, refused = map(json.loads, done.stdout.splitlines())
    assert counted == {"words": 3, "warnings": []}
    assert "blank" in refused["error"] and "Traceback" not in done.stderr


def test_mypy_accepts_the_documented_and_a_bare_handler_and_rejects_wrong_ones(page, tmp_path):
    good = (page / "handler.py").read_text()
    variants = {
        "bare.py": good.replace("Endpoint[Settings, Request]", "Endpoint"),
        "wrong_settings.py": good.replace("settings: Settings", "settings: Request"),
        "wrong_item.py": good.replace("Endpoint[Settings, Request]", "Endpoint[Settings, Request, int]"),
        "wrong_field.py": good.replace("request.min_length", "request.shortest"),
        "wrong_order.py": good.replace("Endpoint[Settings, Request]", "Endpoint[Request, Settings]"),
    }
    write_files(page, variants)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--no-site-packages", "."]
    done = subprocess.run(command, cwd=page, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True, text=True)
    rejected = set(re.findall(r"^(\w+\.py):\d+: error", done.stdout, re.MULTILINE))
    assert rejected == {name for name in variants if name.startswith("wrong")}, done.stdout
