"""Where a stack's parts come from. No model is loaded, so the files are only names."""

import json
import os
from dataclasses import dataclass

import pytest
from huggingface_hub import constants

from common.env import ModelSettings, Settings, load_settings
from common.fields import field
from common.manifest import Adapter, Model, load_manifest
from common.source import SourceError, Unreachable
from common.sources import plan_stack, select_base
from support import write_files
from support.hub import READ_TOKEN, Hub

MODEL = {"config.json": "{}", "model.safetensors": "weights", "tokenizer.json": "{}"}
TWO_ADAPTERS = Model(
    tokenizer=".",
    adapters=[Adapter(name="first", source="acme/first", env="FIRST"), Adapter(name="second", env="SECOND")],
)
FORMAT_1 = """{
  "format": 1, "handler": "mcq", "dtype": "bfloat16", "logit_difference": 0.0,
  "base": {"source": "meta/llama", "commit": "8cde5ca8380496c9a6cc7ef3a8b46a0372a1d920"},
  "adapters": [
    {"name": "first", "source": "acme/first", "commit": "1111111111111111111111111111111111111111", "sha256": {}},
    {"name": "second", "source": "/home/me/second", "commit": null, "sha256": {
      "adapter_model.safetensors": "2c26b46b68ffc68ff99b453c1d30413413422d706483bfa0f98a5e886266e7ae"}}
  ],
  "tokenizer": {"source": "/home/me/second", "commit": null},
  "versions": {"torch": "2.13.0", "transformers": "5.18.0", "peft": "0.22.0"}
}"""


def adapter(base):
    return {"adapter_config.json": json.dumps({"base_model_name_or_path": base}), "adapter_model.safetensors": "foo"}


def parts(plan):
    return [str(plan.base), *(str(each.source) for each in plan.adapters)]


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        hub.patch(monkeypatch, token=None)
        hub.seed("acme/base", MODEL)
        yield hub


def test_the_variable_wins_then_the_repo_then_the_manifest(hub, tmp_path):
    hub.seed("acme/other", MODEL)
    model, folder = Model(base="acme/base"), write_files(tmp_path / "my model@2", MODEL)
    assert parts(plan_stack(model, tmp_path, {"BASE_MODEL": " "})) == ["acme/base"]
    write_files(tmp_path, MODEL)
    assert parts(plan_stack(model, tmp_path, {})) == [str(tmp_path)]
    assert parts(plan_stack(model, tmp_path, {"BASE_MODEL": ' "acme/other" '})) == ["acme/other"]
    assert parts(plan_stack(model, tmp_path, {"BASE_MODEL": str(folder)})) == [str(folder)]


def test_a_revision_is_honoured_and_only_what_loads_is_downloaded(hub, tmp_path):
    repo = hub.seed("acme/m", MODEL | {"pytorch_model.bin": "old", "original/consolidated.pth": "big"})
    first = repo.head.sha
    repo.commit({"model.safetensors": "newer"})
    base = plan_stack(Model(), tmp_path, {"BASE_MODEL": f"acme/m@{first}"}).base
    assert not hub.seen("GET .*/resolve/.*safetensors")
    folder = base.folder(weights=True)
    assert (folder / "model.safetensors").read_text() == "weights"
    assert sorted(os.listdir(folder)) == sorted(MODEL)


def test_adapters_come_from_a_subfolder_the_bases_repo_or_a_variable(hub, tmp_path):
    inner = {f"think/{name}": text for name, text in adapter("x").items()}
    hub.seed("acme/both", MODEL | inner)
    hub.seed("acme/plain", adapter("x") | {"tokenizer.json": "{}"})
    model = Model(base="acme/both", adapters=[Adapter(name="a", source="@base", subfolder="think", env="A")])
    plan = plan_stack(model, tmp_path, {})
    assert parts(plan) == ["acme/both", "acme/both/think"]
    assert plan.adapters[0].source.file("adapter_model.safetensors").read_text() == "foo"
    assert str(plan_stack(model, tmp_path, {"A": "acme/plain"}).tokenizer) == "acme/plain"
    assert parts(plan_stack(model, tmp_path, {"A": "None"})) == ["acme/both"]


