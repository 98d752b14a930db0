"""What `lock` writes into models.lock, and what `check` says of it."""

import json
import shutil

import pytest

from handlerkit.checks import check_handler
from handlerkit.checks.model.pinning import pin_models
from handlerkit.common.source import read_pins
from handlerkit.errors import Failure
from handlerkit.workspace import Handler
from support import ROOT, write_files
from support.pinned import BASE, PLANNING_HANDLER, adapter, lora

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(cloud):
    for name, files in {"base": BASE, "other": BASE, "tune": lora(), "words": {"vocab.json": "{}"}}.items():
        cloud.hub.seed(f"acme/{name}", files)
    return cloud.hub


@pytest.fixture
def make(tmp_path):
    def handler(model, files=None, settings="pass"):
        own = {"handler.py": PLANNING_HANDLER.format(settings=settings), **(files or {})}
        own["endpoint.toml"] = f'repo = "acme/mine"\n[model]\n{model}'
        return Handler(write_files(tmp_path / "handlers/mine", own))

    return handler


def heads(hub, *names):
    return {name: hub.repos[name].head.sha for name in names}


def unpinned(handler, **options):
    return [each for each in check_handler(handler, **options) if each.code == "unpinned"]


@pytest.mark.parametrize(
    ("model", "options", "names"),
    [
        (f'tokenizer = "acme/words"{adapter("acme/tune")}', {}, ["base", "tune", "words"]),
        ('base = "acme/base"\n[deploy.variables]\nBASE_MODEL = "acme/other"', {}, ["other"]),
        ('base = "acme/base"', {"settings": 'base_model: str | None = "acme/tune"'}, ["base", "tune"]),
        ('base = "acme/base"', {"files": lora("acme/other")}, ["other"]),
        (adapter("acme/tune") + adapter(".", "not-uploaded"), {}, ["base", "tune"]),
        (f'base = "acme/gone"{adapter("acme/tune")}', {}, ["tune"]),
        ('base = "acme/base"', {"files": BASE}, []),
    ],
)
def test_it_pins_what_the_endpoint_would_load(hub, make, monkeypatch, model, options, names):
    monkeypatch.setenv("BASE_MODEL", "acme/words")
    handler = make(model, **options)
    pin_models(handler)
    assert read_pins(handler.folder) == heads(hub, *(f"acme/{name}" for name in names))
    assert (handler.folder / "models.lock").exists() == bool(names)


def test_the_base_that_an_adapter_in_the_hub_repo_names(hub, make):
    hub.seed("acme/mine", lora("acme/other") | {"models.lock": "from an earlier push"})
    handler = make(adapter("."))
    pin_models(handler)
    assert read_pins(handler.folder) == heads(hub, "acme/other")


def test_behind_a_mirror_it_pins_the_commit_that_is_served(hub, make):
    hub.stale_heads["acme/base", "main"] = "0" * 40
    handler = make('base = "acme/base"')
    pin_models(handler)
    assert read_pins(handler.folder) == heads(hub, "acme/base")


def test_only_an_update_moves_or_drops_a_pin(hub, make):
    hub.seed("acme/mine")
    pin_models(make('base = "acme/base"\ntokenizer = "acme/words"'))
    before = heads(hub, "acme/base", "acme/words")
    new = hub.repos["acme/base"].commit({"model.safetensors": b"\0new", "notes.md": "x"}).sha
    handler = make('base = "acme/base"')
    assert pin_models(handler) == ["kept models.lock, with 2 source(s)"] and read_pins(handler.folder) == before
    _, moved, dropped = pin_models(handler, update=True)
    assert f"{before['acme/base'][:12]} to {new[:12]}: changed model.safetensors; added notes.md" in moved
    assert dropped.startswith("dropped acme/words") and read_pins(handler.folder) == {"acme/base": new}


@pytest.mark.parametrize("update", [False, True])
def test_an_outage_loses_nothing(hub, make, capsys, update):
    pin_models(make(adapter("acme/tune")))
    before = heads(hub, "acme/base", "acme/tune")
    hub.fail(".*", 400, times=999)
    handler = make(f'tokenizer = "acme/words"{adapter("acme/tune")}')
    pin_models(handler, update=update)
    assert read_pins(handler.folder) == before and "acme/words stays unpinned" in capsys.readouterr().err


def test_a_vanished_commit_is_an_error_that_an_update_mends(hub, make):
    handler, repo = make('base = "acme/base"'), hub.repos["acme/base"]
    pin_models(handler)
    del repo.commits[repo.commit({"notes.md": "x"}).parent.sha]
    assert any("--update-models" in each.fix for each in check_handler(handler) if each.severity == "error")
    with pytest.raises(Failure) as caught:
        pin_models(handler)
    assert caught.value.kind == "pin-vanished"
    pin_models(handler, update=True)
    assert read_pins(handler.folder) == heads(hub, "acme/base")


def test_check_warns_until_it_is_pinned(hub, make):
    handler = make(adapter("acme/tune"))
    [finding] = unpinned(handler)
    assert finding.severity == "warning" and "acme/base, acme/tune" in finding.problem
    pin_models(handler)
    assert unpinned(handler) == unpinned(handler, offline=True) == []
    assert unpinned(make(f'base = "acme/other@{hub.repos["acme/other"].head.sha}"')) == []


def ours(name, tmp_path, **variables):
    folder = shutil.copytree(ROOT / "handlers" / name, tmp_path / "handlers" / name)
    with (folder / "endpoint.toml").open("a") as manifest:
        manifest.write("[deploy.variables]\n" + "".join(f'{key} = "{value}"\n' for key, value in variables.items()))
    return Handler(folder)


@pytest.mark.parametrize(("variables", "llm"), [({}, "acme/words"), ({"LLM_REPO": "acme/other"}, "acme/other")])
def test_voicechats_checkpoint_and_llm(hub, tmp_path, variables, llm):
    config = json.dumps({"model": {"stt": {"model": {"pretrained_llm": "acme/words"}}}})
    hub.seed("acme/voice", BASE | {"config.json": config})
    handler = ours("nemotron_voicechat", tmp_path, BASE_MODEL="acme/voice", **variables)
    pin_models(handler)
    assert read_pins(handler.folder) == heads(hub, "acme/voice", llm)


def test_audio_flamingos_own_variables_reach_lock_and_check(hub, tmp_path, capsys):
    handler = ours("audio_flamingo", tmp_path, AF3_NV_MODEL_REPO_ID="acme/base", AF3_NV_LOAD_THINK="false")
    pin_models(handler)
    assert read_pins(handler.folder) == heads(hub, "acme/base") and "warning" not in capsys.readouterr().err
    places = {each.place for each in check_handler(handler, offline=True)}
    assert "models.lock" not in places


def test_audio_flamingos_repo_type(hub, tmp_path):
    handler = ours("audio_flamingo", tmp_path, AF3_NV_MODEL_REPO_ID="acme/copy", AF3_NV_MODEL_REPO_TYPE="dataset")
    assert "datasets/acme/copy" in unpinned(handler, offline=True)[0].problem


def test_every_named_model_is_pinned(hub, make):
    named = '[[models.judge.adapters]]\nname = "tune"\nsource = "acme/tune"\n[models.embedder]\nbase = "acme/words"'
    handler = make(f'base = "acme/base"\n{named}\n[deploy.variables]\nEMBEDDER_BASE_MODEL = "acme/other"')
    assert "acme/base, acme/other, acme/tune" in unpinned(handler)[0].problem
    pin_models(handler)
    assert read_pins(handler.folder) == heads(hub, "acme/base", "acme/other", "acme/tune")
    assert not unpinned(handler)
