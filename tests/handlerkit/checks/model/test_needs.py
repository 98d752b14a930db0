"""Models that need a package or a torch that the endpoint would not have."""

import json
import re
from pathlib import Path

import pytest
import transformers

from handlerkit.checks import check_handler
from handlerkit.checks.model.own_repo import find_repo
from handlerkit.workspace import Handler
from support import write_files
from support.pinned import BASE, PLANNING_HANDLER, adapter, lora

pytestmark = pytest.mark.slow

PACKAGES = ["transformers==5.18.0"]
VISION = 'auto_class = "AutoModelForImageTextToText"'
BNB = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
MXFP4 = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
VLLM = '[deploy]\nserver = "vllm"'


def card(name, table="hardware"):
    return f'[{table}]\naccelerator = "gpu"\ninstance_type = "{name}"'


@pytest.fixture
def errors(tmp_path):
    def run(code, model="", config=None, packages=(), base="."):
        manifest = f'[model]\nbase = "{base}"\n{model}\n[runtime]\npackages = {json.dumps([*PACKAGES, *packages])}'
        files = {"handler.py": PLANNING_HANDLER.format(settings="quantization: str | None = None")}
        files["endpoint.toml"] = manifest
        if base == ".":
            files |= BASE | {"config.json": json.dumps({"model_type": "llama", **(config or {})})}
        findings = check_handler(Handler(write_files(tmp_path / "mine", files)), offline=True)
        return [each for each in findings if (each.severity, each.code) == ("error", code)]

    return run


def advised(findings):
    return re.findall(r'"([^"]+)"', " ".join(each.fix for each in findings))


@pytest.mark.parametrize(
    ("model", "options", "lines"),
    [
        ('quantization = "8bit"', {}, ["bitsandbytes>=0.50.2"]),
        ('quantization = "4bit"', {"base": "acme/unread"}, ["bitsandbytes>=0.50.2"]),
        ('quantization = "auto"\n[hardware]\naccelerator = "gpu"', {}, ["bitsandbytes>=0.50.2"]),
        ('quantization = "auto"', {}, []),
        ('[deploy.variables]\nQUANTIZATION = "4bit"', {}, ["bitsandbytes>=0.50.2"]),
        ('quantization = "4bit"\n[deploy.variables]\nQUANTIZATION = "none"', {}, []),
        ('quantization = "4bit"', {"config": BNB}, ["bitsandbytes>=0.50.2"]),
        ("", {"config": {"quantization_config": {"quant_method": "gptq"}}}, ["gptqmodel", "optimum"]),
        ('quantization = "4bit"', {"config": {"quantization_config": {"quant_method": "fp8"}}}, []),
        (VLLM, {"config": {"quantization_config": {"quant_method": "awq"}}}, []),
    ],
)
def test_quantisation(errors, model, options, lines):
    assert advised(errors("quantization", model, **options)) == lines
    if lines:
        assert errors("quantization", model, packages=lines, **options) == []


def test_a_quantised_checkpoint_that_a_hand_written_handler_names(check, cloud):
    cloud.hub.seed("acme/small", {"config.json": json.dumps({"model_type": "llama", **BNB})})
    code = "from transformers import AutoModel\nAutoModel.from_pretrained('acme/small')"
    [finding] = check(code, {"models.lock": "another tool's"}, offline=False)
    assert (finding.severity, finding.code, finding.place) == ("error", "quantization", "handler.py:2")
    assert "requirements.txt" in finding.fix
    assert "quantization" not in [
        each.code for each in check(code, {"requirements.txt": "bitsandbytes"}, offline=False)
    ]


