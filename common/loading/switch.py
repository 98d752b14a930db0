"""Applies a stack's adapters, and turns the attached ones on and off."""

import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import Fault, Refusal
from . import keys
from .adapter import Adapter, lora_layers
from .mixing import CHOICE, Choice, mix, require_attached
from .weights import Rows, Tensors, Weights

log = logging.getLogger("handlerkit")


@dataclass
class Version:
    """The model's replaceable tensors as one adapter has them, or as they are with none."""

    tensors: Tensors
    tokens: int  # How many of the head's rows it has weights for.
    slot: str = ""
    rows: list[Rows] = field(default_factory=list)


class Switch:
    """PEFT's own switch leaves replaced tensors in place, so both versions of each are kept and swapped."""

    def __init__(
        self, weights: Weights, plain: Version, versions: dict[str, Version], untrained: Collection[str] = ()
    ) -> None:
        self.weights, self.plain, self.versions = weights, plain, versions
        self.untrained = set(untrained)  # The tensors of a head that only attached adapters have weights for.
        self._overwritten: list[Rows] = []
        self.chosen = False  # True inside `using`.
        self._turning = threading.RLock()  # Held through an engine's pass, so that `using` cannot change it midway.
        self._choice = Choice([])  # The latest, which most steps repeat.
        layers = lora_layers(weights.model)
        self.layers = list(layers.values())
        reasons = mix(layers)
        self._unmixable = {name: reasons[each.slot] for name, each in versions.items() if each.slot in reasons}
        replacing = [name for name, each in versions.items() if each.tensors or each.rows]
        self.apart = dict.fromkeys(replacing, "it replaces whole tensors or rows") | self._unmixable
        if plain.tokens < weights.tokens() and weights.head is not None:
            weights.model.get_output_embeddings().register_forward_hook(self._hide_unknown_tokens)
        self._turn_on(versions)

    @contextmanager
    def using(self, names: Collection[str]) -> Iterator[None]:
        self._require_a_head(names)
        with self._turning:
            before, was_chosen = self.on, self.chosen
        try:
            self._turn_on(names, chosen=True)
            yield
        finally:
            self._turn_on(before, chosen=was_chosen)

    def kind(self, names: Collection[str]) -> tuple[str, ...]:
        """The adapters that must be on for a whole pass. Rows of one kind can share a pass."""
        if self._unmixable.keys() & names:
            return tuple(sorted(names))
        return tuple(sorted(self.apart.keys() & names))

    @contextmanager
    def using_for_rows(self, rows: list[tuple[str, ...]]) -> Iterator[None]:
        """One pass over rows of one `kind`, each with its own adapters. Other threads see no plain LoRA change."""
        require_attached(set().union(*rows), list(self.versions))
        with self._turning, ExitStack() as changes:
            if self.apart:
                changes.enter_context(self.using(self.kind(rows[0])))
            if not self._unmixable.keys() & rows[0]:
                slots = [tuple(self.versions[name].slot for name in dict.fromkeys(names)) for names in rows]
                if slots != self._choice.rows:
                    self._choice = Choice(slots)
                changes.callback(CHOICE.reset, CHOICE.set(self._choice))
            yield

    def log_those_apart(self) -> None:
        for name, reason in self.apart.items():
            log.info("Jobs with the adapter %r share no pass with jobs without it, because %s.", name, reason)

    def require_choice_among(self, names: list[str]) -> None:
        """From now on the model runs only inside `using`, since these were not trained to be on together."""

        def require_choice(_layer: Any, _inputs: Any) -> None:
            if not self.chosen and CHOICE.get() is None:
                raise Fault(
                    f"The adapters {names} have merge = false, and the handler ran the model without choosing one.",
                    "Choose with `stack.using(NAME)` or `Job.adapters`, or serve them apart. "
                    "If they are meant to apply together, remove their merge = false from endpoint.toml.",
                    kind="no-adapter-chosen",
                )

        for layer in self.layers:
            layer.register_forward_pre_hook(require_choice)

    def _require_a_head(self, names: Collection[str]) -> None:
        with_head = [name for name, version in self.versions.items() if self.untrained <= version.tensors.keys()]
        if self.untrained and not set(names) & set(with_head):
            problem = "The base has no trained head for these labels, so it cannot answer without an adapter's."
            raise Refusal(problem, f"Choose among {with_head}.", kind="no-head")

    def _turn_on(self, names: Collection[str], *, chosen: bool = False) -> None:
        with self._turning:
            self.chosen = chosen
            self.on: dict[str, Version] = {name: version for name, version in self.versions.items() if name in names}
            self._put([self.plain, *self.on.values()])
            slots = [version.slot for version in self.on.values()]
            for layer in self.layers:
                vars(layer)["_active_adapter"] = slots  # `set_adapter` takes longer than a step, to freeze every LoRA.

    def _put(self, versions: list[Version]) -> None:
        tensors: Tensors = {}
        for version in versions:
            tensors |= version.tensors
        while self._overwritten:
            self._overwritten.pop().write(self.weights)
        self.weights.put(tensors)
        for version in versions:
            self._overwritten += [rows.write(self.weights) for rows in version.rows]
        self.tokens = max(version.tokens for version in versions)

    def _hide_unknown_tokens(self, _head: Any, _inputs: Any, logits: Any) -> None:
        """Tokens that an adapter added are never written while it is off."""
        logits[..., self.tokens :] = torch.finfo(logits.dtype).min


