"""T5 on the CPU through OpenVINO, in place of `common.generate.generate`."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from transformers.models.t5.modeling_t5 import T5Attention

from common.generate import Completion, Job, Row, batches
from common.machine import cpu_threads
from t5_cache import load_graphs
from t5_graph import ACTIVATIONS, ov

MAX_BATCH_TOKENS = 4096
# Activations are quantised in groups this wide, each with its own scale. T5's feed-forward outputs have a few huge
# values, and one scale for a whole row would round the others away.
ACTIVATION_GROUP = 128


class T5Engine:
    """Raises NotImplementedError for a model that it cannot run. It keeps no reference to the torch model."""

    def __init__(self, model: Any, ends: Collection[int], *, int8: bool) -> None:
        _require_supported(model)
        self.config, self.ends = model.config, ends
        self.start = model.generation_config.decoder_start_token_id
        # A copy, since a view would keep the whole checkpoint mapped.
        self.embeddings = model.shared.weight.detach().float().numpy().copy()
        options = {
            "INFERENCE_NUM_THREADS": cpu_threads(),
            "ENABLE_CPU_PINNING": False,  # The cores are shared with other containers.
            "INFERENCE_PRECISION_HINT": "f32",  # Its default is bfloat16 wherever the CPU has that.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": ACTIVATION_GROUP if int8 else 0,
        }
        self.encoder, self.decoder = (
            ov.Core().compile_model(graph, "CPU", options).create_infer_request()
            for graph in load_graphs(model, int8=int8)
        )

    def generate(self, jobs: Sequence[Job]) -> list[Completion]:
        rows = [Row(job, self.ends, [self.start]) for job in jobs]
        for group in batches([len(job.prompt_ids) + job.request.max_new_tokens for job in jobs], MAX_BATCH_TOKENS):
            if live := [rows[index] for index in group if not rows[index].out_of_time()]:
                self._decode(live, *self._encode([row.job.prompt_ids for row in live]))
        return [row.completion() for row in rows]

    def _encode(self, prompts: list[list[int]]) -> tuple[np.ndarray, list[np.ndarray]]:
        """The padding mask, and the keys and values for each decoder layer."""
        width = max(map(len, prompts))
        mask = np.zeros((len(prompts), 1, 1, width), np.float32)
        if len(prompts) == 1:
            return mask, self._encode_one(prompts[0])
        shape = (len(prompts), self.config.num_heads, width, self.config.d_kv)
        encoded = [np.zeros(shape, np.float32) for _ in range(2 * self.config.num_decoder_layers)]
        for index, ids in enumerate(prompts):  # The encoder is bound by arithmetic, so a batch would only add padding.
            mask[index, ..., len(ids) :] = np.finfo(np.float32).min
            for padded, output in zip(encoded, self._encode_one(ids), strict=True):
                padded[index, :, : len(ids)] = output[0]
        return mask, encoded

    def _encode_one(self, ids: list[int]) -> list[np.ndarray]:
        """Views of the engine's own buffers, good until the next call."""
        positions = np.arange(len(ids))
        by_distance = self._buckets(1 - len(ids), len(ids), bidirectional=True)
        buckets = by_distance[positions - positions[:, None] + len(ids) - 1]
        return list(self.encoder.infer([self.embeddings[ids][None], buckets], share_outputs=True).to_tuple())

    def _decode(self, rows: list[Row], mask: np.ndarray, encoded: list[np.ndarray]) -> None:
        past = [np.zeros((len(rows), self.config.num_heads, 0, self.config.d_kv), np.float32) for _ in encoded]
        while rows:
            last = self.embeddings[[row.history[-1] for row in rows]][:, None]
            buckets = self._buckets(-past[0].shape[2], 1, bidirectional=False)[None]
            logits, *past = self.decoder.infer([last, buckets, mask, *encoded, *past], share_inputs=True).to_tuple()
            for row, scores in zip(rows, torch.from_numpy(logits), strict=True):
                if not row.finish_reason:
                    row.advance(scores[0])
            live = [index for index, row in enumerate(rows) if not row.finish_reason]
            if len(live) <= len(rows) // 2:  # Dropping rows copies the rest, so it waits until that pays.
                rows, mask = [rows[index] for index in live], mask[live]
                encoded, past = [each[live] for each in encoded], [each[live] for each in past]

    def _buckets(self, start: int, stop: int, *, bidirectional: bool) -> np.ndarray:
        """The position bucket of each distance from `start` up to `stop`."""
        sizes = (self.config.relative_attention_num_buckets, self.config.relative_attention_max_distance)
        return T5Attention._relative_position_bucket(torch.arange(start, stop), bidirectional, *sizes).int().numpy()


def _require_supported(model: Any) -> None:
    config = model.config
    if config.model_type != "t5":
        raise NotImplementedError(f"its type is {config.model_type}, not t5")
    if config.dense_act_fn not in ACTIVATIONS:
        raise NotImplementedError(f"its activation is {config.dense_act_fn}")
    if model.device.type != "cpu":
        raise NotImplementedError(f"it is on {model.device}")
    if getattr(model, "is_quantized", False):
        raise NotImplementedError("it is already quantised")
    if not all(torch.equal(part.embed_tokens.weight, model.shared.weight) for part in (model.encoder, model.decoder)):
        raise NotImplementedError("its encoder and decoder have different embeddings")
    if any("lora_" in name for name, _ in model.named_parameters()):
        raise NotImplementedError("it has an adapter that is not merged")
