"""`[models.NAME]`: no model gets another's weights."""

import dataclasses

import pytest

from common import env
from common.errors import Fault
from common.manifest import load_manifest
from common.sources import plan_stack
from common.stack import load_stack
from support import write_files
from support.pinned import BASE, lora
from support.stacks import llama, logits, same, train

TWO = '[model]\nbase = "chat"\n[models.embedder]\nbase = "small"\n'


@pytest.fixture
def repo(tmp_path):
    def make(manifest, files=None):
        bases = {f"{folder}/{name}": data for folder in ("chat", "small", "other") for name, data in BASE.items()}
        return load_manifest(write_files(tmp_path, {"endpoint.toml": manifest, **bases, **(files or {})}))

    return make


def parts(manifest, folder, **environ):
    plans = [plan_stack(model, folder, environ) for model in manifest.stacks]
    return [[part.location.removeprefix(str(folder)) for part in plan.parts] for plan in plans]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, [["/chat"], ["/small"]]),
        ({"BASE_MODEL": "other"}, [["/other"], ["/small"]]),
        ({"EMBEDDER_BASE_MODEL": "other"}, [["/chat"], ["/other"]]),
        ({"EMBEDDER_BASE_MODEL": "tune"}, [["/chat"], ["/small", "/tune"]]),
        ({"EMBEDDER_BASE_MODEL": "tune", "ADAPTER_BASE_MODEL": "other"}, [["/chat"], ["/small", "/tune"]]),
        ({"EMBEDDER_BASE_MODEL": "tune", "EMBEDDER_ADAPTER_BASE_MODEL": "other"}, [["/chat"], ["/other", "/tune"]]),
    ],
)
def test_a_variable_replaces_only_its_own_model(repo, tmp_path, environ, expected):
    assert parts(repo(TWO, lora("small", "tune/")), tmp_path, **environ) == expected


def test_the_tokenizer_and_the_settings_too(repo, tmp_path):
    @dataclasses.dataclass(kw_only=True)
    class Settings(env.ModelSettings):
        embedder_base_model: str = "other"
        quantization: str = "4bit"

    embedder = repo(TWO).models["embedder"]
    plan = plan_stack(embedder, tmp_path, {"TOKENIZER": "chat"}, settings=Settings(base_model="chat"))
    assert (str(plan.base), str(plan.tokenizer), plan.quantization) == (str(tmp_path / "other"), str(plan.base), None)
    assert plan_stack(embedder, tmp_path, {"EMBEDDER_TOKENIZER": "chat"}).tokenizer.location == str(tmp_path / "chat")


@pytest.mark.parametrize(
    ("named", "top", "expected"),
    [
        ('base = "small"', BASE, [[""], ["/small"]]),
        ('base = "small"', lora("chat"), [["/chat", ""], ["/small"]]),
        ('base = "."', BASE, [["/chat"], [""]]),
        ('[[models.embedder.adapters]]\nname = "tune"', lora("small"), [["/chat"], ["/small", ""]]),
    ],
)
def test_the_top_of_the_repo_belongs_to_one_model(repo, tmp_path, named, top, expected):
    assert parts(repo(f'[model]\nbase = "chat"\n[models.embedder]\n{named}', top), tmp_path) == expected


def test_one_with_no_base_does_not_borrow_the_main_models(repo, tmp_path):
    manifest = repo("[models.embedder]", BASE)
    with pytest.raises(Fault, match=r"^models\.embedder: .* no base .* set EMBEDDER_BASE_MODEL"):
        parts(manifest, tmp_path, BASE_MODEL="chat")
    assert parts(manifest, tmp_path, EMBEDDER_BASE_MODEL="small") == [["/small"]]


def test_a_copy_is_that_model_until_it_names_another_base(repo, tmp_path):
    embedder = repo(TWO).models["embedder"]
    copies = [dataclasses.replace(embedder, dtype="float32"), dataclasses.replace(embedder, base="chat")]
    bases = [plan_stack(copy, tmp_path, {"EMBEDDER_BASE_MODEL": "other"}).base.location for copy in copies]
    assert bases == [str(tmp_path / "other"), str(tmp_path / "chat")]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("[models.Re-ranker]", "lower-case letters"),
        ("[models.adapter]", "ADAPTER_BASE_MODEL"),
        ('[models.a]\nbsae = "x"', r"models\.a\.bsae.*base"),
        ('[models]\nbase = "x"', r"models\.base"),
        ('[[model.adapters]]\nname = "a"\nenv = "A"\n[[models.b.adapters]]\nname = "a"\nenv = "A"', "two models"),
    ],
)
def test_a_bad_manifest(repo, manifest, message):
    with pytest.raises(Fault, match=message):
        repo(manifest)


def test_an_unknown_name(repo):
    with pytest.raises(Fault, match=r"no \[models\.embeder\].*\['embedder'\]"):
        repo(TWO).models["embeder"]


def test_it_loads_with_its_adapter_and_an_error_names_its_own_variable(tmp_path):
    tuned = train(llama(tmp_path / "base"), tmp_path / "tune")
    llama(tmp_path / "narrow", hidden_size=32)
    text = '[[models.judge.adapters]]\nname = "tune"\nsource = "tune"'
    judge = load_manifest(write_files(tmp_path, {"endpoint.toml": text})).models["judge"]
    assert same(logits(load_stack(judge, tmp_path, {"BASE_MODEL": "narrow"}).model), logits(tuned))
    with pytest.raises(Fault, match=r"^models\.judge: .*Set JUDGE_BASE_MODEL .* add models\.judge\.renames"):
        load_stack(judge, tmp_path, {"JUDGE_BASE_MODEL": "narrow"})
