"""Llama and its kin as one graph, which both reads prompts and decodes."""

from typing import Any

import numpy as np
import torch

from ..engine import Unsupported
from . import int8
from .graph import Graph, GraphWriter, Value, require_on_cpu
from .layout import Heads, Layout
from .lora import LoraWriter, is_adapted

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid")
STEADY_ROPES = ("default", "linear", "llama3", "yarn")


def require_supported(model: Any) -> None:
    config, name = model.config, type(model).__name__
    if name not in [f"{family}ForCausalLM" for family in FAMILIES]:
        raise Unsupported(f"it is a {name}, not a Llama, Mistral, Qwen2, Qwen3 or Granite.")
    require_on_cpu(model)
    if any(layer.self_attn is None or getattr(layer, "has_experts", False) for layer in model.model.layers):
        raise Unsupported("it has Mamba layers or experts.")
    if config.hidden_act != "silu":
        raise Unsupported(f"its activation is {config.hidden_act}.")
    if model.model.rotary_emb is None:
        raise Unsupported("it has no RoPE.")
    if config.rope_parameters["rope_type"] not in STEADY_ROPES:
        raise Unsupported(f"its {config.rope_parameters['rope_type']} RoPE changes with the length.")
    if head_width(model) % 16:
        raise Unsupported(f"its heads are {head_width(model)} wide, which is no multiple of 16.")


def head_width(model: Any) -> int:
    return model.model.layers[0].self_attn.head_dim


def heads(model: Any) -> Heads:
    has_window = any(_window(layer.self_attn) for layer in model.model.layers)
    return Heads(model.config.num_attention_heads, model.config.num_key_value_heads, can_fold=not has_window)


def positions(model: Any) -> int:
    """The model's context, and what a pass may write past it."""
    return model.config.max_position_embeddings + heads(model).folded_tokens


def build_graphs(model: Any, quantized: bool) -> list[Graph]:
    return [_Builder(model, quantized).graph()]


