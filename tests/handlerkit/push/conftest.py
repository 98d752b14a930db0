import pytest

from support import write_files
from support.hub import Hub
from support.tool import in_process

HANDLER = """\
from common import {module}


class EndpointHandler:
    def __init__(self, path):
        pass

    def __call__(self, data):
        return {module}.VALUE
"""


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        hub.patch(monkeypatch)
        yield hub


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The handlers `one` and `two`, each of which vendors a module of its own."""
    files = {"common/__init__.py": "", "common/first.py": "VALUE = 1\n", "common/second.py": "VALUE = 2\n"}
    for name, module in (("one", "first"), ("two", "second")):
        files[f"handlers/{name}/handler.py"] = HANDLER.format(module=module)
        files[f"handlers/{name}/endpoint.toml"] = f'repo = "acme/{name}"\n'
    monkeypatch.chdir(write_files(tmp_path / "workspace", files))
    return tmp_path / "workspace"


@pytest.fixture
def repo(hub):
    """The repo of `one`, which holds someone's model."""
    model = {
        "README.md": "# My model\n",
        "config.json": "{}",
        "model.safetensors": b"\0only copy",
        "notes.txt": "mine\n",
    }
    return hub.seed("acme/one", model)


@pytest.fixture
def tool(hub, workspace, monkeypatch, capsys):
    return in_process(monkeypatch, capsys)


@pytest.fixture
def push(tool):
    """Without the checks, which have tests of their own."""
    return lambda *arguments: tool("push", "--no-check", *arguments)
