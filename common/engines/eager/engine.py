"""Prefills each prompt alone, with its own media and adapters. Those that share adapters decode as one batch."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from transformers.cache_utils import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from ..engine import Prompt, Unsupported
from ..prefixes import BLOCK, Prefixes
from .attention import share_cached_heads
from .batch import Batch, T5Batch
from .graphs import Bucket, Capture, Graphs
from .past import Layer, Past, has_steady_positions
from .solo import Solo

log = logging.getLogger("handlerkit")

Adapters = tuple[str, ...] | None
Using = Callable[..., AbstractContextManager[None]]


class TorchEngine:
    """`using` is the stack's, for prompts that name their adapters."""

    def __init__(self, model: Any, using: Using | None = None, prefix_cache_tokens: int = 0) -> None:
        share_cached_heads()
        self.model = model
        self._using = using
        self._layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self._prefixes = Prefixes[list[Layer]](prefix_cache_tokens)
        self._graphs: Graphs | None = None
        self._groups: dict[Adapters, _Group] = {}
        self._solos: dict[Prompt, Solo] = {}
        self._adapters: Adapters = None
        self._switched = ExitStack()

    @torch.inference_mode()
    def capture_graphs(self, cache_tokens: int, capture: Capture | None = None) -> None:
        """Raises `Unsupported` for a model whose steps cannot be replayed."""
        prompt = Prompt([0], 2)
        try:
            solo = Solo(self.model, prompt, {})
            solo.prefill(0)
            self._graphs = Graphs(self.model, Past.of(solo, prompt, self.model), cache_tokens, capture)
        except Unsupported:
            raise
        except Exception as error:  # A capture that fails, or a model that asks more of its cache or its mask.
            raise Unsupported(f"{type(error).__name__}: {error}") from error

    def has_room(self) -> bool:
        return not self._solos  # Such a model may keep state in its own modules.

    def admit(self, prompt: Prompt) -> torch.Tensor:
        try:
            solo, scores = self._prefill(prompt)
            self._hold(prompt, solo)
        finally:
            self._rest_if_idle()
        return scores

    def step(self, tokens: Mapping[Prompt, int]) -> dict[Prompt, torch.Tensor]:
        scores = {}
        for prompt, solo in self._solos.items():
            self._switch_to(prompt.adapters)
            scores[prompt] = solo.decode(tokens[prompt])
        for adapters, group in self._groups.items():
            self._switch_to(adapters)
            scores |= group.step(tokens)
        return scores

    def release(self, prompt: Prompt) -> None:
        if prompt in self._solos:
            del self._solos[prompt]
        else:
            group = self._groups[prompt.adapters]
            group.members.remove(prompt)
            if not group.members:
                del self._groups[prompt.adapters]
        self._rest_if_idle()

    def _prefill(self, prompt: Prompt) -> tuple[Solo, torch.Tensor]:
        inputs = {}
        if prompt.media:
            inputs = dict(prompt.media())
            prompt.check()
        blocks = []
        if self._shares_prefixes(prompt):
            blocks = self._prefixes.find(prompt)
        if blocks:
            inputs["past_key_values"] = _cache_of(blocks)
        self._switch_to(prompt.adapters)
        with self._checking(prompt):
            solo = Solo(self.model, prompt, inputs)
            return solo, solo.prefill(len(blocks) * BLOCK)

    def _hold(self, prompt: Prompt, solo: Solo) -> None:
        try:
            past = Past.of(solo, prompt, self.model)
        except Unsupported as reason:
            _log_once(type(self.model).__name__, reason.problem)
            self._solos[prompt] = solo
            return
        # A model with multi-axis positions (M-RoPE) would resume a prefix with the offsets of its last prompt.
        if self._shares_prefixes(prompt) and past.is_whole and past.position.ndim == 2:
            self._prefixes.keep(prompt, lambda tokens: [each.part(slice(1), tokens).copy() for each in past.layers])
        if prompt.adapters not in self._groups:
            graphs = self._graphs if prompt.adapters is None else None  # A graph fixes the adapters too.
            self._groups[prompt.adapters] = _Group(self.model, graphs)
        self._groups[prompt.adapters].add(prompt, past)

    def _shares_prefixes(self, prompt: Prompt) -> bool:
        """Different images have the same ids. A caller's own `using` switches adapters that no prompt names."""
        adapters_are_known = prompt.adapters is not None or self._using is None
        return prompt.media is None and adapters_are_known and has_steady_positions(self.model, prompt)

    @contextmanager
    def _checking(self, prompt: Prompt) -> Iterator[None]:
        """A long prefill is one call of many seconds, so check for cancellation before each layer."""
        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: prompt.check()))
            yield

    def _switch_to(self, adapters: Adapters) -> None:
        """Adapters stay on between steps, since a switch visits every layer."""
        if adapters == self._adapters:
            return
        self._adapters = None
        self._switched.close()
        if adapters is None:
            return
        if self._using is None:
            raise TypeError("A job names adapters, but this scheduler has none to switch.")
        self._switched.enter_context(self._using(*adapters))
        self._adapters = adapters

    def _rest_if_idle(self) -> None:
        if not self._groups and not self._solos:
            self._switch_to(None)


class _Group:
    """The prompts of one set of adapters. Their batch is rebuilt at the first step after one joins or leaves."""

    def __init__(self, model: Any, graphs: Graphs | None) -> None:
        self.members: list[Prompt] = []
        self._model, self._graphs = model, graphs
        self._pasts: dict[Prompt, Past] = {}  # Of those that are not in the batch.
        self._batch: Batch | Bucket | None = None
        self._rows: list[Prompt] = []

    def add(self, prompt: Prompt, past: Past) -> None:
        self.members.append(prompt)
        self._pasts[prompt] = past

    def step(self, tokens: Mapping[Prompt, int]) -> dict[Prompt, torch.Tensor]:
        if self._batch is None or self._rows != self.members or not self._batch.steps_left:
            self._batch = self._join(self._take_pasts())
            self._rows = list(self.members)
        scores = self._batch.step([tokens[prompt] for prompt in self._rows])
        return dict(zip(self._rows, scores, strict=True))

    def _take_pasts(self) -> list[Past]:
        pasts, self._pasts = self._pasts, {}
        if self._batch:
            pasts.update(zip(self._rows, self._batch.split(), strict=True))
            self._batch = None
        return [pasts[prompt] for prompt in self.members]

    def _join(self, pasts: list[Past]) -> Batch | Bucket:
        if pasts[0].encoded:
            return T5Batch(self._model, pasts)
        bucket = self._graphs and self._graphs.join(pasts)
        return bucket or Batch(self._model, pasts)


def _cache_of(blocks: list[list[Layer]]) -> DynamicCache:
    cache = DynamicCache()
    for number, parts in enumerate(zip(*blocks, strict=True)):
        keys = torch.cat([part.keys for part in parts], dim=2)
        values = torch.cat([part.values for part in parts], dim=2)
        cache.update(keys, values, number)
    return cache


@functools.cache
def _log_once(model_name: str, reason: str) -> None:
    log.info("%s writes one job at a time: %s", model_name, reason)
