"""Where a stack's parts come from. No model is loaded, so the files are only names."""

import json
import os
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from common.env import ModelSettings, Settings, load_settings
from common.fields import field
from common.manifest import Adapter, Manifest, Model, load_manifest
from common.source import SourceError, Unreachable, render_pins
from common.sources import plan_stack, select_base
from support import write_files
from support.hub import READ_TOKEN, Hub

MODEL = {"config.json": "{}", "model.safetensors": "weights", "tokenizer.json": "{}"}


def in_manifest(**keys):
    return Manifest(model=Model(**keys)).model


TWO_ADAPTERS = in_manifest(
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
    model, folder = in_manifest(base="acme/base"), write_files(tmp_path / "my model@2", MODEL)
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
    model = in_manifest(base="acme/both", adapters=[Adapter(name="a", source="@base", subfolder="think", env="A")])
    plan = plan_stack(model, tmp_path, {})
    assert parts(plan) == ["acme/both", "acme/both/think"]
    assert plan.adapters[0].source.file("adapter_model.safetensors").read_text() == "foo"
    assert str(plan_stack(model, tmp_path, {"A": "acme/plain"}).tokenizer) == "acme/plain"
    assert parts(plan_stack(model, tmp_path, {"A": "None"})) == ["acme/both"]


def test_an_adapter_goes_on_the_base_that_it_names(hub, tmp_path):
    hub.seed("acme/lower", adapter("acme/base"))
    write_files(tmp_path, adapter("acme/lower"))
    assert parts(plan_stack(in_manifest(base="acme/default"), tmp_path, {})) == [
        "acme/base",
        "acme/lower",
        str(tmp_path),
    ]
    assert parts(plan_stack(Model(), tmp_path, {"BASE_MODEL": "acme/base"})) == ["acme/base", str(tmp_path)]


@pytest.mark.parametrize("path", ["/content/drive/llama", "./out/base", r"C:\models\llama", "runs/a/b", "out/x", None])
def test_a_base_on_the_trainers_machine_names_the_variable_to_set(hub, tmp_path, path):
    write_files(tmp_path / "repo", adapter(path))
    with pytest.raises(ValueError, match=r"[Ss]et BASE_MODEL"):
        plan_stack(in_manifest(base="acme/base"), tmp_path / "repo", {})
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
        assert parts(plan_stack(in_manifest(base="base"), tmp_path, environ, settings=settings)) == [
            str(tmp_path / base)
        ]


def test_a_custom_loader_selects_its_base_as_a_stack_does(tmp_path):
    model = in_manifest(base="acme/base", repo_type="dataset")
    default = select_base(model, tmp_path, {})
    assert (str(default), default.repo_type) == ("acme/base", "dataset")
    assert str(select_base(Model(), tmp_path, {})) == str(tmp_path)
    write_files(tmp_path, {"model-00001-of-00001.safetensors": ""})
    assert str(select_base(model, tmp_path, {})) == str(tmp_path)
    assert str(select_base(model, tmp_path, {"BASE_MODEL": "acme/other@v2"})) == "acme/other@v2"


def test_what_was_downloaded_serves_while_the_hub_is_down(hub, tmp_path):
    folder = plan_stack(in_manifest(base="acme/base"), tmp_path, {}).base.folder(weights=True)
    hub.fail("GET /api/", 500, times=50)
    for environ in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert plan_stack(in_manifest(base="acme/base"), tmp_path, environ).base.folder(weights=True) == folder
    with pytest.raises(Unreachable, match="set BASE_MODEL to a folder"):
        plan_stack(in_manifest(base="acme/new"), tmp_path, {})


def test_a_cache_that_cannot_be_written_is_passed_over(hub, tmp_path, monkeypatch):
    write_files(tmp_path, {"file": ""})  # Permissions do not stop root, but a file in the folder's place does.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file/hub"))
    monkeypatch.setenv("HANDLER_CACHE", str(tmp_path / "spare"))
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    folder = plan_stack(in_manifest(base="acme/base"), tmp_path, {}).base.folder(weights=True)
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

    def test_so_does_a_pin_that_has_moved(self, tmp_path, environ):
        write_files(tmp_path, {"models.lock": render_pins({"acme/first": "1" * 40})})
        assert not plan_stack(TWO_ADAPTERS, tmp_path, environ).adapters
        write_files(tmp_path, {"models.lock": render_pins({"acme/first": "2" * 40})})
        with pytest.raises(ValueError, match=r"'first'.*not the one that was baked"):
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


class TestSecondModel:
    @pytest.fixture
    def declared(self, tmp_path):
        for name in ("main", "retriever", "demo"):
            write_files(tmp_path / name, MODEL)
        write_files(tmp_path, {"endpoint.toml": '[model]\nbase = "main"'})
        return load_manifest(tmp_path).model

    def test_the_variables_reach_only_the_manifests_model(self, declared, tmp_path):
        environ = {"BASE_MODEL": "demo", "ADAPTER_BASE_MODEL": "demo", "TOKENIZER": "demo"}
        write_files(tmp_path / "lora", adapter("retriever"))
        cases = [
            (declared, "demo"),
            (replace(declared, dtype="float32"), "demo"),
            (Model(), "demo"),  # As a handler with no [model] passes.
            (replace(declared, base="retriever"), "retriever"),
            (Model(base="retriever"), "retriever"),
            (Model(base="main"), "main"),
            (Model(base="lora"), "retriever"),
            (Model(adapters=[Adapter(name="a", source="lora")]), "retriever"),
        ]
        settings = load_settings(ModelSettings, environ)
        for model, name in cases:
            for plan in (plan_stack(model, tmp_path, environ), plan_stack(model, tmp_path, {}, settings=settings)):
                assert (str(plan.base), str(plan.tokenizer)) == (str(tmp_path / name),) * 2, model
        assert str(select_base(Model(base="retriever"), tmp_path, environ)) == str(tmp_path / "retriever")

    @pytest.mark.parametrize("own", [MODEL, adapter("main")], ids=["weights", "adapter"])
    def test_nor_does_what_lies_in_the_handlers_repo(self, declared, tmp_path, own):
        write_files(tmp_path, own)
        assert parts(plan_stack(declared, tmp_path, {}))[-1] == str(tmp_path)
        assert parts(plan_stack(Model(base="retriever"), tmp_path, {})) == [str(tmp_path / "retriever")]

    def test_nor_does_quantization(self, declared, tmp_path):
        settings = SimpleNamespace(quantization="4bit")
        assert plan_stack(declared, tmp_path, {}, settings=settings).quantization == "4bit"
        assert plan_stack(Model(base="retriever"), tmp_path, {}, settings=settings).quantization is None

    def test_its_errors_do_not_advise_the_variable(self, declared, tmp_path):
        with pytest.raises(SourceError) as caught:
            plan_stack(Model(base="/no/such/folder"), tmp_path, {})
        assert "BASE_MODEL" not in caught.value.fix


class TestMergeBesideAttached:
    def plan(self, folder, first):
        for name in ("one", "two"):
            write_files(folder / name, adapter("base"))
        write_files(folder / "base", MODEL)
        second = '[[model.adapters]]\nname = "two"\nsubfolder = "two"\nmerge = false\n'
        write_files(folder, {"endpoint.toml": f'[model]\nbase = "base"\n{first}\n{second}'})
        model = load_manifest(folder).model  # Reading never refuses it, or `rollback` would.
        return lambda: plan_stack(model, folder, {})

    def test_it_must_be_stated(self, tmp_path):
        first = '[[model.adapters]]\nname = "one"\nsubfolder = "one"\n'
        plan = self.plan(tmp_path, first)
        with pytest.raises(ValueError, match=r"'one'.*'two'.*merge = false.*merge = true"):
            plan()
        for merge in (True, False):
            planned = self.plan(tmp_path, f"{first}merge = {json.dumps(merge)}")()
            assert [each.merge for each in planned.adapters] == [merge, False]

    def test_an_undeclared_adapter_in_the_handlers_repo_states_nothing(self, tmp_path):
        plan = self.plan(write_files(tmp_path, adapter("base")), "")
        with pytest.raises(ValueError, match=r"does not declare.*'two'") as caught:
            plan()
        assert caught.value.kind == "merge-unstated"

    def test_it_goes_under_the_bases_own_modes(self, tmp_path):
        write_files(tmp_path / "base/think", adapter("x"))
        write_files(tmp_path / "base", MODEL)
        model = in_manifest(base="base", adapters=[Adapter(name="t", source="@base", subfolder="think", merge=False)])
        assert parts(plan_stack(model, write_files(tmp_path, adapter("base")), {}))[-1] == str(tmp_path)


class TestAdapterBesideWeights:
    BOTH = MODEL | adapter("x")

    def test_it_is_refused_wherever_the_base_is(self, hub, tmp_path):
        hub.seed("acme/both", self.BOTH)
        cases = [
            (Model(), write_files(tmp_path / "own", self.BOTH), {}),
            (Model(base="acme/both"), tmp_path, {}),
            (Model(), tmp_path, {"BASE_MODEL": "acme/both"}),
            (Model(), write_files(tmp_path / "on-top", adapter("acme/both")), {}),
        ]
        for case in cases:
            with pytest.raises(SourceError, match=r'source = "@base".*already_merged = true'):
                plan_stack(*case)

    def test_the_manifest_settles_it(self, tmp_path):
        own = str(write_files(tmp_path, self.BOTH))
        assert parts(plan_stack(Model(already_merged=True), tmp_path, {})) == [own]
        for source in (".", "@base"):
            model = in_manifest(adapters=[Adapter(name="a", source=source, env="A")])
            assert parts(plan_stack(model, tmp_path, {})) == [own, own]
            assert parts(plan_stack(model, tmp_path, {"A": "none"})) == [own]
            with pytest.raises(SourceError, match="twice"):
                plan_stack(replace(model, already_merged=True), tmp_path, {})

    def test_a_config_alone_is_no_adapter(self, tmp_path):
        write_files(tmp_path, MODEL | {"adapter_config.json": "{}"})
        assert parts(plan_stack(Model(), tmp_path, {})) == [str(tmp_path)]

    def test_a_bake_record_says_that_it_is_merged(self, tmp_path):
        write_files(tmp_path, self.BOTH | {"bake.json": FORMAT_1.replace('"name": "second"', '"name": "adapter"')})
        assert parts(plan_stack(Model(), tmp_path, {})) == [str(tmp_path)]
        write_files(tmp_path, {"adapter_model.safetensors": "retrained"})
        with pytest.raises(SourceError, match="not the one that was baked"):
            plan_stack(Model(), tmp_path, {})
