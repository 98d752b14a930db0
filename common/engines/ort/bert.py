"""The layers of BERT and its kin as one graph, which reads a row of tokens with no padding."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..engine import Unsupported
from . import int8
from .graph import Graph, GraphWriter, Value, require_plain

_BERT = (
    "attention.self.query attention.self.key attention.self.value attention.output.dense attention.output.LayerNorm "
    "intermediate.dense output.dense output.LayerNorm"
)
_MPNET = (
    "attention.attn.q attention.attn.k attention.attn.v attention.attn.o attention.LayerNorm "
    "intermediate.dense output.dense output.LayerNorm"
)
_DISTILBERT = (
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.lin2 output_layer_norm"
)
# Where each family keeps its layers, and what it calls the parts of a `Layer`.
FAMILIES = {
    "BertModel": ("encoder", _BERT),
    "RobertaModel": ("encoder", _BERT),
    "XLMRobertaModel": ("encoder", _BERT),
    "MPNetModel": ("encoder", _MPNET),
    "DistilBertModel": ("transformer", _DISTILBERT),
}
ACTIVATIONS = {"gelu": "Gelu", "gelu_new": "FastGelu", "gelu_pytorch_tanh": "FastGelu", "relu": "Relu"}

Samples = dict[Any, torch.Tensor]  # What each linear layer read of a sample text, as [tokens, channels].


@dataclass
class Layer:
    query: Any
    key: Any
    value: Any
    mix: Any
    attention_norm: Any
    up: Any
    down: Any
    output_norm: Any


def require_supported(model: Any) -> None:
    config, name = model.config, type(model.base_model).__name__
    if name not in FAMILIES:
        raise Unsupported(f"it is a {name}, not a BERT, RoBERTa, XLM-R, DistilBERT or MPNet.")
    require_plain(model)
    if model.dtype != torch.float32:
        raise Unsupported(f"it is in {model.dtype}, not float32.")
    if getattr(config, "is_decoder", False):
        raise Unsupported("it is a decoder.")
    if getattr(config, "position_embedding_type", "absolute") != "absolute":
        raise Unsupported(f"its positions are {config.position_embedding_type}.")
    if _activation(config) not in ACTIVATIONS:
        raise Unsupported(f"its activation is {_activation(config)}.")
    if config.output_hidden_states or config.output_attentions:
        raise Unsupported("it is set to give every layer's output.")


def body_name(base: Any) -> str:
    """The attribute that has the layers."""
    return FAMILIES[type(base).__name__][0]


def has_distance_bias(base: Any) -> bool:
    return type(base).__name__ == "MPNetModel"


def build_graph(base: Any, samples: Samples | None) -> Graph:
    """In int8 if there are `samples`, else in float32."""
    with torch.no_grad():
        return _Builder(base, samples).graph()


def _activation(config: Any) -> str:
    return config.activation if config.model_type == "distilbert" else config.hidden_act


class _Builder:
    """(summed embeddings [1, tokens, width], attention bias, whether there is one) -> hidden states.

    On a CPU, SkipLayerNormalization and BiasGelu take two to five times as long as the operators that they fuse.
    """

    def __init__(self, base: Any, samples: Samples | None) -> None:
        self.base, self.config, self.samples = base, base.config, samples
        self.add = add = GraphWriter()
        self.embeddings = add.input(1, "tokens", self.config.hidden_size)
        self.bias = add.input(1, "heads", "queries", "keys")
        self.has_bias = add.input(dtype=bool)

    def graph(self) -> Graph:
        body, parts = FAMILIES[type(self.base).__name__]
        hidden, norm = self.embeddings, self.base.embeddings.LayerNorm
        for module in getattr(self.base, body).layer:
            layer = Layer(*map(module.get_submodule, parts.split()))
            hidden = self._attention(layer, norm, hidden)
            hidden = self._feed_forward(layer, layer.attention_norm, hidden)
            norm = layer.output_norm
        return self.add.finish([self._norm(hidden, norm.weight, norm.bias, norm.eps)])

    def _attention(self, layer: Layer, norm: Any, hidden: Value) -> Value:
        projected, residual, shift = self._read(hidden, norm, [layer.query, layer.key, layer.value])
        mixed = self._attend(self.add.several(3, "Split", projected, axis=-1))
        return self.add("Add", self._write(mixed, layer.mix, shift, by_token=False), residual)

    def _attend(self, projected: list[Value]) -> Value:
        """Only without a bias does it take its faster kernel. Choosing as it runs costs a short text 3%."""
        attend = functools.partial(self.add, "MultiHeadAttention", num_heads=self.config.num_attention_heads)
        if self.samples is not None and not has_distance_bias(self.base):  # In int8, a run holds one text.
            return attend(*projected)
        (mixed,) = self.add.either(
            self.has_bias, lambda: [attend(*projected, None, None, self.bias)], lambda: [attend(*projected)]
        )
        return mixed

    def _feed_forward(self, layer: Layer, norm: Any, hidden: Value) -> Value:
        widened, residual, shift = self._read(hidden, norm, [layer.up])
        activated = self.add(ACTIVATIONS[_activation(self.config)], widened)
        return self.add("Add", self._write(activated, layer.down, shift, by_token=True), residual)

    def _read(self, hidden: Value, norm: Any, linears: list[Any]) -> tuple[Value, Value, Any]:
        """`linears` side by side on the normed `hidden`; and the residual, as a value and a constant to add to it."""
        weight = torch.cat([linear.weight for linear in linears])
        bias = torch.cat([linear.bias for linear in linears])
        if self.samples is None:
            normed = self._norm(hidden, norm.weight, norm.bias, norm.eps)
            return self._product(normed, weight, bias), normed, 0
        scale, shift = int8.smoothing(self.samples[linears[0]], weight)
        smooth = self._norm(hidden, norm.weight / scale, (norm.bias - shift) / scale, norm.eps)
        product = int8.linear_by_run(self.add, smooth, weight * scale, bias + weight @ shift)
        return product, self.add("Mul", smooth, scale), shift

    def _write(self, hidden: Value, linear: Any, shift: Any, *, by_token: bool) -> Value:
        """A projection back into the residual stream."""
        add, bias = self.add, linear.bias + shift
        if self.samples is None:
            return self._product(hidden, linear.weight, bias)
        bias += int8.mean_error(self.samples[linear], linear.weight)
        if not by_token:
            return int8.linear_by_run(add, hidden, linear.weight, bias)
        # A few tokens' activations are huge. None is far below 0, so the largest needs no Abs.
        largest = add("Max", add("ReduceMax", hidden, axes=[-1]), np.float32(1))
        product = int8.linear_by_run(add, add("Div", hidden, largest), linear.weight)
        return add("Add", add("Mul", product, largest), bias)

    def _product(self, hidden: Value, weight: torch.Tensor, bias: torch.Tensor) -> Value:
        (product,) = int8.linears_of(self.add, hidden, [weight], quantized=False, outliers=False)
        return self.add("Add", product, bias)

    def _norm(self, hidden: Value, weight: torch.Tensor, bias: torch.Tensor, epsilon: float) -> Value:
        return self.add("LayerNormalization", hidden, weight, bias, epsilon=epsilon)
