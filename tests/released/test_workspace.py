"""A workspace, handlers and receipts that the released tool made, taken up by this one."""

import json
import subprocess
import sys

import pytest

from support import cli, write_files
from support.hub import Hub
from support.released import write_released

pytestmark = pytest.mark.slow

COUNTER = """
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from common import request
from common.endpoint import Endpoint
from common.fields import field


@dataclass(kw_only=True)
class Request(request.Request):
    text: str = field(help="The text.", bare=True)


class EndpointHandler(Endpoint):
    request_type = Request

    def load(self, settings):
        pass

    def predict(self, item):
        return {"words": len(item.text.split())}
"""


@pytest.fixture(scope="module")
def released_tool(tmp_path_factory):
    """The variables under which `cli` runs the released tool."""
    folder = tmp_path_factory.mktemp("released")
    write_released(folder, "common", "handlers", "scripts")
    return {"PYTHONPATH": str(folder / "scripts")}


@pytest.fixture
def root(tmp_path, released_tool):
    succeed("init", tmp_path, env=released_tool)
    assert not (tmp_path / "common/errors.py").exists()
    return tmp_path


def succeed(*arguments, **options):
    result = cli(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_it_runs_checks_pushes_and_refreshes(root, released_tool):
    files = {"handler.py": COUNTER, "endpoint.toml": 'repo = "counter"', "examples/1.json": '{"inputs": "a b c"}'}
    folder = write_files(root / "handlers/counter", files)
    write_files(root, {"common/mine.py": "MINE = 1\n"})
    with Hub() as hub:
        options = {"cwd": root, "env": hub.environ()}
        succeed("push", "--create", cwd=root, env=hub.environ() | released_tool)
        repo = hub.repos["tester/counter"]
        assert "up to date" in succeed("push", **options)

        for step in ("before", "after"):
            assert json.loads(succeed("run", "counter", **options))["words"] == 3
            assert succeed("check", **options) == "counter: ok\n"
            write_files(folder, {"notes.txt": step})
            succeed("push", **options)
            assert repo.files["notes.txt"] == step.encode()
            assert ("common/errors.py" in repo.files) == (step == "after")
            succeed("refresh", **options)

        assert (root / "common/mine.py").is_file()
        generated_tests = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=root, capture_output=True)
        assert b"1 passed" in generated_tests.stdout


@pytest.mark.parametrize("newer", ['deploy.access = "public"', 'bundle.exclude = ["notes"]'])
def test_a_key_that_its_common_would_refuse_is_not_shipped(root, newer):
    write_files(root / "handlers/counter", {"handler.py": COUNTER, "endpoint.toml": f'repo = "counter"\n{newer}'})
    with Hub() as hub:
        for command in (["push", "--create", "--no-check"], ["build", "counter", "--out", "out"]):
            result = cli(*command, cwd=root, env=hub.environ())
            assert result.returncode == 1 and "handlerkit refresh" in result.stderr
        assert not hub.repos


@pytest.mark.model
@pytest.mark.parametrize(
    ("source", "answer"), [([], "Paris"), (["--from", "teapot"], "1889")], ids=["starter", "teapot"]
)
def test_a_released_handler_answers_on_its_own_common_and_on_ours(root, released_tool, source, answer):
    succeed("new", "old", *source, cwd=root, env=released_tool)
    for _ in ("before", "after"):
        assert "old: ok" in succeed("check", "--demo", cwd=root)
        assert answer in json.loads(succeed("run", "old", "--demo", cwd=root))["generated_text"]
        succeed("refresh", cwd=root)
