"""T5 on the CPU through OpenVINO, in place of `common.generate.generate`."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from transformers.models.t5.modeling_t5 import T5Attention

from common.generate import Completion, Job, Row, batches
from common.machine import cpu_threads
from t5_graph import ACTIVATIONS, GraphBuilder, ov

log = logging.getLogger("handlerkit")

MAX_BATCH_TOKENS = 4096
# Activations are quantised in groups this wide, each with its own scale. T5's feed-forward outputs have a few huge
# values, and one scale for a whole row would round the others away.
ACTIVATION_GROUP = 32
EXTRA = {}


class T5Engine:
    def __init__(self, stack: Any, ends: Collection[int], *, int8: bool) -> None:
        model = stack.model
        self.config, self.ends = model.config, ends
        self.start = model.generation_config.decoder_start_token_id
        options = {
            "INFERENCE_NUM_THREADS": cpu_threads(),
            "INFERENCE_PRECISION_HINT": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": ACTIVATION_GROUP if int8 else 0,
            "ENABLE_CPU_PINNING": False,
        } | EXTRA
        builder, core = GraphBuilder(model, int8=int8), ov.Core()
        self.encoder = core.compile_model(builder.encoder(), "CPU", options).create_infer_request()
        self.decoder = core.compile_model(builder.decoder(), "CPU", options).create_infer_request()

    def generate(self, jobs: Sequence[Job]) -> list[Completion]:
        rows = [Row(job, self.ends, [self.start]) for job in jobs]
        for group in batches([len(job.prompt_ids) + job.request.max_new_tokens for job in jobs], MAX_BATCH_TOKENS):
            if live := [rows[index] for index in group if not rows[index].out_of_time()]:
                self._decode(live, *self._encode([row.job.prompt_ids for row in live]))
        return [row.completion() for row in rows]

    def _encode(self, prompts: list[list[int]]) -> tuple[np.ndarray, list[np.ndarray]]:
        """One prompt at a time: the encoder is bound by arithmetic, so a batch would only add padding."""
        width = max(map(len, prompts))
        mask = np.zeros((len(prompts), 1, 1, width), np.float32)
        shape = (len(prompts), self.config.num_heads, width, self.config.d_kv)
        encoded = [np.zeros(shape, np.float32) for _ in range(2 * self.config.num_decoder_layers)]
        for index, ids in enumerate(prompts):
            positions = np.arange(len(ids))
            buckets = self._buckets(1 - len(ids), len(ids), bidirectional=True)[
                positions - positions[:, None] + len(ids) - 1
            ]
            outputs = self.encoder.infer([np.array([ids], np.int32), buckets], share_outputs=True).to_tuple()
            if len(prompts) == 1:
                return mask, list(outputs)
            mask[index, ..., len(ids) :] = np.finfo(np.float32).min
            for padded, output in zip(encoded, outputs, strict=True):
                padded[index, :, : len(ids)] = output[0]
        return mask, encoded

    def _decode(self, rows: list[Row], mask: np.ndarray, encoded: list[np.ndarray]) -> None:
        past = [np.zeros((len(rows), self.config.num_heads, 0, self.config.d_kv), np.float32) for _ in encoded]
        while rows:
            ids = np.array([row.history[-1:] for row in rows], np.int32)
            buckets = self._buckets(-past[0].shape[2], 1, bidirectional=False)[None]
            logits, *past = self.decoder.infer([ids, buckets, mask, *encoded, *past], share_inputs=True).to_tuple()
            for row, scores in zip(rows, torch.from_numpy(logits), strict=True):
                if not row.finish_reason:
                    row.advance(scores[0])
            live = [index for index, row in enumerate(rows) if not row.finish_reason]
            if len(live) <= len(rows) // 2:  # Dropping rows copies the rest, so it waits until that pays.
                rows, mask = [rows[index] for index in live], mask[live]
                encoded, past = [each[live] for each in encoded], [each[live] for each in past]

    def _buckets(self, start: int, stop: int, *, bidirectional: bool) -> np.ndarray:
        """The position bucket of each distance from `start` up to `stop`."""
        config = self.config
        buckets = T5Attention._relative_position_bucket(
            torch.arange(start, stop),
            bidirectional,
            config.relative_attention_num_buckets,
            config.relative_attention_max_distance,
        )
        return buckets.int().numpy()
