"""Llama and its kin as one graph, which both reads prompts and decodes."""

from typing import Any

import numpy as np
import torch

from ..engine import Unsupported
from . import int8
from .graph import Graph, GraphWriter, Value, require_plain

CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
STEADY_ROPES = ("default", "linear", "llama3", "yarn")


def require_supported(model: Any) -> None:
    config = model.config
    if type(model).__name__ not in CLASSES:
        raise Unsupported(f"it is a {type(model).__name__}, not a Llama, Mistral, Qwen2 or Qwen3.")
    require_plain(model)
    if config.hidden_act != "silu":
        raise Unsupported(f"its activation is {config.hidden_act}.")
    if config.rope_parameters["rope_type"] not in STEADY_ROPES:
        raise Unsupported(f"its {config.rope_parameters['rope_type']} RoPE changes with the length.")
    if head_width(model) % 16:
        raise Unsupported(f"its heads are {head_width(model)} wide, which is no multiple of 16.")


def head_width(model: Any) -> int:
    return model.model.layers[0].self_attn.head_dim


def build_graphs(model: Any, quantized: bool) -> list[Graph]:
    return [_Builder(model, quantized).graph()]


class _Builder:
    """(embeddings [b, n, d], each row's last position, the longest row's length, *cache) -> (logits [b, 1, v], *cache).

    The cache is a key and a value for each layer, of a fixed capacity. Attention writes into it in place.
    """

    def __init__(self, model: Any, quantized: bool) -> None:
        self.model, self.config, self.quantized = model, model.config, quantized
        self.add = add = GraphWriter()
        self.embeddings = add.input("b", "n", self.config.hidden_size)
        self.lengths = [add.input("b", dtype=np.int32), add.input(1, dtype=np.int32)]
        self.rope = [add.constant(table) for table in _rope_tables(model)]

    def graph(self) -> Graph:
        add, layers = self.add, self.model.model.layers
        hidden, cache = self.embeddings, []
        for layer in layers:
            mixed, *written = self._attention(layer.self_attn, self._norm(layer.input_layernorm, hidden))
            cache += written
            if layer is layers[-1]:  # From here on, only the last position bears on the next token.
                hidden, mixed = self._last(hidden), self._last(mixed)
            hidden = add("Add", hidden, self._linear(mixed, layer.self_attn.o_proj, outliers=False))
            normed = self._norm(layer.post_attention_layernorm, hidden)
            hidden = add("Add", hidden, self._feed_forward(layer.mlp, normed))
        logits = self._linear(self._norm(self.model.model.norm, hidden), self.model.lm_head)
        return add.finish([logits, *cache])

    def _attention(self, attention: Any, hidden: Value) -> list[Value]:
        """The mixed values, and the layer's cache."""
        add, config = self.add, self.config
        shape = ("b", config.num_key_value_heads, "capacity", attention.head_dim)
        past = [add.input(*shape), add.input(*shape)]
        window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        if config.model_type == "llama":  # It has none, whatever its config says.
            window = None
        return add.several(
            3,
            "GroupQueryAttention",
            *self._query_key_value(attention, hidden),
            *past,
            *self.lengths,
            *self.rope,
            num_heads=config.num_attention_heads,
            kv_num_heads=config.num_key_value_heads,
            scale=attention.scaling,
            local_window_size=window or -1,
            do_rotary=1,
        )

    def _query_key_value(self, attention: Any, hidden: Value) -> list[Value | None]:
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        packed = self._linear(hidden, *parts)
        if not hasattr(attention, "q_norm"):
            return [packed, None, None]
        query, key, value = self._split(packed, parts)
        return [self._norm_heads(attention.q_norm, query), self._norm_heads(attention.k_norm, key), value]

    def _feed_forward(self, mlp: Any, hidden: Value) -> Value:
        parts = (mlp.gate_proj, mlp.up_proj)
        gate, up = self._split(self._linear(hidden, *parts), parts)
        return self._linear(self.add("Mul", self.add("QuickGelu", gate, alpha=1.0), up), mlp.down_proj)

    def _norm(self, norm: Any, hidden: Value) -> Value:
        return self.add("SimplifiedLayerNormalization", hidden, norm.weight.float(), epsilon=norm.variance_epsilon)

    def _norm_heads(self, norm: Any, hidden: Value) -> Value:
        by_head = self.add("Reshape", hidden, [0, 0, -1, len(norm.weight)])
        return self.add("Reshape", self._norm(norm, by_head), [0, 0, -1])

    def _last(self, hidden: Value) -> Value:
        return self.add("Gather", hidden, [-1], axis=1)

    def _split(self, packed: Value, layers: tuple[Any, ...]) -> list[Value]:
        return self.add.several(len(layers), "Split", packed, [len(layer.weight) for layer in layers], axis=-1)

    def _linear(self, hidden: Value, *layers: Any, outliers: bool = True) -> Value:
        """Layers that read the same input, side by side in one product, since each call has a fixed cost."""
        weight = torch.cat([layer.weight.detach().float() for layer in layers])
        product = int8.linears_of(self.add, hidden, [weight], quantized=self.quantized, outliers=outliers)[0]
        if layers[0].bias is None:
            return product
        return self.add("Add", product, torch.cat([layer.bias.detach().float() for layer in layers]))


def _rope_tables(model: Any) -> list[torch.Tensor]:
    """The cosines and sines of every position, from the model's own module, which knows its scaling."""
    positions = torch.arange(model.config.max_position_embeddings)[None]
    tables = model.model.rotary_emb(torch.zeros(0), positions)
    return [table[0, :, : head_width(model) // 2] for table in tables]  # The second half repeats the first.
