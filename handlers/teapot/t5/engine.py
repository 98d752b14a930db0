"""T5 on the CPU through ONNX Runtime, in place of `common.generate.generate`."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from transformers.models.t5.modeling_t5 import T5Attention

from common.generate import Completion, Job, Row, batches
from common.generation.token_rules import TokenRules

from .cache import load_graphs
from .conversion import ACTIVATIONS
from .graph import Session, Unsupported

MAX_BATCH_TOKENS = 4096


class T5Engine:
    """Raises `Unsupported` for a model that it cannot run. It keeps no reference to the torch model."""

    def __init__(self, model: Any, ends: Collection[int], *, int8: bool) -> None:
        _require_supported(model)
        self.config, self.ends = model.config, ends
        self.rules = TokenRules.of(model)
        self.embeddings = _copy(model.shared.weight)
        self.position_tables = {
            stack: _copy(getattr(model, stack).block[0].layer[0].SelfAttention.relative_attention_bias.weight.T)
            for stack in ("encoder", "decoder")
        }
        self.encoder, self.decoder = map(Session, load_graphs(model, int8=int8))

    def generate(self, jobs: Sequence[Job]) -> list[Completion]:
        rows = [Row(job, self.ends, list(self.rules.start), self.rules) for job in jobs]
        for group in batches([job.most_tokens for job in jobs], MAX_BATCH_TOKENS):
            live, states = [], []
            for index in group:  # The encoder is bound by arithmetic, so a batch would only add padding.
                if not rows[index].out_of_time():
                    live.append(rows[index])
                    states.append(self._encode(jobs[index].prompt_ids))
            if live:
                self._decode(live, *_padded(states))
        return [row.completion() for row in rows]

    def _encode(self, ids: list[int]) -> np.ndarray:
        by_distance = self._bias("encoder", 1 - len(ids), len(ids))
        bias = sliding_window_view(by_distance, len(ids), axis=1)[None, :, ::-1].copy()
        (encoded,) = self.encoder(self.embeddings[ids][None], bias)
        return encoded[0]

    def _decode(self, rows: list[Row], mask: np.ndarray, encoded: np.ndarray) -> None:
        empty = np.zeros((len(rows), self.config.num_heads, 0, self.config.d_kv), np.float32)
        past = [empty] * (2 * self.config.num_decoder_layers)
        while rows:
            last = self.embeddings[[row.history[-1] for row in rows]][:, None]
            bias = self._bias("decoder", -past[0].shape[2], 1)[None, :, None]
            logits, *past = self.decoder(last, bias, mask, encoded, *past)
            for row, scores in zip(rows, torch.from_numpy(logits), strict=True):
                if not row.finish_reason:
                    row.advance(scores[0])
            live = [index for index, row in enumerate(rows) if not row.finish_reason]
            if len(live) <= len(rows) // 2:  # Dropping rows copies the rest, so it waits until that pays.
                rows = [rows[index] for index in live]
                past = [each[live] for each in past]
                mask, encoded = mask[live], encoded[live]

    def _bias(self, stack: str, start: int, stop: int) -> np.ndarray:
        """Each head's position bias for each distance from `start` up to `stop`."""
        sizes = (self.config.relative_attention_num_buckets, self.config.relative_attention_max_distance)
        buckets = T5Attention._relative_position_bucket(torch.arange(start, stop), stack == "encoder", *sizes)
        return self.position_tables[stack].take(buckets.numpy(), axis=1)


def _padded(states: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The padding mask, and the encoded prompts as one array."""
    longest = max(map(len, states))
    mask = np.zeros((len(states), 1, longest), np.float32)
    encoded = np.zeros((len(states), longest, states[0].shape[1]), np.float32)
    for index, state in enumerate(states):
        encoded[index, : len(state)] = state
        mask[index, :, len(state) :] = np.finfo(np.float32).min
    return mask, encoded


def _copy(weight: torch.Tensor) -> np.ndarray:
    """A view would keep the whole checkpoint mapped."""
    return weight.detach().float().numpy().copy()


def _require_supported(model: Any) -> None:
    config = model.config
    if config.model_type != "t5":
        raise Unsupported(f"its type is {config.model_type}, not t5.")
    if config.dense_act_fn not in ACTIVATIONS:
        raise Unsupported(f"its activation is {config.dense_act_fn}.")
    if model.device.type != "cpu":
        raise Unsupported(f"it is on {model.device}.")
    if getattr(model, "is_quantized", False):
        raise Unsupported("it is already quantised.")
    if not all(torch.equal(part.embed_tokens.weight, model.shared.weight) for part in (model.encoder, model.decoder)):
        raise Unsupported("its encoder and decoder have different embeddings.")
    if any("lora_" in name for name, _ in model.named_parameters()):
        raise Unsupported("it has an adapter that is not merged.")
