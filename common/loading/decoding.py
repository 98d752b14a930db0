"""How a checkpoint says that it should be decoded. `new` makes a handler's defaults of it, and `bake` keeps it."""

from collections.abc import Sequence
from typing import Any

from ..source import Source

# What transformers takes for a key that the checkpoint leaves out.
ALWAYS = {
    "do_sample": False,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0.0,
    "min_length": 0,
    "min_new_tokens": 0,
    "guidance_scale": 1.0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "stop_strings": None,
}
WHEN_SAMPLING = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
UNSET: dict[str, Any] = ALWAYS | WHEN_SAMPLING


def saved_decoding(parts: Sequence[Source]) -> dict[str, Any]:
    """That of the last part of a stack that has any. A saved config leaves out defaults, so two are never mixed."""
    base, *adapters = parts
    files = [(adapter, "generation_config.json") for adapter in reversed(adapters)]
    if "generation_config.json" in base.files:
        files.append((base, "generation_config.json"))
    else:
        files.append((base, "config.json"))  # Where older checkpoints have it, and transformers still looks.
    for source, name in files:
        if name not in source.files:
            continue
        saved = {key: value for key, value in source.read_json(name).items() if key in UNSET and value is not None}
        if saved:
            return saved
    return {}