class _Builder:
    """(embeddings, *`Layout`, any choice of adapters, *cache) -> (logits [scored, vocabulary], *cache).

    Tokens are [groups, rows] in the linear layers, and [slots, tokens] in attention. The cache is a key and a value for
    each layer, of a fixed capacity. Attention writes into it in place.
    """

    def __init__(self, model: Any, quantized: bool) -> None:
        self.model, self.config, self.quantized = model, model.config, quantized
        self.add = add = GraphWriter()
        self.embeddings = add.input("groups", "rows", self.config.hidden_size)
        self.layout = Layout(
            to_slots=add.input("slots", "tokens", "packed heads", dtype=np.int64),
            to_groups=add.input("groups", "rows", "heads", dtype=np.int64),
            scored=add.input("scored", dtype=np.int64),
            last_positions=add.input("slots", dtype=np.int32),
            longest=add.input(1, dtype=np.int32),
            appended=add.input("slots", dtype=np.int32),
            is_folded=add.input(1, dtype=bool),
            positions=add.input("slots", "folded", dtype=np.int64),
            mask=add.input("slots", 1, "folded", "longest"),
        )
        self.lora = LoraWriter(add, model) if any(map(is_adapted, model.modules())) else None
        self.rope = [add.constant(table) for table in _rope_tables(model)]

    def graph(self) -> Graph:
        add, body = self.add, self.model.model
        hidden, cache = self._times(self.embeddings, getattr(body, "embedding_multiplier", 1)), []
        for layer in body.layers:
            factor = getattr(layer, "residual_multiplier", 1)
            mixed, *written = self._attention(layer.self_attn, self._norm(layer.input_layernorm, hidden))
            cache += written
            hidden = add("Add", hidden, self._times(mixed, factor))
            fed = self._feed_forward(layer, self._norm(layer.post_attention_layernorm, hidden))
            hidden = add("Add", hidden, self._times(fed, factor))
        by_token = add("Reshape", hidden, [-1, self.config.hidden_size])
        hidden = self._norm(body.norm, add("Gather", by_token, self.layout.scored))
        if self.config.model_type.startswith("granite"):
            hidden = self._times(hidden, 1 / self.config.logits_scaling)
        return add.finish([self._linear(hidden, self.model.lm_head), *cache])

    def _attention(self, attention: Any, hidden: Value) -> list[Value]:
        """The result, and the layer's cache."""
        add, layout, kv_heads = self.add, self.layout, self.config.num_key_value_heads
        past = [add.input("slots", kv_heads, "capacity", attention.head_dim) for _ in ("key", "value")]
        packed = self._rearrange(self._query_key_value(attention, hidden), layout.to_slots)

        def attend(heads: int, positions: Value | None = None, mask: Value | None = None) -> list[Value]:
            operands = [packed, None, None, *past, layout.last_positions, layout.longest, *self.rope, positions, mask]
            return add.several(
                3,
                "GroupQueryAttention",
                *operands,
                *[None] * 5,  # Sinks, the scales of a quantised cache, and norms.
                layout.appended,
                num_heads=heads,
                kv_num_heads=kv_heads,
                scale=float(attention.scaling),
                local_window_size=_window(attention) or -1,
                do_rotary=1,
            )

        mixed, *cache = add.either(
            layout.is_folded,
            lambda: attend(kv_heads, layout.positions, layout.mask),
            lambda: attend(self.config.num_attention_heads),
        )
        return [self._linear(self._rearrange(mixed, layout.to_groups), attention.o_proj, outliers=False), *cache]

    def _rearrange(self, hidden: Value, heads: Value) -> Value:
        by_head = self.add("Reshape", hidden, [-1, head_width(self.model)])
        return self.add("Reshape", self.add("Gather", by_head, heads), [0, 0, -1])

    def _query_key_value(self, attention: Any, hidden: Value) -> Value:
        layers = (attention.q_proj, attention.k_proj, attention.v_proj)
        has_norms = hasattr(attention, "q_norm")
        if self.quantized and not has_norms and not any(map(is_adapted, layers)):
            return self._product(hidden, layers)
        query, key, value = self._linears(hidden, *layers)
        if has_norms:
            query, key = self._norm_heads(attention.q_norm, query), self._norm_heads(attention.k_norm, key)
        return self.add("Concat", query, key, value, axis=-1)

    def _feed_forward(self, layer: Any, hidden: Value) -> Value:
        if hasattr(layer, "shared_mlp"):
            gate, up = self.add.several(2, "Split", self._linear(hidden, layer.shared_mlp.input_linear), axis=-1)
            down = layer.shared_mlp.output_linear
        else:
            gate, up = self._linears(hidden, layer.mlp.gate_proj, layer.mlp.up_proj)
            down = layer.mlp.down_proj
        return self._linear(self.add("Mul", self.add("QuickGelu", gate, alpha=1.0), up), down)

    def _norm(self, norm: Any, hidden: Value) -> Value:
        return self.add("SimplifiedLayerNormalization", hidden, norm.weight.float(), epsilon=norm.variance_epsilon)

    def _norm_heads(self, norm: Any, hidden: Value) -> Value:
        by_head = self.add("Reshape", hidden, [0, 0, -1, len(norm.weight)])
        return self.add("Reshape", self._norm(norm, by_head), [0, 0, -1])

    def _times(self, hidden: Value, factor: float) -> Value:
        return hidden if factor == 1 else self.add("Mul", hidden, np.float32(factor))

    def _linear(self, hidden: Value, layer: Any, *, outliers: bool = True) -> Value:
        return self._adapt(self._product(hidden, (layer,), outliers=outliers), hidden, layer)

    def _linears(self, hidden: Value, *layers: Any) -> list[Value]:
        if not self.quantized:  # Joining the weights would copy them, and float32 is short of memory, not of calls.
            return [self._linear(hidden, layer) for layer in layers]
        widths = [len(layer.weight) for layer in layers]
        parts = self.add.several(len(layers), "Split", self._product(hidden, layers), widths, axis=-1)
        return [self._adapt(part, hidden, layer) for part, layer in zip(parts, layers, strict=True)]

    def _adapt(self, product: Value, hidden: Value, layer: Any) -> Value:
        return self.lora.adapt(product, hidden, layer) if self.lora else product

    def _product(self, hidden: Value, layers: tuple[Any, ...], *, outliers: bool = True) -> Value:
        """Layers that read the same input, side by side in one product, since each call has a fixed cost."""
        weight = _joined([layer.weight for layer in layers])
        product = int8.linears_of(self.add, hidden, [weight], quantized=self.quantized, outliers=outliers)[0]
        if layers[0].bias is None:
            return product
        return self.add("Add", product, _joined([layer.bias for layer in layers]))


def _window(attention: Any) -> int | None:
    if attention.config.model_type == "mistral":
        return attention.config.sliding_window
    return getattr(attention, "sliding_window", None)


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One tensor alone is not copied."""
    joined = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
    return joined.detach().float()


def _rope_tables(model: Any) -> list[torch.Tensor]:
    """The cosines and sines of every position, from the model's own module, which knows its scaling."""
    tables = model.model.rotary_emb(torch.zeros(0), torch.arange(positions(model))[None])
    return [table[0, :, : head_width(model) // 2] for table in tables]  # The second half repeats the first.
