"""Which models `dtype = "auto"` halves on a GPU. Shared by start-up, `check`, `new` and `bake`."""

import re
from collections.abc import Mapping
from typing import Any

HALF = ("float16", "bfloat16")
WRITES_TEXT = re.compile(r"CausalLM|LMHeadModel|Seq2Seq|TextToText|MultimodalLM|ConditionalGeneration|EncoderDecoder")


def gpu_dtype(auto_class: str, config: Mapping[str, Any]) -> str:
    """A writer only ranks tokens. Other models' numbers are the answer: in bfloat16, a box is off by whole pixels."""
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
