"""Workspaces, handlers and receipts that the released tools made, taken up by this one."""

import json
import os
import subprocess
import sys

import pytest

from common.source import Source
from handlerkit.checks import check_handler
from handlerkit.cli import main
from handlerkit.workspace import find_handler, starter_hashes
from handlerkit.workspace.baseline import Baseline
from handlerkit.workspace.bundle import build_bundle
from handlerkit.workspace.packaged import files_under
from handlerkit.workspace.refresh import plan_refresh
from support import cli, write_files
from support.hub import Hub
from support.released import FIRST, SECOND, write_released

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


COPIES = ["teapot", "sinllama_mcq", "vision_chat", "audio_flamingo", "nemotron_voicechat"]
MODELS = {
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "pipeline": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
RUN_EACH = "import json, sys; from handlerkit.cli import main; sys.exit(any(map(main, json.loads(sys.argv[1]))))"


def run_released(commit, source, commands, *, cwd, env=None):
    """In one process, which saves the start-up of each."""
    write_released(source, "common", "handlers", "scripts", commit=commit)
    environ = {**os.environ, **(env or {}), "PYTHONPATH": str(source / "scripts")}
    subprocess.run([sys.executable, "-P", "-c", RUN_EACH, json.dumps(commands)], cwd=cwd, env=environ, check=True)


def succeed(*arguments, **options):
    result = cli(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("commit", [FIRST, SECOND])
def test_it_is_refused_until_refresh_and_then_pushes_over_its_receipt(tmp_path, commit):
    files = {"handler.py": COUNTER, "endpoint.toml": 'repo = "counter"', "examples/1.json": '{"inputs": "a b c"}'}
    root = tmp_path / "workspace"
    write_files(root / "handlers/counter", files)
    with Hub() as hub:
        options = {"cwd": root, "env": hub.environ()}
        run_released(commit, tmp_path / "tool", [["init", "."], ["push", "--create"]], **options)
        repo = hub.repos["tester/counter"]
        pushed = repo.head
        write_files(root, {"common/mine.py": "MINE = 1\n"})

        for command in (["push", "--no-check"], ["run", "counter"]):
            result = cli(*command, **options)
            assert result.returncode == 1 and "handlerkit refresh" in result.stderr
        assert repo.head is pushed

        assert "## 0.2.0" in succeed("refresh", **options)
        assert (root / "common/mine.py").is_file()
        assert succeed("check", **options) == "counter: ok\n"
        succeed("push", **options)
        assert "common/hosting/runtime.py" in repo.files and "common/runtime.py" not in repo.files
        if commit == FIRST:  # Its generated test imports a private module that has moved.
            (root / "tests/test_handlers.py").unlink()
            succeed("init", ".", **options)
        generated_tests = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=root, capture_output=True)
        assert b"1 passed" in generated_tests.stdout


def test_an_edit_follows_a_module_that_has_moved(tmp_path):
    write_released(tmp_path, "common", commit=SECOND)
    old = Baseline("0.1.0", {name: data.decode() for name, data in files_under(tmp_path / "common")})
    write_files(tmp_path, {"common/weights.py": old.files["weights.py"] + "MINE = 1\n"})

    planned = {change.name: change.text for change in plan_refresh(tmp_path, old, Baseline.packaged())}

    assert planned["weights.py"] is None and "MINE = 1" in planned["loading/weights.py"]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """A workspace with a handler of each kind that the last release made, after `refresh` and `lock`."""
    root = tmp_path_factory.mktemp("workspace")
    commands = [["init", "."], ["new", "chat"], *(["new", name, "--from", name] for name in COPIES)]
    for name, model in MODELS.items():  # By commit, since that release fails on a Hub mirror's stale listing.
        commit = Source.on_hub(model, role="The model", fix="MODELS").commit
        commands.append(["new", name, "--model", f"{model}@{commit}"])
    run_released(SECOND, tmp_path_factory.mktemp("tool"), commands, cwd=root)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert [main([command]) for command in ("check", "refresh", "lock", "docs")] == [1, 0, 0, 0]
    return root


@pytest.mark.model
@pytest.mark.parametrize("name", ["chat", *MODELS, *COPIES])
def test_each_handler_passes_the_checks_and_imports(upgraded, name):
    handler = find_handler(name, upgraded)
    assert [each for each in check_handler(handler, offline=True, demo=True) if each.severity == "error"] == []
    if name in COPIES[1:]:  # The others are loaded below.
        with build_bundle(handler).staged() as folder:
            subprocess.run([sys.executable, "-B", "-c", "import handler, model"], cwd=folder, check=True)


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "part"), [("chat", "Paris"), ("teapot", "1889"), ("pipeline", "POSITIVE"), ("embeddings", "[")]
)
def test_it_answers(upgraded, load_endpoint, name, part):
    handler = find_handler(name, upgraded)
    with load_endpoint(handler.folder, demo=True) as endpoint:
        reply = endpoint(json.loads(handler.examples[0].read_text()))
    assert part in json.dumps(reply)


@pytest.mark.model
def test_its_chat_starter_is_known_as_unedited(upgraded):
    handler = find_handler("chat", upgraded)
    found = {(path.name, starter_hashes.digest(path.read_bytes())) for path in handler.folder.glob("*.py")}
    assert found == starter_hashes.UNRECORDED.items()
