"""What the tensors in an adapter's files are called in the model. Pure functions, shared by start-up and `check`."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# What PEFT's wrappers put between a module and its tensor.
WRAPPER = re.compile(r"\.(?:base_layer|original_module|modules_to_save(?:\.default)?)(?=\.)")
# Options of adapter_config.json that change more than LoRA layers and whole tensors.
UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices")
CHANGES_BASE = ("pissa", "olora", "corda", "lora_ga")


def unsupported(config: Mapping[str, Any]) -> str | None:
    """What in an adapter_config.json a stack cannot apply, if anything."""
    if config.get("peft_type") != "LORA":
        return f"peft_type {config.get('peft_type')}"
    if str(config.get("init_lora_weights")).lower().startswith(CHANGES_BASE):
        return f"init_lora_weights {config['init_lora_weights']}"
    return next((option for option in UNSUPPORTED if config.get(option)), None)


def model_key(saved: str, renames: Mapping[str, str]) -> str:
    """`base_model.model.lm_head.modules_to_save.weight` is `lm_head.weight`. Then the first matching rename applies."""
    key = WRAPPER.sub("", saved.removeprefix("base_model.model."))
    for pattern, replacement in renames.items():
        renamed, count = re.subn(pattern, replacement, key, count=1)
        if count:
            return renamed
    return key


def lora_module(key: str) -> str | None:
    """The module that a LoRA tensor adapts; None for a tensor that replaces one of the model's."""
    module, found, _ = key.partition(".lora_")
    return module if found else None


def key_problems(
    missing: Collection[str] = (),
    unused: Collection[str] = (),
    misshapen: Collection[tuple[str, Iterable[int], Iterable[int]]] = (),
) -> list[str]:
    """Clauses for a message. `misshapen` holds each key with its shape in the file, then in the model."""
    shapes = [f"{key} is {list(found)} but the model's is {list(needed)}" for key, found, needed in misshapen]
    kinds = {"missing": missing, "that the model does not use": unused, "of the wrong shape": shapes}
    return [f"{len(keys):,} tensor(s) {kind} ({_some(keys)})" for kind, keys in kinds.items() if keys]


def _some(keys: Collection[str]) -> str:
    return ", ".join(sorted(keys)[:3]) + (", ..." if len(keys) > 3 else "")