def apply_adapters(
    model: Any, adapters: list[Adapter], merged: Collection[str], untrained: Collection[str] = ()
) -> Switch | None:
    """LoRAs add up in any order, so those to merge go first. Of two versions of a whole tensor, the later one wins."""
    if any(tensor.is_meta for tensor in model.parameters()):
        raise Fault(
            "The base does not fit in the GPUs' memory, and adapters cannot be applied to offloaded weights.",
            "Use a larger instance, set model.quantization, or bake the stack.",
            kind="offloaded",
        )
    weights = Weights(model)
    base_rows = weights.rows()
    attached = [adapter for adapter in adapters if adapter.name not in merged]
    keys.require_same_parameters({adapter.name: adapter.adapted_parameters(weights) for adapter in attached})
    replaced_at = _merge(weights, adapters, merged)
    plain, versions = _put_versions(weights, adapters, merged, replaced_at)
    for adapter in attached:
        adapter.attach(weights)
    keys.require_trained_rows(base_rows, weights.rows())
    if not versions:
        return None
    return Switch(weights, plain, versions, set(untrained) - replaced_at.keys())


def _merge(weights: Weights, adapters: list[Adapter], merged: Collection[str]) -> dict[str, int]:
    """Returns each whole tensor that was replaced, with the position of the last adapter that did so."""
    replaced_at: dict[str, int] = {}
    for position, adapter in enumerate(adapters):
        if adapter.name not in merged:
            continue
        tensors = adapter.replacements(weights)
        weights.put(tensors)
        for rows in adapter.rows(weights):
            rows.write(weights)
        replaced_at |= dict.fromkeys(tensors, position)
        adapter.attach(weights)
        adapter.merge(weights)
    return replaced_at


def _put_versions(
    weights: Weights, adapters: list[Adapter], merged: Collection[str], replaced_at: dict[str, int]
) -> tuple[Version, dict[str, Version]]:
    """Put in the whole tensors of the adapters that stay attached. Returns the version without them, and theirs."""
    plain = Version({}, weights.tokens())
    versions = {}
    for position, adapter in enumerate(adapters):
        if adapter.name in merged:
            continue
        replacements = adapter.replacements(weights)
        tensors = {key: tensor for key, tensor in replacements.items() if replaced_at.get(key, -1) < position}
        for key in tensors:
            plain.tensors.setdefault(key, weights[key])
        weights.put(tensors)
        tokens = plain.tokens
        if weights.per_token & tensors.keys():
            tokens = weights.tokens()
        token_rows = adapter.rows(weights)
        for rows in token_rows:
            if weights.head is not None and weights[rows.key] is weights.head.weight:
                tokens = max(tokens, max(rows.indices) + 1)
        versions[adapter.name] = Version(tensors, tokens, adapter.slot, token_rows)
    for version in (plain, *versions.values()):
        version.tensors = weights.fitted(version.tensors)  # Every version gets the final number of rows.
    return plain, versions
