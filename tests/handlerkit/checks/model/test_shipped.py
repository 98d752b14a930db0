"""`check` plans with the handler's own settings, and with the `common/` that its bundle gets."""

import json
import shutil

import numpy
import pytest
from safetensors.numpy import save

from handlerkit.checks import check_handler
from handlerkit.workspace import Handler
from support import ROOT, write_files
from support.hub import Hub

pytestmark = pytest.mark.slow

HANDLER = """
from dataclasses import dataclass
from common.endpoint import Endpoint
from common.env import ModelSettings
from common.fields import field
@dataclass(kw_only=True)
class Settings(ModelSettings):
    {settings}
class EndpointHandler(Endpoint):
    settings_type = Settings
"""
PROJECTION = "model.layers.0.q_proj"
OWN_ADAPTER = '[[model.adapters]]\nname = "a"\nsource = "."\n'
FINE = [("info", "memory")]


def tensors(shapes):
    return save({key: numpy.zeros(shape, "float32") for key, shape in shapes.items()})


BASE = {
    "config.json": '{"model_type": "llama"}',
    "vocab.json": '{"a": 0}',
    "model.safetensors": tensors({"model.embed_tokens.weight": (4, 8), f"{PROJECTION}.weight": (8, 8)}),
}
LORA = {
    "adapter_config.json": json.dumps({"peft_type": "LORA", "base_model_name_or_path": "/content/base"}),
    "adapter_model.safetensors": tensors(
        {f"{PROJECTION}.lora_A.weight": (2, 8), f"{PROJECTION}.lora_B.weight": (8, 2)}
    ),
}


@pytest.fixture
def make(tmp_path):
    """A handler in a workspace, with a base in its folder."""

    def handler(manifest, settings="pass", files=None):
        shutil.copytree(ROOT / "common", tmp_path / "common")
        own = {"handler.py": HANDLER.format(settings=settings), **(files or {})}
        own["endpoint.toml"] = f"{manifest}\n[hardware]\nmemory_gb = 1\n"
        write_files(tmp_path / "handlers/mine/base", BASE)
        return Handler(write_files(tmp_path / "handlers/mine", own))

    return handler


def findings(handler, offline=True, **options):
    """Those of the model checks. The made-up handlers have no lock."""
    codes = {"bundle", "manifest", "settings", "stack", "weights", "adapter", "tokenizer", "access", "memory"}
    return [each for each in check_handler(handler, offline=offline, **options) if each.code in codes]


def verdicts(handler, **options):
    return [(each.severity, each.code) for each in findings(handler, **options)]


@pytest.mark.parametrize(
    "settings",
    [
        'base_model: str | None = "base"',
        'base_model: str | None = field(None, aliases=("model_id",))',
        'def __post_init__(self): self.base_model = "base"',
    ],
)
def test_the_settings_select_the_base(make, settings):
    handler = make('[model]\nbase = "/gone"\n[deploy.variables]\nMODEL_ID = "base"', settings)
    assert verdicts(handler) == FINE


@pytest.mark.parametrize(("settings", "form"), [("pass", "32-bit"), ("quantization: str | None = None", "4bit")])
def test_quantization_counts_only_where_it_is_declared(make, monkeypatch, settings, form):
    monkeypatch.setenv("QUANTIZATION", "4bit")
    [estimate] = findings(make('[model]\nbase = "base"', settings))
    assert form in estimate.problem


@pytest.mark.parametrize("settings", ["api_key: str = field()", "import torch"])
def test_settings_that_cannot_be_read_here_are_no_error(make, settings):
    assert verdicts(make('[model]\nbase = "base"', settings)) == [("unchecked", "settings"), *FINE]


@pytest.mark.parametrize("auto_class", ["AutoModelForCausalLM", "custom"])
def test_an_edited_common_makes_the_plan(make, tmp_path, auto_class):
    handler = make(f'[model]\nbase = "base"\nauto_class = "{auto_class}"')
    assert "error" not in dict(verdicts(handler))
    sources = tmp_path / "common/sources.py"
    sources.write_text(sources.read_text().replace("named or model.base", '"/mirror/" + model.base'))
    [finding] = findings(handler)
    assert (finding.severity, finding.code) == ("error", "stack")
    assert finding.problem.count("/mirror/base") == 1


def test_an_edit_that_crashes_the_planner_is_an_error(make, tmp_path):
    handler = make('[model]\nbase = "base"')
    with (tmp_path / "common/sources.py").open("a") as sources:
        sources.write("def plan_stack(*arguments):\n    return typo\n")
    assert verdicts(handler) == [("error", "stack")]


@pytest.mark.parametrize(
    ("model", "files", "expected"),
    [
        (f'base = "base"\n{OWN_ADAPTER}', LORA, FINE),
        (f'base = "base"\n{OWN_ADAPTER}', {}, [("unchecked", "stack"), *FINE]),  # It may be on the Hub.
        (OWN_ADAPTER, LORA, [("error", "stack")]),  # It is here, and names its trainer's path.
        ('base = "base"\nauto_class = "custom"', {}, [("unchecked", "stack")]),
    ],
)
def test_errors_are_told_apart(make, model, files, expected):
    assert verdicts(make(f"[model]\n{model}", files=files)) == expected


def test_the_hub_is_read_with_the_token_and_its_silence_is_no_verdict(make, monkeypatch):
    with Hub() as hub:
        hub.patch(monkeypatch)
        hub.seed("meta/base", BASE, gated=True).granted.add("tester")
        handler = make('[model]\nbase = "meta/base"')
        assert verdicts(handler, offline=False) == [("warning", "access"), *FINE]
        hub.fail("GET /api/", 500, times=50)
        monkeypatch.setenv("BASE_MODEL", "meta/other")
        assert verdicts(handler, offline=False) == [("unchecked", "stack")]


def test_a_handler_that_prints_as_it_is_imported_is_understood(make):
    assert verdicts(make('[model]\nbase = "base"', 'print("hello")')) == FINE


def test_a_manifest_that_the_tool_refuses_is_reported_once(make):
    [finding] = findings(make("typo = 1"))
    assert "refresh" not in finding.fix


@pytest.mark.parametrize("header", [b"", b"[]", b'{"a": 1}', b'{"a": {}}', b"{"])
def test_a_file_whose_header_is_no_header(make, header):
    data = len(header).to_bytes(8, "little") + header
    handler = make('[model]\nbase = "base"', files={"base/model.safetensors": data})
    assert verdicts(handler)[0] == ("error", "stack")
