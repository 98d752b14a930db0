"""`deploy` and `rollback` judge the model stack of the commit that will run."""

import pytest

from handlerkit.call.sender import Sender
from handlerkit.checks.model.pinning import pin_models
from handlerkit.common.source import render_pins
from handlerkit.workspace import Handler
from support import write_files
from support.hub import WRITE_TOKEN
from support.pinned import BASE, PLANNING_HANDLER, adapter, lora
from support.released import FIRST, SECOND, write_released

pytestmark = pytest.mark.slow

WEIGHTS_HANDLER = """
from pathlib import Path

from common.manifest import load_manifest
from common.sources import plan_stack


class EndpointHandler:
    def __init__(self, path):
        base = plan_stack(load_manifest(Path(path)).model, Path(path)).base
        self.weights = base.file("model.safetensors").read_text()

    def __call__(self, data):
        return self.weights
"""


def push(project, manifest, files=None):
    own = {"handler.py": PLANNING_HANDLER.format(settings="pass"), "endpoint.toml": f'repo = "acme/model"\n{manifest}'}
    write_files(project.folder, own | (files or {}))
    result = project.tool("push", "--create", "--no-check")
    assert result.code == 0, result.err


def test_a_rollback_restores_the_old_answers_after_the_base_has_moved(project, cloud, publish):
    def release(*flags):
        locked = project.tool("lock", *flags)
        assert project.tool("push", "--create", "--no-check").code == 0
        deployed = project.deploy()
        assert (locked.code, deployed.code) == (0, 0) and "warning" not in deployed.err, locked.err + deployed.err
        return locked.out

    def answer():
        with Sender(project.endpoint.url, token=WRITE_TOKEN, wait=60) as send:
            return send({"inputs": "Hello"})

    base = cloud.hub.seed("acme/base", BASE | {"model.safetensors": b"old"})
    manifest = 'repo = "acme/model"\n[model]\nbase = "acme/base"'
    write_files(project.folder, {"handler.py": WEIGHTS_HANDLER, "endpoint.toml": manifest})
    release()
    base.commit({"model.safetensors": b"new"})
    assert "changed model.safetensors" in release("--update-models")
    assert answer() == "new"
    result = project.rollback()
    assert result.code == 0 and "acme/base in models.lock" in result.err and "does not pin" not in result.err
    assert answer() == "old"


def test_unpinned_sources_are_judged_on_the_commit(project, cloud):
    cloud.hub.seed("acme/base", BASE)
    push(project, '[model]\nbase = "acme/base"')
    pin_models(Handler(project.folder))  # Not pushed yet.
    assert "does not pin acme/base" in project.deploy().err
    push(project, '[model]\nbase = "acme/base"')
    result = project.deploy()
    assert result.code == 0 and "warning" not in result.err
    assert "does not pin acme/base" in project.rollback("--dry-run").err
    project.model["env"]["BASE_MODEL"] = "acme/by-hand"
    assert "does not pin acme/by-hand" in project.deploy("--dry-run").err


@pytest.mark.parametrize(
    ("model", "local", "uploaded"),
    [
        (f'base = "acme/base"{adapter(".")}', {}, lora()),
        (f'base = "acme/base"{adapter(".")}', lora(), lora()),
        (f'base = "acme/base"{adapter("tune")}', lora(folder="tune/"), lora(folder="tune/")),
        (f'base = "meta/gated"{adapter(".")}', {}, lora()),
        (adapter("acme/unseen", "first") + adapter("."), {}, lora()),
    ],
)
def test_a_commit_without_its_adapter_is_refused_before_billing(project, cloud, model, local, uploaded):
    cloud.hub.seed("acme/base", BASE)
    cloud.hub.seed("meta/gated", BASE, gated=True)
    push(project, f"[model]\n{model}")
    write_files(project.folder, local)
    result = project.deploy()
    assert result.code == 1 and "would not start. The adapter 'tune'" in result.err and not cloud.seen("^POST")
    project.repo.commit(uploaded)
    assert project.deploy("--dry-run").code == 0


def test_an_adapter_that_is_baked_in_need_not_be_there(project, cloud):
    record = '{"format": 1, "adapters": [{"name": "tune", "source": ".", "sha256": {}}]}'
    cloud.hub.seed("acme/baked", BASE | {"bake.json": record})
    push(project, f'[model]\nbase = "acme/baked"{adapter(".")}')
    assert project.deploy("--dry-run").code == 0


def test_a_vanished_commit_is_refused_before_billing(project, cloud):
    cloud.hub.seed("acme/base", BASE)
    push(project, '[model]\nbase = "acme/base"', {"models.lock": render_pins({"acme/base": "a" * 40})})
    result = project.deploy()
    assert result.code == 1 and "--update-models" in result.err and not cloud.seen("^POST")


@pytest.mark.parametrize(("commit", "obeys_pins"), [(FIRST, False), (SECOND, True)])
def test_an_older_commit_is_judged_and_deployed_from_an_older_workspace(project, cloud, tmp_path, commit, obeys_pins):
    head = cloud.hub.seed("acme/base", BASE).head.sha
    push(project, '[model]\nbase = "acme/base"', {"models.lock": render_pins({"acme/base": head})})
    write_released(tmp_path, "common", commit=commit)
    older = {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in tmp_path.glob("common/**/*.py")}
    project.repo.commit(dict.fromkeys(name for name in project.repo.files if name.startswith("common/")) | older)
    result = project.deploy("--dry-run")
    assert result.code == 0 and "not checked" not in result.err
    assert ("does not pin acme/base" in result.err) != obeys_pins