def test_an_adapter_goes_on_the_base_that_it_names(hub, tmp_path):
    hub.seed("acme/lower", adapter("acme/base"))
    write_files(tmp_path, adapter("acme/lower"))
    assert parts(plan_stack(Model(base="acme/default"), tmp_path, {})) == ["acme/base", "acme/lower", str(tmp_path)]
    assert parts(plan_stack(Model(), tmp_path, {"BASE_MODEL": "acme/base"})) == ["acme/base", str(tmp_path)]


@pytest.mark.parametrize("path", ["/content/drive/llama", "./out/base", r"C:\models\llama", "runs/a/b", "out/x", None])
def test_a_base_on_the_trainers_machine_names_the_variable_to_set(hub, tmp_path, path):
    write_files(tmp_path / "repo", adapter(path))
    with pytest.raises(ValueError, match=r"[Ss]et BASE_MODEL"):
        plan_stack(Model(base="acme/base"), tmp_path / "repo", {})
    environ = {"BASE_MODEL": str(tmp_path / "repo")}
    with pytest.raises(ValueError, match=r"[Ss]et ADAPTER_BASE_MODEL"):
        plan_stack(Model(), tmp_path, environ)
    assert parts(plan_stack(Model(), tmp_path, environ | {"ADAPTER_BASE_MODEL": "acme/base"}))[0] == "acme/base"


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HF_READ_TOKEN"])
def test_a_gated_base_asks_for_a_token_and_takes_one(hub, tmp_path, variable):
    hub.seed("meta/llama", MODEL, gated=True).granted.add("tester")
    hub.seed("acme/first", adapter("meta/llama"))
    write_files(tmp_path, adapter("x"))
    with pytest.raises(ValueError, match=r"meta/llama.*gated.*HF_READ_TOKEN.*BASE_MODEL") as caught:
        plan_stack(TWO_ADAPTERS, tmp_path, {})
    assert caught.value.kind == "gated"
    plan = plan_stack(TWO_ADAPTERS, tmp_path, {variable: f"'{READ_TOKEN}'"})
    assert parts(plan) == ["meta/llama", "acme/first", str(tmp_path)]
    assert READ_TOKEN not in repr(plan)


@pytest.mark.parametrize(
    ("environ", "kind", "source", "variable"),
    [
        ({"BASE_MODEL": "acme/base@v9"}, "unknown-revision", "acme/base@v9", "BASE_MODEL"),
        ({"BASE_MODEL": "/no/such/folder"}, "not-found", "/no/such/folder", "BASE_MODEL"),
        ({"BASE_MODEL": "acme/base", "FIRST": "acme/typo"}, "not-found", "acme/typo", "FIRST"),
        ({"BASE_MODEL": "acme/base", "FIRST": "none"}, "missing-file", None, "SECOND"),
    ],
)
def test_a_part_that_is_not_there_names_its_variable(hub, tmp_path, environ, kind, source, variable):
    with pytest.raises(SourceError) as caught:
        plan_stack(TWO_ADAPTERS, tmp_path, environ)
    error = caught.value
    assert (error.kind, str(error.source)) == (kind, source or str(tmp_path))
    assert f"{error.source.role} ({error.source})" in error.problem
    assert variable in error.fix


def test_settings_come_before_the_variables_that_they_declare(tmp_path):
    @dataclass(kw_only=True, slots=True)
    class Mine(ModelSettings):
        base_model: str | None = "base"
        tokenizer: str | None = field(None, aliases=("vocabulary",))
        first: str | None = None

        def __post_init__(self):
            self.first = self.first and self.first.lower()

    for name, files in {"base": MODEL, "words": MODEL, "one": adapter("x"), "two": adapter("x")}.items():
        write_files(tmp_path / name, files)
    environ = {"VOCABULARY": "words", "FIRST": "ONE", "SECOND": "two"}
    plan = plan_stack(TWO_ADAPTERS, tmp_path, environ, settings=load_settings(Mine, environ))
    assert [*parts(plan), str(plan.tokenizer)] == [str(tmp_path / name) for name in ("base", "one", "two", "words")]

    environ = {"BASE_MODEL": "words"}
    for settings, base in [(ModelSettings(base_model=None), "base"), (Settings(), "words")]:
        assert parts(plan_stack(Model(base="base"), tmp_path, environ, settings=settings)) == [str(tmp_path / base)]


