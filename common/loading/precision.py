"""Which dtype or quantisation a base loads in, and what may then be merged into it. Shared with the tool."""

import re
from collections.abc import Mapping
from typing import Any, get_args

from .. import manifest
from ..errors import Fault
from ..source import Source
from ..sources import Plan

HALF = ("float16", "bfloat16")
WRITES_TEXT = re.compile(r"CausalLM|LMHeadModel|Seq2Seq|TextToText|MultimodalLM|ConditionalGeneration|EncoderDecoder")
UNSLOTH_4BIT = re.compile(r"(unsloth/.+?)(-unsloth)?-bnb-4bit", re.IGNORECASE)


def gpu_dtype(auto_class: str, config: Mapping[str, Any]) -> str:
    """A text generator only ranks tokens. Other models return their numbers, and bfloat16 moves a box by pixels."""
    if writes_text(auto_class):
        return "bfloat16"
    return saved_dtype(config)


def writes_text(auto_class: str) -> bool:
    return bool(WRITES_TEXT.search(auto_class))


def saved_dtype(config: Mapping[str, Any]) -> str:
    """By a model's config.json."""
    saved = config.get("dtype") or config.get("torch_dtype")
    if saved in HALF:
        return str(saved)
    return "float32"


def requested_bits(model: manifest.Model, plan: Plan, *, on_gpu: bool) -> str:
    """What to ask of bitsandbytes: "4bit", "8bit" or "none". The handler's setting comes before the manifest."""
    if is_saved_quantized(plan):
        return "none"
    choice: str = model.quantization
    if plan.quantization in get_args(manifest.Quantization):  # Any other value means something to the handler alone.
        choice = str(plan.quantization)
    if choice != "auto":
        return choice
    return "4bit" if on_gpu else "none"


def is_saved_quantized(plan: Plan) -> bool:
    return bool(plan.base.read_json("config.json").get("quantization_config"))


def adapters_to_merge(model: manifest.Model, plan: Plan, bits: str) -> list[str]:
    """Their names. An adapter with no `merge` stays attached to a quantised base, and is always on."""
    if bits == "none" and not is_saved_quantized(plan):
        return [adapter.name for adapter in plan.adapters if adapter.merge is not False]
    names = [adapter.name for adapter in plan.adapters if adapter.merge]
    if names and not model.merge_quantized:
        otherwise = "bake the stack and quantise the baked model"
        if is_saved_quantized(plan):
            otherwise = f"set {plan.base.fix} to {unquantised_name(plan.base) or 'the original'}"
        raise Fault(
            f"Merging the adapter {names[0]!r} into a quantised base changes the output.",
            f"In endpoint.toml, remove its merge = true or set model.merge_quantized = true; or {otherwise}.",
            kind="quantised-merge",
        )
    return names


def unquantised_name(base: Source) -> str | None:
    """Unsloth trains on its own 4-bit copy of a model, and names that copy as the adapter's base."""
    match = UNSLOTH_4BIT.fullmatch(base.location)
    if not match:
        return None
    return match[1]
