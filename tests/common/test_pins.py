"""models.lock, and the commits that a stack is read from because of it."""

import json
import logging

import pytest

from common.errors import Fault
from common.manifest import Adapter, Model
from common.source import Source, read_pins, render_pins
from common.sources import plan_stack
from support import write_files
from support.hub import Hub

FROZEN = """\
{
  "format": 1,
  "commits": {
    "acme/base": "3f1c0a9d27be5c6f8a41d0e97b2c53a6f4e8d710",
    "datasets/acme/voices@v2": "9b04e6c1d5a87f3e2c90b6a4d18e5f7c3a2b1d06"
  }
}
"""
BASE = {"config.json": "{}", "model.safetensors": b"\0", "vocab.json": "{}"}


def lora(folder="", **config):
    return {f"{folder}adapter_config.json": json.dumps(config), f"{folder}adapter_model.safetensors": b"\0"}


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        hub.patch(monkeypatch)
        yield hub


@pytest.mark.parametrize("data", [FROZEN.encode(), FROZEN.replace("\n", "\r\n").encode("utf-8-sig")])
def test_the_frozen_sample(tmp_path, data):
    pins = read_pins(write_files(tmp_path, {"models.lock": data}))
    assert pins["acme/base"] == "3f1c0a9d27be5c6f8a41d0e97b2c53a6f4e8d710"
    assert render_pins(dict(reversed(pins.items()))) == FROZEN


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ('{"format": 2}', "newer-format"),
        *((text, "bad-models-lock") for text in ("", "[]", "<<<<<<< HEAD", '{"commits": {}}', '{"format": 1}')),
        ('{"format": 1, "commits": {"acme/base": "main"}}', "bad-models-lock"),
    ],
)
def test_a_file_that_cannot_be_obeyed_stops_the_plan(tmp_path, text, kind):
    with pytest.raises(Fault) as caught:
        plan_stack(Model(base="acme/base"), write_files(tmp_path, {"models.lock": text}), {})
    assert caught.value.kind == kind


def test_every_part_comes_from_its_pin_and_is_logged(hub, tmp_path, caplog):
    base = hub.seed("acme/base", BASE | lora("think/"))
    base.commit({"notes": "1"}, ref="v2")
    tune = hub.seed("acme/tune", lora(base_model_name_or_path="acme/base", revision="v2"))
    words = hub.seed("acme/words", {"vocab.json": "{}"})
    pins = {"acme/base@v2": base.refs["v2"].sha, "acme/tune": tune.head.sha, "acme/words": words.head.sha}
    for repo, ref in [(base, "v2"), (tune, "main"), (words, "main")]:
        repo.commit({"notes": "2"}, ref=ref)
    adapters = [Adapter(name="tune", source="acme/tune"), Adapter(name="think", source="@base", subfolder="think")]
    write_files(tmp_path, {"models.lock": render_pins(pins)})
    with caplog.at_level(logging.INFO, "handlerkit"):
        plan = plan_stack(Model(adapters=adapters, tokenizer="acme/words"), tmp_path, {})
    parts = [plan.base, plan.adapters[0].source, plan.tokenizer, plan.adapters[1].source]
    assert [each.commit for each in parts] == [*pins.values(), pins["acme/base@v2"]]
    assert all(f"{commit}, from models.lock" in caplog.text for commit in pins.values())


@pytest.mark.parametrize(("named", "pinned"), [("acme/base", True), ("acme/base@main", False), ("acme/other", False)])
def test_a_variable_that_names_another_source_wins(hub, tmp_path, named, pinned):
    old = hub.seed("acme/base", BASE).head.sha
    hub.repos["acme/base"].commit({"notes": "2"})
    hub.seed("acme/other", BASE)
    write_files(tmp_path, {"models.lock": render_pins({"acme/base": old})})
    base = plan_stack(Model(), tmp_path, {"BASE_MODEL": named}).base
    assert base.commit == (old if pinned else hub.repos[base.location].head.sha)


@pytest.mark.parametrize(
    ("text", "details"), [("datasets/acme/voices@v2", {}), ("acme/voices@v2", {"repo_type": "dataset"})]
)
def test_a_dataset_is_asked_for_its_pin(hub, tmp_path, text, details):
    source = Source.parse(text, write_files(tmp_path, {"models.lock": FROZEN}), {}, role="It", fix="X", **details)
    with pytest.raises(Fault):  # The loopback Hub holds only models.
        _ = source.commit
    assert hub.seen("GET /api/datasets/acme/voices/tree/9b04e6c1d5a87f3e2c90b6a4d18e5f7c3a2b1d06")


@pytest.mark.parametrize("cached", [False, True])
def test_a_commit_that_has_vanished(hub, tmp_path, cached):
    repo = hub.seed("acme/base", BASE)
    old = repo.head.sha
    write_files(tmp_path, {"models.lock": render_pins({"acme/base": old})})
    if cached:
        plan_stack(Model(base="acme/base"), tmp_path, {})
    repo.commit({"notes": "squashed"})
    del repo.commits[old]
    with pytest.raises(Fault, match=old) as caught:
        plan_stack(Model(base="acme/base"), tmp_path, {})
    assert caught.value.kind == "pin-vanished" and "--update-models" in caught.value.fix


@pytest.mark.parametrize("files", [BASE, lora()], ids=["model", "adapter"])
def test_a_mirror_that_lists_a_commit_which_it_lacks_serves_the_one_that_it_has(hub, files):
    hub.seed("acme/base", files)
    hub.stale_heads["acme/base", "main"] = "0" * 40

    source = Source.on_hub("acme/base", role="The model", fix="BASE_MODEL")

    assert source.commit == hub.repos["acme/base"].head.sha
    assert source.files >= files.keys()
