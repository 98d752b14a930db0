"""What a model or a GPU needs besides transformers: a package for its quantisation, or a newer torch."""

import ast
import re
from collections.abc import Iterator
from typing import Any, get_args

from packaging.version import Version

from ...common.manifest import FILENAME, Manifest, Model, Quantization
from ..finding import Finding
from ..packages.requirements import ADOPT, IN_THE_LOCK, how_to_add
from ..subject import Subject

Config = dict[str, Any]

# What transformers' quantisers refuse to load without, by `quant_method`. Where there are several, any one will do.
QUANTIZERS = {
    "aqlm": ["aqlm"],
    "auto-round": ["auto-round"],
    "awq": ["gptqmodel"],
    "bitsandbytes": ["bitsandbytes"],
    "compressed-tensors": ["compressed-tensors"],
    "eetq": ["kernels"],
    "gptq": ["gptqmodel"],
    "hqq": ["hqq"],
    "quanto": ["optimum-quanto"],
    "quark": ["amd-quark"],
    "torchao": ["torchao"],
    "vptq": ["vptq"],
}
QUANTIZERS_BEFORE_5 = QUANTIZERS | {"awq": ["autoawq"], "eetq": ["eetq"], "gptq": ["gptqmodel", "auto-gptq"]}
BITSANDBYTES = "bitsandbytes>=0.50.2"  # It runs on the container's torch, on a CPU too.

# transformers' masking_utils refuses `or_mask_function` and `and_mask_function` on an older torch.
MASK_TORCH = Version("2.6")
FIRST_WITH_MASK_FUNCTIONS = Version("4.53")
ALWAYS_PASS_ONE = {"esmfold2", "moonshine_streaming", "nemotron3_5_asr", "nemotron_asr_streaming", "t5gemma2"}
FIRST_WITH_BIDIRECTIONAL = Version("4.57")
PASS_ONE_IF_BIDIRECTIONAL = {"gemma3", "gemma3_text", "step3p5", "step3p7"}
MXFP4_TORCH = Version("2.6")  # transformers' quantiser begins by asking `torch.accelerator`.
BLACKWELL = re.compile(r"\bg?b[123]00\b|rtx-?(pro|50[6-9]0)|blackwell", re.IGNORECASE)
BLACKWELL_TORCH = Version("2.8")  # The first that PyPI has with CUDA 12.8.
RUN_ON_TORCH = {"torch", "transformers", "diffusers", "sentence_transformers", "peft", "timm"}
# With its own torch, the lock hides the container's torchvision, which processors use.
NEWER_TORCH = '"torch==2.13.0", "torchvision"'
TAKES_MEDIA = re.compile(r"ImageTextToText|Multimodal|ConditionalGeneration|ImageClassification")
PREPARES_MEDIA = re.compile(r"(Auto|Gemma\w+)Processor|image-text-to-text|any-to-any")


def packages_for(config: Config) -> list[str]:
    """What `new` adds for this model, beyond transformers and PEFT."""
    method = quantization_method(config)
    packages = QUANTIZERS.get(method or "", [])[:1]
    if method == "bitsandbytes":
        packages = [BITSANDBYTES]
    elif method == "gptq":
        packages.append("optimum")
    if _uses_timm(config):
        packages.append("timm")
    return packages


def check_requested_bits(subject: Subject, model: Model, setting: str | None) -> Iterator[Finding]:
    """For a base that is not saved quantised. `setting` is the handler's QUANTIZATION, if it declares one."""
    choice, cause = str(model.quantization), "model.quantization"
    if setting in get_args(Quantization):
        choice, cause = str(setting), "QUANTIZATION"
    on_gpu = subject.manifest.hardware.accelerator == "gpu"
    if choice == "none" or (choice == "auto" and not on_gpu) or subject.has("bitsandbytes"):
        return
    problem = f"{cause} is {choice!r}, which needs bitsandbytes, and the endpoint would not have it."
    yield Finding("error", "quantization", FILENAME, problem, _how_to_add(subject, "bitsandbytes"))


def check_saved_quantization(subject: Subject, config: Config, place: str) -> Iterator[Finding]:
    if not subject.hosts:
        return
    method = quantization_method(config)
    table = QUANTIZERS if subject.version("transformers").major >= 5 else QUANTIZERS_BEFORE_5
    missing = []
    if method in table and not any(map(subject.has, table[method])):
        missing.append(table[method][0])
    if method == "gptq" and not subject.has("optimum"):
        missing.append("optimum")
    for package in missing:
        problem = f"The weights are quantised with {method}. That needs {package}, which the endpoint would not have."
        yield Finding("error", "quantization", place, problem, _how_to_add(subject, package))


