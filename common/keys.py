"""What an adapter's tensors are called in the model, and when they fit it. Shared by start-up and `check`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from .errors import Fault
from .source import Source

__all__: list[str] = []

# What PEFT's wrappers put between a module and its tensor.
WRAPPER = re.compile(r"\.(?:base_layer|original_module|modules_to_save(?:\.default)?)(?=\.)")
# Options of adapter_config.json that change more than LoRA layers and whole tensors.
UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices")
CHANGES_BASE = ("pissa", "olora", "corda", "lora_ga")
MISMATCH_FIX = (
    "Set BASE_MODEL to the model that it was trained on. If only the names differ, add model.renames to endpoint.toml."
)

# Kinds of error.
MISFIT = "misfit"
UNTRAINED_ROWS = "untrained-rows"


def unsupported(config: Mapping[str, Any]) -> str | None:
    """What in an adapter_config.json a stack cannot apply, if anything."""
    if config.get("peft_type") != "LORA":
        return f"peft_type {config.get('peft_type')}"
    if str(config.get("init_lora_weights")).lower().startswith(CHANGES_BASE):
        return f"init_lora_weights {config['init_lora_weights']}"
    for option in UNSUPPORTED:
        if config.get(option):
            return option
    return None


def require_supported(adapter: Source, config: Mapping[str, Any]) -> None:
    option = unsupported(config)
    if option:
        problem = f"has {option}, which a stack cannot apply."
        raise adapter.error(problem, "Merge it into its base with PEFT.", kind="unsupported-adapter")


def require_trained_rows(before: Sequence[int], after: Sequence[int]) -> None:
    """Each holds the embedding's rows, then the head's if there is one: of the base, and with all its adapters."""
    if not after:
        return
    embedding, head = after[0], after[-1]
    grew_alike = embedding - before[0] == head - before[-1]  # Some bases have more rows at one end.
    if embedding != head and not grew_alike:
        raise Fault(
            f"With its adapters the model has {embedding:,} embedding rows and {head:,} rows in its head, so "
            "nothing trained the new tokens at one end.",
            "Save the adapter with both in modules_to_save.",
            kind=UNTRAINED_ROWS,
        )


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


def is_original(saved: str) -> bool:
    """Whether a saved key is what one of `modules_to_save` was copied from."""
    return ".original_module." in saved


def is_inside(key: str, modules: Iterable[str]) -> bool:
    """Whether a tensor belongs to one of the modules, each given as a name or as the end of a path."""
    return any(f".{module}." in f".{key}" for module in modules)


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
    shown = sorted(keys)[:3]
    if len(keys) > len(shown):
        shown.append("...")
    return ", ".join(shown)