@pytest.mark.parametrize(
    ("model", "config", "fails"),
    [
        (VISION, {"model_type": "gemma3"}, True),
        ("", {"model_type": "gemma3"}, False),
        ("", {"model_type": "gemma3_text"}, False),
        ("", {"model_type": "gemma3_text", "use_bidirectional_attention": True}, True),
        (VISION, {"model_type": "gemma4", "text_config": {"use_bidirectional_attention": "vision"}}, True),
        (VISION, {"model_type": "gemma4", "text_config": {}}, False),
        ("", {"model_type": "t5gemma2"}, True),
        ("", {"model_type": "t5gemma"}, False),
        ("", MXFP4, True),
        (VLLM, MXFP4, False),
        (f'{VLLM}\n[stages.test.deploy]\nserver = "platform"', MXFP4, True),
        (card("nvidia-b200"), {}, True),
        (card("nvidia-rtx-pro-6000"), {}, True),
        (card("nvidia-b200", "stages.big.hardware"), {}, True),
        (card("nvidia-h200"), {}, False),
        (f"{card('nvidia-b200')}\n{VLLM}", {}, False),
        (f'{card("nvidia-b200")}\n[deploy]\nserver = "handlerkit"', {}, True),
        (f'{card("nvidia-b200")}\n[deploy]\nserver = "handlerkit"\nimage = "acme/newer:1"', {}, False),
    ],
)
def test_torch(errors, model, config, fails):
    lines = advised(errors("torch", model, config))
    assert bool(lines) == fails
    if fails:
        assert errors("torch", model, config, packages=lines) == []


@pytest.mark.parametrize(("requirements", "fails"), [("", False), ("transformers==4.57.6", True)])
def test_gemma3_in_a_hand_written_handler(check, requirements, fails):
    files = {"config.json": '{"model_type": "gemma3"}', "requirements.txt": requirements}
    findings = check("from transformers import AutoProcessor", files)
    assert ("torch" in [each.code for each in findings]) == fails


@pytest.mark.parametrize(("code", "fails"), [("import torch", True), ("import transformers", True), ("", False)])
def test_a_blackwell_card_under_a_hand_written_handler(check, code, fails):
    findings = check(code, {"endpoint.toml": card("nvidia-b200")})
    assert ("torch" in [each.code for each in findings]) == fails


def test_no_other_architecture_passes_a_mask_function():
    """When this fails after an upgrade, bring the rules in needs.py up to date."""
    judged = {"esmfold2", "gemma3", "gemma4", "moonshine_streaming", "nemotron_asr_streaming", "step3p7", "t5gemma2"}
    only_on_request = {"esmc", "gemma4_unified"}  # With `sequence_id`, and with a static cache.
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    passing = re.compile(rb'(or|and)_mask_function(=|"\] =)')
    assert {path.parent.name for path in files if passing.search(path.read_bytes())} == judged | only_on_request


@pytest.mark.parametrize(("model_type", "in_requirements"), [("qwen3_vl", True), ("audioflamingo3", False)])
def test_an_upgrade_is_advised_where_it_works(check, model_type, in_requirements):
    files = {"config.json": json.dumps({"model_type": model_type})}
    [finding] = check("import transformers", files)
    assert ("`transformers==4.57.6`" in finding.fix) == in_requirements
    upgraded = check("import transformers", files | {"requirements.txt": "transformers==4.57.6"})
    assert ("architecture" in [each.code for each in upgraded]) != in_requirements


def test_the_repo_of_a_manifest_without_a_model(cloud, tmp_path):
    cloud.hub.seed("acme/mine")
    assert find_repo(Handler(write_files(tmp_path, {"endpoint.toml": 'repo = "acme/mine"'}))) == "acme/mine"


def test_a_declared_adapter_must_be_in_the_folder_or_the_repo(cloud, tmp_path):
    def missing(**options):
        return [each.severity for each in check_handler(handler, **options) if "adapter_config.json" in str(each)]

    cloud.hub.seed("acme/base", BASE)
    cloud.hub.seed("acme/mine")
    files = {"handler.py": PLANNING_HANDLER.format(settings="pass")}
    files["endpoint.toml"] = f'[model]\nbase = "acme/base"{adapter(".")}'
    handler = Handler(write_files(tmp_path / "mine", files))
    assert (missing(), missing(repo="acme/mine")) == (["unchecked"], ["error"])
    write_files(handler.folder, lora())
    assert missing(repo="acme/mine") == []
