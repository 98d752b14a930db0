"""Applies a stack's adapters, and turns the attached ones on and off."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .adapter import Adapter, lora_layers
from .weights import Tensors, Weights


@dataclass
class Version:
    """The model's replaceable tensors as one adapter has them, or as they are with none."""

    tensors: Tensors
    tokens: int  # How many of the head's rows it has weights for.
    slot: str = ""


class Switch:
    """PEFT's own switch leaves replaced tensors in place, so both versions of each are kept and swapped."""

    def __init__(self, weights: Weights, plain: Version, versions: dict[str, Version]) -> None:
        self.weights, self.plain, self.versions = weights, plain, versions
        self.layers = list(lora_layers(weights.model).values())
        if plain.tokens < weights.rows()[-1]:
            weights.model.get_output_embeddings().register_forward_hook(self._hide_unknown_tokens)
        self._turn_on(versions)

    @contextmanager
    def using(self, names: Collection[str]) -> Iterator[None]:
        before = self.on
        try:
            self._turn_on(names)
            yield
        finally:
            self._turn_on(before)

    def _turn_on(self, names: Collection[str]) -> None:
        self.on: dict[str, Version] = {name: version for name, version in self.versions.items() if name in names}
        versions = [self.plain, *self.on.values()]
        self.weights.put({key: tensor for version in versions for key, tensor in version.tensors.items()})
        self.tokens = max(version.tokens for version in versions)
        for layer in self.layers:
            layer.set_adapter([version.slot for version in self.on.values()], inference_mode=True)

    def _hide_unknown_tokens(self, _head: Any, _inputs: Any, logits: Any) -> None:
        """Tokens that an adapter added are never written while it is off."""
        logits[..., self.tokens :] = torch.finfo(logits.dtype).min


def apply_adapters(model: Any, adapters: list[Adapter], merged: Collection[str]) -> Switch | None:
    """LoRAs add up in any order, so those to merge go first. Of two versions of a whole tensor, the later one wins."""
    if any(tensor.is_meta for tensor in model.parameters()):
        raise ValueError(
            "The base does not fit in the GPUs' memory, and adapters cannot be applied to offloaded weights. "
            "Use a larger instance, set model.quantization, or bake the stack."
        )
    weights = Weights(model)
    base_rows = weights.rows()
    replaced_by: dict[str, int] = {}
    for position, adapter in enumerate(adapters):
        if adapter.name in merged:
            weights.put(tensors := adapter.replacements(weights))
            replaced_by |= dict.fromkeys(tensors, position)
            adapter.attach(weights)
            adapter.merge(weights)

    plain, versions = Version({}, weights.rows()[-1]), {}
    for position, adapter in enumerate(adapters):
        if adapter.name not in merged:
            tensors = {
                key: each for key, each in adapter.replacements(weights).items() if replaced_by.get(key, -1) < position
            }
            plain.tensors = {key: weights[key] for key in tensors} | plain.tensors
            weights.put(tensors)
            tokens = weights.rows()[-1] if weights.per_token & tensors.keys() else plain.tokens
            versions[adapter.name] = Version(tensors, tokens, adapter.slot)
    for version in (plain, *versions.values()):
        version.tensors = weights.fitted(version.tensors)  # Every version gets the final number of rows.
    for adapter in adapters:
        if adapter.name in versions:
            adapter.attach(weights)

    _require_trained_rows(base_rows, weights.rows())
    return Switch(weights, plain, versions) if versions else None


def _require_trained_rows(before: list[int], after: list[int]) -> None:
    if after[0] != after[-1] and after[0] - before[0] != after[-1] - before[-1]:
        raise ValueError(
            f"With its adapters the model has {after[0]:,} embedding rows and {after[-1]:,} rows in its head, so "
            "nothing trained the new tokens at one end. Save the adapter with both in modules_to_save."
        )
