"""T5's encoder and one decoder step as ONNX graphs.

In int8, only the linear layers are rounded. Attention, norms and the residual stream stay in float32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import int8
from .graph import Graph, GraphWriter, Value

ACTIVATIONS: dict[str, Callable[[GraphWriter, Value], Value]] = {
    "relu": lambda add, x: add("Relu", x),
    "gelu": lambda add, x: add("Gelu", x),
    "gelu_new": lambda add, x: add("FastGelu", x),
    "silu": lambda add, x: add("QuickGelu", x, alpha=1.0),
}


def build_graphs(model: Any, quantized: bool) -> list[Graph]:
    return [_Builder(model, quantized).encoder(), _Builder(model, quantized).decoder()]


class _Builder:
    def __init__(self, model: Any, quantized: bool) -> None:
        self.model = model
        self.config = model.config
        self.quantized = quantized
        self.add = GraphWriter()

    def encoder(self) -> Graph:
        """(embeddings [1, n, d], position bias) -> the encoded prompt [1, n, d]."""
        add, stack = self.add, self.model.encoder
        hidden = add.input(1, "n", self.config.d_model)
        bias = add.input(1, self.config.num_heads, "n", "n")
        for attend, feed in (block.layer for block in stack.block):
            hidden, *_ = self._self_attention(attend, hidden, bias, [])
            hidden = self._feed_forward(feed, hidden)
        return add.finish([self._norm(stack.final_layer_norm, hidden)])

    def decoder(self) -> Graph:
        """(embeddings [b, 1, d], position bias, padding mask, encoded prompts, *past) -> (logits, *past)."""
        add, stack, config = self.add, self.model.decoder, self.config
        hidden = add.input("b", 1, config.d_model)
        bias = add.input("b", config.num_heads, 1, "t")
        mask = add.input("b", 1, "n")
        encoded = add.input("b", "n", config.d_model)
        present = []
        for attend, cross, feed in (block.layer for block in stack.block):
            past = [add.input("b", config.num_heads, "past", config.d_kv) for _ in ("key", "value")]
            hidden, *grown = self._self_attention(attend, hidden, bias, past)
            present += grown
            hidden = self._cross_attention(cross, hidden, encoded, mask)
            hidden = self._feed_forward(feed, hidden)
        hidden = self._norm(stack.final_layer_norm, hidden)
        if config.scale_decoder_outputs:
            hidden = add("Mul", hidden, np.float32(config.d_model**-0.5))
        return add.finish([*self._linears(hidden, self.model.lm_head), *present])

    def _norm(self, norm: Any, hidden: Value) -> Value:
        return self.add("SimplifiedLayerNormalization", hidden, norm.weight.float(), epsilon=norm.variance_epsilon)

    def _self_attention(self, layer: Any, hidden: Value, bias: Value, past: list[Value]) -> list[Value]:
        """The new hidden state, followed by `past` with this step's key and value."""
        own = layer.SelfAttention
        parts = self._linears(self._norm(layer.layer_norm, hidden), own.q, own.k, own.v)
        mixed, *present = self.add.several(  # T5 does not scale its scores.
            1 + len(past), "MultiHeadAttention", *parts, None, None, bias, *past, num_heads=own.n_heads, scale=1.0
        )
        return [self.add("Add", hidden, *self._linears(mixed, own.o)), *present]

    def _cross_attention(self, layer: Any, hidden: Value, encoded: Value, mask: Value) -> Value:
        """The key and value weights are applied to the step's one query and result, not to each token of the prompt.

        That is the same product in another order. It is less work for a short answer, and needs no cache.
        """
        add, cross = self.add, layer.EncDecAttention
        heads, width = self.config.num_heads, self.config.d_kv
        key, value = (part.weight.float().reshape(heads, width, -1) for part in (cross.k, cross.v))

        def by_head(rows: Value, weight: Any) -> Value:
            heads_first = add("Transpose", rows, perm=[1, 0, 2])
            product = add("MatMul", heads_first, weight)
            return add("Transpose", product, perm=[1, 0, 2])

        (query,) = self._linears(self._norm(layer.layer_norm, hidden), cross.q)
        query = by_head(add("Reshape", query, [0, heads, width]), key)
        scores = add("Add", add("FusedMatMul", query, encoded, transB=1), mask)
        mixed = by_head(add("MatMul", add("Softmax", scores), encoded), value.mT)
        return add("Add", hidden, *self._linears(add("Reshape", mixed, [0, 1, -1]), cross.o))

    def _feed_forward(self, layer: Any, hidden: Value) -> Value:
        dense = layer.DenseReluDense
        activate = ACTIVATIONS[self.config.dense_act_fn]
        normed = self._norm(layer.layer_norm, hidden)
        if self.config.is_gated_act:
            inner, gate = self._linears(normed, dense.wi_0, dense.wi_1)
            inner = self.add("Mul", activate(self.add, inner), gate)
        else:
            (inner,) = self._linears(normed, dense.wi)
            inner = activate(self.add, inner)
        # A few of these channels are huge, and one int8 scale for a token would round the others away.
        return self.add("Add", hidden, *self._linears(inner, dense.wo, outliers=True))

    def _linears(self, hidden: Value, *layers: Any, outliers: bool = False) -> list[Value]:
        weights = [layer.weight.detach().float() for layer in layers]
        return int8.linears_of(self.add, hidden, weights, quantized=self.quantized, outliers=outliers)
