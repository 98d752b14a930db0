"""The engine for T5 on a CPU, through ONNX Runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from transformers.models.t5.modeling_t5 import T5Attention

from ..engine import Prompt, Unsupported
from .cache import load_graphs
from .graph import Session, as_array, require_plain
from .t5_graphs import ACTIVATIONS, build_graphs

HIDDEN = np.finfo(np.float32).min


@dataclass
class _Row:
    encoded: np.ndarray  # [prompt tokens, width]
    past: list[np.ndarray]  # Each layer's keys and values: [heads, written tokens, width].


class T5Engine:
    """Raises `Unsupported` for a model that it cannot run. It keeps no reference to the torch model."""

    def __init__(self, model: Any, *, int8: bool) -> None:
        _require_supported(model)
        self.config = model.config
        self.embeddings = as_array(model.shared.weight)
        self.position_tables = {
            stack: as_array(getattr(model, stack).block[0].layer[0].SelfAttention.relative_attention_bias.weight.T)
            for stack in ("encoder", "decoder")
        }
        self.encoder, self.decoder = map(Session, load_graphs(model, build_graphs, quantized=int8))
        self._newcomers: dict[Prompt, _Row] = {}
        self._batch: _Batch | None = None

    def has_room(self) -> bool:
        return True

    def admit(self, prompt: Prompt) -> None:
        """The encoder is compute-bound, so a batch would only add padding."""
        count = len(prompt.ids)
        by_distance = self._bias("encoder", 1 - count, count)
        bias = sliding_window_view(by_distance, count, axis=1)[None, :, ::-1].copy()
        (encoded,) = self.encoder(self.embeddings[prompt.ids][None], bias)
        empty = np.zeros((self.config.num_heads, 0, self.config.d_kv), np.float32)
        self._newcomers[prompt] = _Row(encoded[0], [empty] * (2 * self.config.num_decoder_layers))

    def step(self, tokens: Mapping[Prompt, int]) -> dict[Prompt, torch.Tensor]:
        batch = self._current_batch()
        last = self.embeddings[[tokens.get(prompt, 0) for prompt in batch.prompts]][:, None]
        bias = self._bias("decoder", -batch.width, 1)[None, :, None] + batch.padding_mask()
        logits, *batch.past = self.decoder(last, bias, batch.prompt_mask, batch.encoded, *batch.past)
        return dict(zip(batch.prompts, torch.from_numpy(logits[:, 0]), strict=True))

    def release(self, prompt: Prompt) -> None:
        if self._newcomers.pop(prompt, None) or self._batch is None:
            return
        self._batch.live.remove(prompt)
        if not self._batch.live:
            self._batch = None

    def _current_batch(self) -> "_Batch":
        batch = self._batch
        # Dropping rows copies the rest, so it waits until that pays.
        if batch and not self._newcomers and len(batch.live) > len(batch.prompts) // 2:
            return batch
        rows = batch.split() if batch else {}
        self._batch = _Batch(rows | self._newcomers)
        self._newcomers = {}
        return self._batch

    def _bias(self, stack: str, start: int, stop: int) -> np.ndarray:
        """Each head's position bias for each distance from `start` up to `stop`."""
        sizes = (self.config.relative_attention_num_buckets, self.config.relative_attention_max_distance)
        buckets = T5Attention._relative_position_bucket(torch.arange(start, stop), stack == "encoder", *sizes)
        return self.position_tables[stack].take(buckets.numpy(), axis=1)


class _Batch:
    """Prompts are padded on the right. Generated tokens are padded on the left, since T5's positions are relative."""

    def __init__(self, rows: Mapping[Prompt, _Row]) -> None:
        self.prompts, self.live = list(rows), set(rows)
        longest = max(len(prompt.ids) for prompt in rows)
        self.prompt_mask = np.zeros((len(rows), 1, longest), np.float32)
        self.encoded = np.zeros((len(rows), longest, rows[self.prompts[0]].encoded.shape[1]), np.float32)
        oldest = max(rows.values(), key=lambda row: row.past[0].shape[1])
        self.past = [np.zeros((len(rows), *each.shape), np.float32) for each in oldest.past]
        self.padding = np.array([self.width - row.past[0].shape[1] for row in rows.values()])
        for index, row in enumerate(rows.values()):
            self.encoded[index, : len(row.encoded)] = row.encoded
            self.prompt_mask[index, :, len(row.encoded) :] = HIDDEN
            for joined, own in zip(self.past, row.past, strict=True):
                joined[index, :, self.padding[index] :] = own

    @property
    def width(self) -> int:
        return self.past[0].shape[2]

    def padding_mask(self) -> np.ndarray:
        is_padding = np.arange(self.width + 1) < self.padding[:, None]
        return is_padding[:, None, None] * HIDDEN

    def split(self) -> dict[Prompt, _Row]:
        rows = {}
        for index, prompt in enumerate(self.prompts):
            if prompt in self.live:
                past = [joined[index, :, self.padding[index] :] for joined in self.past]
                rows[prompt] = _Row(self.encoded[index, : len(prompt.ids)], past)
        return rows


def _require_supported(model: Any) -> None:
    config = model.config
    if config.model_type != "t5":
        raise Unsupported(f"its type is {config.model_type}, not t5.")
    if config.dense_act_fn not in ACTIVATIONS:
        raise Unsupported(f"its activation is {config.dense_act_fn}.")
    require_plain(model)
    if not all(torch.equal(part.embed_tokens.weight, model.shared.weight) for part in (model.encoder, model.decoder)):
        raise Unsupported("its encoder and decoder have different embeddings.")
