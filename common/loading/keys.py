"""Tensors' names: what an adapter's are called in the model, which may go unused, and when they fit. No torch."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..errors import Fault
from ..source import BAD_FILE, Source

# What PEFT's wrappers put between a module and its tensor. Before a LoRA, `base_layer` tells nested ones apart.
WRAPPER = re.compile(
    r"\.(?:base_layer(?!(?:\.base_layer)*\.lora_)|original_module|token_adapter|modules_to_save(?:\.default)?)(?=\.)"
)
TOKEN_ROWS = ".trainable_tokens_delta"  # Despite its name, it holds the rows themselves.
OLD_TOKEN_ROWS = ".trainable_tokens_original"
# transformers 4 has a module for each expert. Version 5 stacks them, and joins two of their projections.
EXPERT_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
EXPERT_PARTS |= {name: name for name in EXPERT_PARTS.values()}
FUSED_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}
PER_EXPERT = re.compile(rf"(?P<experts>.+\.experts)\.\d+\.(?P<part>{'|'.join(EXPERT_PARTS)})\.lora_.+")
SELECTS_LAYERS = ("layers_to_transform", "exclude_modules")
# Options of adapter_config.json that change more than LoRA layers, whole tensors and their rows.
UNSUPPORTED = ("alora_invocation_tokens", "layer_replication")
CHANGES_BASE = ("pissa", "olora", "corda", "astra", "lora_ga")
MISMATCH_FIX = (
    "Set BASE_MODEL to the model that it was trained on. If only the names differ, add model.renames to endpoint.toml."
)
POOLER = re.compile(r"(\w+\.)?pooler\.(dense\.)?(weight|bias)")
# Only training reads these: the heads of pre-training, batch norm's counter, and the mask of SpecAugment.
TRAINING_ONLY = re.compile(
    r"(cls|vocab_transform|vocab_layer_norm|vocab_projector|sop_classifier|(\w+_)?predictions|quantizer|project_hid"
    r"|project_q)\..+|(.+\.)?(num_batches_tracked|masked_spec_embed)"
)
TASK_HEAD = re.compile(
    r"(lm_head|proj_out|embed_out|(pre_|class_labels_)?classifier|classification_head|score|qa_outputs|projector"
    r"|bbox_predictor)\..+|final_logits_bias"
)
# The layer with a row for each label.
LABEL_LAYER = re.compile(r"((class_labels_)?classifier|classification_head|score)(\.out_proj|\.\d+)?\.weight")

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


def require_tensors(adapter: Source, name: str, shapes: Mapping[str, Sequence[int]]) -> None:
    """`shapes` are those in its file `name`."""
    empty = [key for key, shape in shapes.items() if not math.prod(shape)]
    if shapes and not empty:
        return
    problem = f"has a {name} with no tensors in it."
    if empty:
        problem = f"has a {name} with {len(empty):,} empty tensor(s) ({_some(empty)})."
    fix = "Use a checkpoint's copy, or save it again. Under DeepSpeed ZeRO-3 or FSDP, gather the weights first."
    raise adapter.error(problem, fix, kind=BAD_FILE)


def require_plain_experts(adapter: Source, config: Mapping[str, Any]) -> None:
    """For an adapter with a LoRA for each of the experts that the model has stacked."""
    for option in ("use_dora", "lora_bias"):
        if config.get(option):
            problem = f"has {option} on single experts, which transformers 5 keeps in one tensor."
            fix = "Merge it into its base with PEFT and transformers 4."
            raise adapter.error(problem, fix, kind="unsupported-adapter")


def require_same_parameters(attached: Mapping[str, Collection[str]]) -> None:
    """`attached` gives, for each adapter that is not merged, the parameters that it adapts as `target_parameters`."""
    adapted = {name: set(parameters) for name, parameters in attached.items() if parameters}
    names = list(adapted)
    for name in names[1:]:
        differing = adapted[name] ^ adapted[names[0]]
        if differing:
            raise Fault(
                f"PEFT cannot keep both {names[0]!r} and {name!r} attached, since only one adapts {_some(differing)}.",
                "Set merge = true on one of them, or serve them apart.",
                kind="attached-parameters",
            )


def token_indices(config: Mapping[str, Any], tensors: Iterable[str], embedding: Iterable[str]) -> dict[str, list[int]]:
    """`trainable_token_indices` for each of the model's `tensors` that it names. A plain list is for `embedding`."""
    listed = config.get("trainable_token_indices")
    if not listed:
        return {}
    if not isinstance(listed, dict):
        return dict.fromkeys(embedding, listed)
    indices = {}
    for key in tensors:
        for module, of_module in listed.items():
            if ends_with(key, [f"{module}.weight"]):
                indices[key] = of_module
    return indices


def rows_with_tokens(key: str, rows: int, indices: Collection[int]) -> int:
    """How long a tensor of `rows` rows becomes when those at `indices` are written."""
    new = {index for index in indices if index >= rows}
    needed = max(new, default=rows - 1) + 1
    if rows + len(new) < needed:
        raise Fault(
            f"An adapter trains row {needed - 1:,} of {key}, but no weights hold all those from {rows:,} up to it.",
            "Save it with save_embedding_layers=True, or set BASE_MODEL to the model with those rows.",
            kind=UNTRAINED_ROWS,
        )
    return needed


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
    if not found:
        return None
    return module.replace(".base_layer", "")


def is_original(saved: str) -> bool:
    """Whether a saved key is what one of `modules_to_save` was copied from."""
    return ".original_module." in saved


def is_inside(key: str, modules: Iterable[str]) -> bool:
    """Whether a tensor belongs to one of the modules, each given as a name or as the end of a path."""
    return any(f".{module}." in f".{key}" for module in modules)


def ends_with(name: str, endings: Iterable[str]) -> bool:
    """As PEFT matches a list of targets."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def spare_keys(unused: Iterable[str], ignored: Collection[str], *, other_head: bool) -> set[str]:
    """The unused tensors that are no sign of wrong weights. `ignored` is `model.ignore_keys`.

    A task's head is spare only if the model is meant to run with `other_head`: none, or an adapter's.
    """
    kinds = [POOLER, TRAINING_ONLY]
    if other_head:
        kinds.append(TASK_HEAD)
    spare = set()
    for key in unused:
        if any(kind.fullmatch(key) for kind in kinds) or any(re.search(pattern, key) for pattern in ignored):
            spare.add(key)
    return spare


def is_head(key: str) -> bool:
    """Whether an adapter may bring this tensor to a base that lacks it, or has it for other labels."""
    return bool(TASK_HEAD.fullmatch(key) or POOLER.fullmatch(key))


def label_count(shapes: Mapping[str, Sequence[int]]) -> int | None:
    """How many labels the head among these tensors has, if there is one."""
    layers = [key for key in shapes if LABEL_LAYER.fullmatch(key)]
    if not layers:
        return None
    last = max(layers)
    if last.startswith("class_labels_"):
        return shapes[last][0] - 1  # A detector has one more row, for "no object".
    return shapes[last][0]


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
