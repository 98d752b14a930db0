"""Reads each prompt alone, in chunks where the model allows, and decodes them together."""

import functools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from ..engine import Prompt, Unsupported
from ..prefixes import BLOCK, Prefixes
from .attention import OwnAttention
from .cache import KV
from .graphs import Capture, Graphs
from .past import Past, forward
from .probe import traits_of
from .scores import prompt_scores
from .shelves import Shelves
from .solo import Solo

if TYPE_CHECKING:
    from ...loading.switch import Switch

log = logging.getLogger("handlerkit")

CPU_CHUNK_TOKENS = 128
GPU_CHUNK_TOKENS = 2048


class TorchEngine:
    """`switch` is the stack's, for prompts that name their adapters."""

    def __init__(self, model: Any, switch: "Switch | None" = None, prefix_cache_tokens: int = 0) -> None:
        self.model = model
        on_cpu = model.device.type == "cpu"
        self.chunk_tokens = CPU_CHUNK_TOKENS if on_cpu else GPU_CHUNK_TOKENS
        self.appends_exactly = on_cpu and _computes_in_float32(model)
        self._switch = switch
        self._attention = OwnAttention(model)
        self._layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self._prefixes = Prefixes[list[KV]](prefix_cache_tokens)
        self._graphs: Graphs | None = None
        self._shelves = Shelves()
        self._solos: dict[Prompt, Solo] = {}
        self._ids: dict[Prompt, list[int]] = {}  # What the cache of each prompt on a shelf was made from.
        self._longest_short, self._longest_steady = _rope_limits(model)
        self._long: set[Prompt] = set()  # Those whose keys have LongRoPE's second set of frequencies.

    @torch.inference_mode()
    def capture_graphs(self, cache_tokens: int, capture: Capture | None = None) -> None:
        """Raises `Unsupported` for a model whose steps cannot be replayed."""
        try:
            with self._attention.on():
                solo = Solo(self.model, Prompt([0], 2), {})
                solo.prefill()
                self._graphs = Graphs(self.model, Past.of(solo, self.model), cache_tokens, capture)
        except Unsupported:
            raise
        except Exception as error:  # A capture that fails, or a model that asks more of its cache or its mask.
            raise Unsupported(f"{type(error).__name__}: {error}") from error
        self.appends_exactly = False  # A draft would run eagerly, and move its sequence out of the bucket and back.

    def has_room(self) -> bool:
        return not self._solos  # Such a model may keep state in its own modules.

    def footprint(self, lengths: list[int]) -> int:
        return self._shelves.footprint(lengths)

    def open(self, prompt: Prompt) -> int | None:
        with self._running([prompt]):
            traits = traits_of(self.model)
        self._shelves.is_ragged = traits.is_ragged
        has_one_rope = len(prompt.ids) <= self._longest_short and prompt.most_tokens <= self._longest_steady
        if prompt.media or not traits.takes_chunks or not has_one_rope:
            return None
        past = traits.empty(len(prompt.ids), self.model.device)
        for block in self._prefixes.find(prompt):
            for layer, (keys, values) in zip(past.layers, block, strict=True):
                layer.update(keys, values)
            past.advance(BLOCK)
        self._hold(prompt, past, prompt.ids[: past.lengths[0]])
        return past.lengths[0]

    def append(self, prompt: Prompt, ids: list[int], scored: int) -> torch.Tensor:
        if self._changes_rope(prompt, len(ids)):
            return torch.stack([self.step({prompt: token})[prompt] for token in ids])[len(ids) - scored :]
        past, is_reading = self._shelves.alone(prompt), len(self._ids[prompt]) < len(prompt.ids)
        with self._running([prompt]), self._checking(prompt):
            scores = forward(self.model, [past], [ids], scored)[0]
        self._ids[prompt] += ids
        if is_reading:
            self._keep_prefix(prompt, past)
        return scores

    def rewind(self, prompt: Prompt, count: int) -> None:
        self._shelves.alone(prompt).rewind(count)
        del self._ids[prompt][len(self._ids[prompt]) - count :]

    def admit(self, prompt: Prompt) -> torch.Tensor:
        return self._read_whole(prompt, prompt.ids)

    def score(self, prompt: Prompt, take: Callable[[Iterator[torch.Tensor]], None]) -> None:
        inputs = _media_of(prompt)
        with self._running([prompt]), self._checking(prompt):
            take(prompt_scores(Solo(self.model, prompt, inputs)))

    def step(self, tokens: Mapping[Prompt, int]) -> dict[Prompt, torch.Tensor]:
        scores = {}
        passes: dict[object, dict[Prompt, int]] = {}
        for prompt, token in tokens.items():
            if prompt in self._solos:
                with self._running([prompt]):
                    scores[prompt] = self._solos[prompt].decode(token)
            elif self._changes_rope(prompt, 1):
                scores[prompt] = self._read_whole(prompt, [*self._ids[prompt], token])
            else:
                passes.setdefault(self._kind(prompt), {})[prompt] = token
        for together in passes.values():
            scores |= self._decode(together)
        return scores

    def release(self, prompt: Prompt) -> None:
        self._shelves.remove(prompt)
        self._solos.pop(prompt, None)
        self._ids.pop(prompt, None)
        self._long.discard(prompt)

    def _kind(self, prompt: Prompt) -> object:
        """Prompts of one kind share a pass."""
        adapters = prompt.adapters
        if self._switch and adapters is not None:
            adapters = self._switch.kind(adapters)
        return adapters, prompt in self._long

    def _decode(self, tokens: dict[Prompt, int]) -> dict[Prompt, torch.Tensor]:
        rows, bucket = list(tokens), None
        lengths = {prompt: len(self._ids[prompt]) for prompt in rows}
        if self._graphs and rows[0].adapters is None:  # A graph fixes the adapters too.
            bucket = self._shelves.in_bucket(lengths, self._graphs)
        if bucket:
            with self._attention.on():
                scores = bucket.step(list(tokens.values()))
        else:
            rows, pasts = self._shelves.arrange(lengths)
            with self._running(rows):
                scores = forward(self.model, pasts, [[tokens[prompt]] for prompt in rows])[:, 0]
        for prompt, token in tokens.items():
            self._ids[prompt].append(token)
        return dict(zip(rows, scores, strict=True))

    def _read_whole(self, prompt: Prompt, ids: list[int]) -> torch.Tensor:
        self.release(prompt)
        inputs = _media_of(prompt)
        with self._running([prompt]), self._checking(prompt):
            solo = Solo(self.model, Prompt(ids, prompt.most_tokens, prompt.media), inputs)
            scores = solo.prefill()
        try:
            if prompt.most_tokens > self._longest_steady:
                raise Unsupported("past its context, its position embeddings depend on the longest in a batch.")
            self._hold(prompt, Past.of(solo, self.model), ids)
        except Unsupported as reason:
            _log_once(type(self.model).__name__, reason.problem)
            self._solos[prompt] = solo
        return scores

    def _hold(self, prompt: Prompt, past: Past, ids: list[int]) -> None:
        self._shelves.put([prompt], past)
        self._ids[prompt] = list(ids)
        if len(ids) > self._longest_short:
            self._long.add(prompt)

    def _changes_rope(self, prompt: Prompt, more: int) -> bool:
        """Once a sequence passes LongRoPE's limit, all its keys need other frequencies, so it is read again."""
        length = len(self._ids[prompt])
        if prompt in self._long:
            return length <= self._longest_short  # It was rewound.
        return length + more > self._longest_short

    def _keep_prefix(self, prompt: Prompt, past: Past) -> None:
        if prompt.adapters is None and self._switch:
            return  # A caller's own `using` switches adapters that no prompt names.
        if not any(layer.dropped for layer in past.layers):
            self._prefixes.keep(prompt, lambda span: [layer.copy_of(span) for layer in past.layers], past.lengths[0])

    @contextmanager
    def _checking(self, prompt: Prompt) -> Iterator[None]:
        """A prompt, or even a chunk, may be one call of many seconds, so check for cancellation before each layer."""
        thread = threading.current_thread()

        def check(*_: Any) -> None:
            if threading.current_thread() is thread:  # A beam search may be running the same layers.
                prompt.check()

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(check))
            yield

    @contextmanager
    def _running(self, rows: list[Prompt]) -> Iterator[None]:
        """The model, set up for one pass over these rows."""
        with ExitStack() as changes:
            changes.enter_context(self._attention.on())
            if rows[0].adapters is not None:
                if self._switch is None:
                    raise TypeError("A job names adapters, but this scheduler has none to switch.")
                changes.enter_context(self._switch.using_for_rows([row.adapters or () for row in rows]))
            yield


def _media_of(prompt: Prompt) -> dict[str, Any]:
    if not prompt.media:
        return {}
    inputs = dict(prompt.media())
    prompt.check()
    return inputs


def _computes_in_float32(model: Any) -> bool:
    is_narrowed = getattr(model, "is_quantized", False) or torch.is_autocast_enabled("cpu")
    return model.dtype == torch.float32 and not is_narrowed


def _rope_limits(model: Any) -> tuple[float, float]:
    """The lengths past which LongRoPE and dynamic RoPE change their frequencies, for every row of a batch."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"], math.inf
    if rope.get("rope_type") == "dynamic":
        return math.inf, config.max_position_embeddings
    return math.inf, math.inf


@functools.cache
def _log_once(model_name: str, reason: str) -> None:
    log.info("%s writes one job at a time: %s", model_name, reason)