def check_torch(subject: Subject, config: Config, place: str) -> Iterator[Finding]:
    torch, transformers = subject.version("torch"), subject.version("transformers")
    hosts = _on_known_torch(subject)
    if hosts and quantization_method(config) == "mxfp4" and torch < MXFP4_TORCH:
        problem = f"The weights are in MXFP4, for which the endpoint's torch {torch} has no kernels."
        yield Finding("error", "torch", place, problem, _how_to_get_torch(subject, f'{NEWER_TORCH}, "kernels"'))
    if not hosts or torch >= MASK_TORCH or transformers < FIRST_WITH_MASK_FUNCTIONS:
        return
    requests = _failing_requests(subject, config, transformers)
    if not requests:
        return
    problem = (
        f"On transformers {transformers}, the attention masks of {config['model_type']!r} need torch {MASK_TORCH}. "
        f"The endpoint would have {torch}, so the model would load, and fail on {requests}."
    )
    yield Finding("error", "torch", place, problem, _how_to_get_torch(subject, NEWER_TORCH))


def check_card(subject: Subject) -> Iterator[Finding]:
    torch = subject.version("torch")
    uses_torch = subject.manifest.stacks or any(each.top in RUN_ON_TORCH for each in subject.graph.imports)
    if not uses_torch or torch >= BLACKWELL_TORCH or torch.local == "cu128":
        return
    for host in _on_known_torch(subject):
        card = host.hardware.instance_type
        if BLACKWELL.search(card):
            problem = f"{card} is a Blackwell card, for which the endpoint's torch {torch} has no kernels."
            fix = f"{_how_to_get_torch(subject, NEWER_TORCH)} Or choose an earlier card, such as nvidia-h200."
            yield Finding("error", "torch", FILENAME, problem, fix)


def _on_known_torch(subject: Subject) -> list[Manifest]:
    """An image of the user's choice brings a torch of its own, unless the lock has one."""
    if "torch" in subject.locked:
        return subject.hosts
    return [each for each in subject.hosts if each.deploy.server == "platform" or not each.deploy.image]


def _how_to_get_torch(subject: Subject, lines: str) -> str:
    if subject.private:
        return f"Write {lines} in place of any torch under {IN_THE_LOCK}."
    return f"requirements.txt cannot replace the server's torch. For {lines} and transformers, {ADOPT}."


def _how_to_add(subject: Subject, package: str) -> str:
    if not subject.private:
        return how_to_add(subject, package, eager=False)
    line = BITSANDBYTES if package == "bitsandbytes" else package
    return f'Add "{line}" to {IN_THE_LOCK}.'


def quantization_method(config: Config) -> str | None:
    table = config.get("quantization_config") or _text_config(config).get("quantization_config")
    if not isinstance(table, dict):
        return None
    if table.get("load_in_4bit") or table.get("load_in_8bit"):  # Early checkpoints name no method.
        return "bitsandbytes"
    return str(table.get("quant_method")).lower()


def _failing_requests(subject: Subject, config: Config, transformers: Version) -> str | None:
    """The requests for which the architecture passes a mask function."""
    model_type = str(config.get("model_type"))
    bidirectional = _text_config(config).get("use_bidirectional_attention")
    if model_type in ALWAYS_PASS_ONE or (model_type == "t5gemma" and transformers.major < 5):
        return "every request"
    if model_type in PASS_ONE_IF_BIDIRECTIONAL and bidirectional and transformers >= FIRST_WITH_BIDIRECTIONAL:
        return "every request"
    if not _uses_a_processor(subject):
        return None
    if model_type in ("gemma3", "shieldgemma2") or (model_type == "gemma4" and bidirectional == "vision"):
        return "every request that its processor prepares"
    if model_type == "gemma4" and config.get("audio_config") and subject.bundle.handler_uses("common/audio.py"):
        return "every request with sound"
    return None


def _uses_a_processor(subject: Subject) -> bool:
    """The masks follow the token types that a processor adds. With a tokenizer alone, these models run."""
    if subject.manifest.stacks:
        return any(TAKES_MEDIA.search(model.auto_class) for model in subject.manifest.stacks)
    return any(PREPARES_MEDIA.search(ast.unparse(tree)) for tree in subject.reached.values())


def _uses_timm(config: Config) -> bool:
    backbone = config.get("backbone_config")
    if isinstance(backbone, dict):
        return backbone.get("model_type") == "timm_backbone"
    named_in_timm = bool(config.get("backbone")) and config.get("use_timm_backbone", True)
    return named_in_timm or config.get("model_type") == "timm_wrapper"


def _text_config(config: Config) -> Config:
    text = config.get("text_config")
    return text if isinstance(text, dict) else config
