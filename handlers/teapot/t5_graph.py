"""T5's encoder and one decoder step as OpenVINO graphs, built straight from a loaded model's weights.

Building them takes seconds and no tracing, so it does not depend on the host's torch.
"""

import sys
from typing import Any

import numpy as np
import torch

# `import openvino` loads its converter if it can, and the converter reports each import to an analytics service.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402
from openvino import opset13 as op  # noqa: E402

__all__ = ["ACTIVATIONS", "GraphBuilder", "ov"]

Node = Any

ACTIVATIONS = {
    "relu": op.relu,
    "gelu": lambda x: op.gelu(x, "erf"),
    "gelu_new": lambda x: op.gelu(x, "tanh"),
    "silu": op.swish,
}


class GraphBuilder:
    def __init__(self, model: Any, *, int8: bool) -> None:
        self.model, self.config, self.int8 = model, model.config, int8

    def encoder(self) -> ov.Model:
        """(embeddings [1, n, d], position buckets [n, n]) -> the keys and values that each decoder layer attends to."""
        embeddings, buckets = op.parameter([1, -1, self.config.d_model], np.float32), op.parameter([-1, -1], np.int32)
        stack = self.model.encoder
        hidden, bias = embeddings, self._position_bias(stack, buckets)
        for attend, feed in (block.layer for block in stack.block):
            own, normed = attend.SelfAttention, self._norm(attend.layer_norm, hidden)
            query, key, value = (self._heads(part, normed) for part in (own.q, own.k, own.v))
            hidden = op.add(hidden, self._attention(own, query, key, value, bias))
            hidden = op.add(hidden, self._feed_forward(feed, hidden))
        hidden = self._norm(stack.final_layer_norm, hidden)
        crossing = [block.layer[1].EncDecAttention for block in self.model.decoder.block]
        encoded = [self._heads(part, hidden) for each in crossing for part in (each.k, each.v)]
        return ov.Model(encoded, [embeddings, buckets])

    def decoder(self) -> ov.Model:
        """(embeddings [b, 1, d], position buckets [1, t], padding mask, *encoder outputs, *past) -> (logits, *past)."""
        stack = self.model.decoder
        embeddings, buckets = op.parameter([-1, 1, self.config.d_model], np.float32), op.parameter([1, -1], np.int32)
        mask = op.parameter([-1, 1, 1, -1], np.float32)
        shape = [-1, self.config.num_heads, -1, self.config.d_kv]
        encoded, past = ([op.parameter(shape, np.float32) for _ in range(2 * len(stack.block))] for _ in range(2))
        hidden, bias, present = embeddings, self._position_bias(stack, buckets), []
        for index, (attend, cross, feed) in enumerate(block.layer for block in stack.block):
            own, normed = attend.SelfAttention, self._norm(attend.layer_norm, hidden)
            key = op.concat([past[2 * index], self._heads(own.k, normed)], 2)
            value = op.concat([past[2 * index + 1], self._heads(own.v, normed)], 2)
            present += [key, value]
            hidden = op.add(hidden, self._attention(own, self._heads(own.q, normed), key, value, bias))
            query = self._heads(cross.EncDecAttention.q, self._norm(cross.layer_norm, hidden))
            key, value = encoded[2 * index : 2 * index + 2]
            hidden = op.add(hidden, self._attention(cross.EncDecAttention, query, key, value, mask))
            hidden = op.add(hidden, self._feed_forward(feed, hidden))
        hidden = self._norm(stack.final_layer_norm, hidden)
        if self.config.scale_decoder_outputs:
            hidden = op.multiply(hidden, _constant(self.config.d_model**-0.5))
        logits = self._linear(self.model.lm_head, hidden)
        return ov.Model([logits, *present], [embeddings, buckets, mask, *encoded, *past])

    def _position_bias(self, stack: Any, buckets: Node) -> Node:
        table = stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight
        return op.gather(_constant(table.T[None]), buckets, 2)

    def _norm(self, norm: Any, hidden: Node) -> Node:
        variance = op.reduce_mean(op.power(hidden, _constant(2)), [-1], keep_dims=True)
        scale = op.divide(_constant(1), op.sqrt(op.add(variance, _constant(norm.variance_epsilon))))
        return op.multiply(op.multiply(hidden, scale), _constant(norm.weight))

    def _heads(self, projection: Any, hidden: Node) -> Node:
        split = op.reshape(self._linear(projection, hidden), [0, 0, self.config.num_heads, self.config.d_kv], True)
        return op.transpose(split, [0, 2, 1, 3])

    def _attention(self, attention: Any, query: Node, key: Node, value: Node, bias: Node) -> Node:
        mixed = op.scaled_dot_product_attention(query, key, value, bias, _constant(1))  # T5 does not scale.
        return self._linear(attention.o, op.reshape(op.transpose(mixed, [0, 2, 1, 3]), [0, 0, -1], True))

    def _feed_forward(self, layer: Any, hidden: Node) -> Node:
        dense, normed = layer.DenseReluDense, self._norm(layer.layer_norm, hidden)
        activate = ACTIVATIONS[self.config.dense_act_fn]
        if self.config.is_gated_act:
            inner = op.multiply(activate(self._linear(dense.wi_0, normed)), self._linear(dense.wi_1, normed))
        else:
            inner = activate(self._linear(dense.wi, normed))
        return self._linear(dense.wo, inner)

    def _linear(self, linear: Any, hidden: Node) -> Node:
        weight = linear.weight.detach().float()
        return op.matmul(hidden, _quantized(weight) if self.int8 else _constant(weight), False, True)


def _quantized(weight: torch.Tensor) -> Node:
    """Eight bits a weight and a scale a row, in the pattern that OpenVINO runs with integer kernels."""
    scale = weight.abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
    levels = (weight / scale).round_().add_(128).to(torch.uint8)
    zero = torch.full_like(scale, 128, dtype=torch.uint8)
    levels, zero = (op.convert(op.constant(each.numpy()), np.float32) for each in (levels, zero))
    return op.multiply(op.subtract(levels, zero), _constant(scale))


def _constant(value: Any) -> Node:
    return op.constant(np.asarray(torch.as_tensor(value).detach().float().contiguous().numpy()))