def test_a_custom_loader_selects_its_base_as_a_stack_does(tmp_path):
    model = Model(base="acme/base", repo_type="dataset")
    default = select_base(model, tmp_path, {})
    assert (str(default), default.repo_type) == ("acme/base", "dataset")
    assert str(select_base(Model(), tmp_path, {})) == str(tmp_path)
    write_files(tmp_path, {"model-00001-of-00001.safetensors": ""})
    assert str(select_base(model, tmp_path, {})) == str(tmp_path)
    assert str(select_base(model, tmp_path, {"BASE_MODEL": "acme/other@v2"})) == "acme/other@v2"


def test_what_was_downloaded_serves_while_the_hub_is_down(hub, tmp_path):
    folder = plan_stack(Model(base="acme/base"), tmp_path, {}).base.folder(weights=True)
    hub.fail("GET /api/", 500, times=50)
    for environ in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert plan_stack(Model(base="acme/base"), tmp_path, environ).base.folder(weights=True) == folder
    with pytest.raises(Unreachable, match="set BASE_MODEL to a folder"):
        plan_stack(Model(base="acme/new"), tmp_path, {})


def test_a_cache_that_cannot_be_written_is_passed_over(hub, tmp_path, monkeypatch):
    write_files(tmp_path, {"file": ""})  # Permissions do not stop root, but a file in the folder's place does.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file/hub"))
    monkeypatch.setenv("HANDLER_CACHE", str(tmp_path / "spare"))
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    folder = plan_stack(Model(base="acme/base"), tmp_path, {}).base.folder(weights=True)
    assert folder.is_relative_to(tmp_path / "spare")
    assert (folder / "model.safetensors").read_text() == "weights"


class TestBaked:
    @pytest.fixture
    def environ(self, tmp_path):
        write_files(tmp_path, adapter("x") | {"tokenizer.json": "{}"})
        return {"BASE_MODEL": str(write_files(tmp_path / "baked", MODEL | {"bake.json": "\ufeff" + FORMAT_1}))}

    def test_a_format_1_record_keeps_adapters_from_being_applied_twice(self, hub, tmp_path, environ):
        plan = plan_stack(TWO_ADAPTERS, tmp_path, environ)
        assert (plan.adapters, plan.tokenizer) == ([], plan.base)
        assert not hub.seen("GET ")

    def test_an_adapter_that_changed_since_the_bake_stops_the_start(self, tmp_path, environ):
        with pytest.raises(ValueError, match=r"'first'.*not the one that was baked") as caught:
            plan_stack(TWO_ADAPTERS, tmp_path, environ | {"FIRST": "acme/first-v2"})
        assert caught.value.kind == "changed-since-bake"
        write_files(tmp_path, {"adapter_model.safetensors": "retrained"})
        with pytest.raises(ValueError, match=r"'second'.*Bake the stack again"):
            plan_stack(TWO_ADAPTERS, tmp_path, environ)

    def test_an_adapter_trained_on_the_baked_model_is_applied(self, tmp_path, environ):
        write_files(tmp_path, {"baked/bake.json": FORMAT_1.replace('"name": "second"', '"name": "adapter"')})
        assert not plan_stack(Model(), tmp_path, environ).adapters
        write_files(tmp_path, adapter(environ["BASE_MODEL"]))
        assert parts(plan_stack(Model(), tmp_path, environ)) == [environ["BASE_MODEL"], str(tmp_path)]

    @pytest.mark.parametrize(
        ("record", "kind", "message"),
        [
            ('{"format": 2}', "newer-format", "format 2.*Upgrade"),
            ("{}", "bad-file", "Bake it again"),
            ("{", "bad-file", "not valid JSON"),
        ],
    )
    def test_a_newer_or_broken_record_is_refused(self, tmp_path, environ, record, kind, message):
        write_files(tmp_path, {"baked/bake.json": record})
        with pytest.raises(SourceError, match=message) as caught:
            plan_stack(TWO_ADAPTERS, tmp_path, environ)
        assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[model.adapters]]\nname = "a.b"', "only letters"),
        ('[[model.adapters]]\nname = "a"\n' * 2, "'a' twice"),
        ("[model.renames]\n'(' = ''", "rule '\\(', which is invalid"),
    ],
)
def test_a_manifest_with_an_impossible_stack_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load_manifest(write_files(tmp_path, {"endpoint.toml": text}))
