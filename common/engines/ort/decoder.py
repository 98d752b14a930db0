"""The ONNX Runtime engine for Llama, Mistral and Qwen."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ... import machine
from ...env import DecoderSettings
from ..engine import Prompt, Unsupported
from ..prefixes import BLOCK, Prefixes
from . import llama
from .cache import load_graphs
from .graph import Session, as_array
from .slots import Slots

CHUNK = 4 * BLOCK  # Tokens prefilled in one call, which bounds that call's memory and time.
# What a conversion takes at its peak, on top of the loaded model, in bytes a parameter.
PEAK_BYTES = {"exact": 12, "int8": 5}


class DecoderEngine:
    """Raises `Unsupported` for a model that it cannot run. It keeps no reference to the torch model."""

    def __init__(self, model: Any, precision: str, max_tokens: int, prefix_cache_tokens: int = 0) -> None:
        llama.require_supported(model)
        if precision == "exact" and model.dtype != torch.float32:
            raise Unsupported(f"it is in {model.dtype}, and `exact` means float32.")
        _require_memory(model, precision)
        config = model.config
        (graph,) = load_graphs(model, llama.build_graphs, quantized=precision == "int8")
        self._session = Session(graph)
        self._embeddings = as_array(model.get_input_embeddings().weight)
        tensors = 2 * config.num_hidden_layers
        self._slots = Slots(tensors, config.num_key_value_heads, llama.head_width(model), max_tokens)
        self._prefixes = Prefixes[np.ndarray](prefix_cache_tokens)

    def has_room(self) -> bool:
        return True

    def admit(self, prompt: Prompt) -> torch.Tensor:
        slot = self._slots.add(prompt)
        try:
            return self._prefill(prompt, slot)
        except BaseException:
            self._slots.remove(prompt)
            raise

    def step(self, tokens: Mapping[Prompt, int]) -> dict[Prompt, torch.Tensor]:
        prompts = self._slots.prompts
        scores = self._run(slice(len(prompts)), [[tokens[prompt]] for prompt in prompts])
        return dict(zip(prompts, scores, strict=True))

    def release(self, prompt: Prompt) -> None:
        self._slots.remove(prompt)

    def _prefill(self, prompt: Prompt, slot: int) -> torch.Tensor:
        cache = self._slots.array[:, slot]
        blocks = self._prefixes.find(prompt)
        for index, block in enumerate(blocks):
            cache[:, :, index * BLOCK : (index + 1) * BLOCK] = block
        self._slots.lengths[slot] = len(blocks) * BLOCK
        for chunk in _chunks(prompt.ids[len(blocks) * BLOCK :]):
            prompt.check()
            (scores,) = self._run(slice(slot, slot + 1), [chunk])
        self._prefixes.keep(prompt, lambda tokens: cache[:, :, tokens].copy())
        return scores

    def _run(self, slots: slice, ids: list[list[int]]) -> torch.Tensor:
        """Append the same number of ids to each of these slots, and return each one's next scores."""
        lengths = np.array(self._slots.lengths[slots], np.int32) + len(ids[0])
        inputs = [self._embeddings[ids], lengths - 1, lengths.max(keepdims=True)]
        logits = self._session.run_in_place(inputs, self._slots.array[:, slots])
        self._slots.lengths[slots] = lengths.tolist()
        return torch.from_numpy(logits[:, 0])


def convert_llama(model: Any, settings: DecoderSettings) -> DecoderEngine:
    return DecoderEngine(model, settings.precision, settings.max_batch_tokens, settings.prefix_cache_tokens)


def _chunks(ids: list[int]) -> list[list[int]]:
    """Split evenly, since a chunk of one token would run as a decode step, which rounds differently."""
    count = math.ceil(len(ids) / CHUNK)
    return [chunk.tolist() for chunk in np.array_split(ids, count)]


def _require_memory(model: Any, precision: str) -> None:
    needed, free = model.num_parameters() * PEAK_BYTES[precision], machine.free_memory()
    if needed > free:
        raise Unsupported(f"converting it takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free.")
