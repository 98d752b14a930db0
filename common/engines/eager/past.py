"""A sequence's KV cache in a form that can be batched, and the rule for which models allow that."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..engine import Prompt, Unsupported
from .solo import Solo

T5_FAMILY = ("t5", "mt5", "umt5")
JOINED_INPUTS = {"input_ids", "position_ids", "attention_mask", "past_key_values", "use_cache", "logits_to_keep"}
# `generate` passes these on at every step, but they describe the prompt's media, which the cache now holds.
SPENT_INPUTS = {
    "feature_attention_mask",
    "image_grid_thw",
    "image_sizes",
    "input_features_mask",
    "mm_token_type_ids",
    "pixel_attention_mask",
    "second_per_grid_ts",
    "video_grid_thw",
}


@dataclass
class Layer:
    keys: torch.Tensor  # [rows, heads, tokens, width]
    values: torch.Tensor
    window: int | None = None  # A sliding layer keeps only the tokens within it.

    def part(self, rows: slice, tokens: slice) -> "Layer":
        return Layer(self.keys[rows, :, tokens], self.values[rows, :, tokens], self.window)

    def copy(self) -> "Layer":
        return Layer(self.keys.clone(), self.values.clone(), self.window)


@dataclass
class Past:
    layers: list[Layer]
    length: int
    position: torch.Tensor  # The next token's `position_ids`: [1, 1], or [axes, 1, 1] where pictures have their own.
    encoded: "Past | None" = None  # An encoder-decoder's cross-attention cache.

    @classmethod
    def of(cls, solo: Solo, prompt: Prompt, model: Any) -> "Past":
        """Raises `Unsupported` unless a step needs nothing but a token, its position and this cache."""
        if solo.model is not model or solo.processors:
            raise Unsupported("its steps need more than a cache of keys and values.")
        if model.config.is_encoder_decoder:
            return cls._of_t5(solo, prompt, model)
        if not has_steady_positions(model, prompt):
            raise Unsupported("at this length, its position embeddings depend on the longest sequence in a batch.")
        inputs = solo.step_inputs(0)
        others = _needed(inputs, model) - JOINED_INPUTS
        if others:
            raise Unsupported(f"each step needs {', '.join(sorted(others))}.")
        if inputs.get("position_ids") is None:
            raise Unsupported("it takes no position_ids.")
        length = solo.ids.shape[1]
        return cls(_layers(inputs.get("past_key_values"), length), length, inputs["position_ids"])

    @classmethod
    def _of_t5(cls, solo: Solo, prompt: Prompt, model: Any) -> "Past":
        if model.config.model_type not in T5_FAMILY or prompt.media:
            raise Unsupported("its decoder counts positions by the length of its cache, which padding would change.")
        cache, position = solo.state["past_key_values"], solo.ids.new_ones(1, 1)
        encoded = cls(_layers(cache.cross_attention_cache, len(prompt.ids)), len(prompt.ids), position)
        return cls(_layers(cache.self_attention_cache, 1), 1, position, encoded)

    @property
    def is_whole(self) -> bool:
        """Whether `layers` hold all of the prompt."""
        return self.encoded is None and all(layer.window is None for layer in self.layers)


def has_steady_positions(model: Any, prompt: Prompt) -> bool:
    """Two kinds of RoPE change their frequencies once any row of a batch passes the length that they were made for."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        return prompt.most_tokens < config.max_position_embeddings
    if rope.get("rope_type") == "longrope":
        return prompt.most_tokens < rope["original_max_position_embeddings"]
    return True


def _needed(inputs: dict[str, Any], model: Any) -> set[str]:
    needed = {name for name, value in inputs.items() if value is not None} - SPENT_INPUTS
    if model.config.get_text_config() is not model.config:
        needed.discard("token_type_ids")  # There they mark a picture's tokens, and are no embedding.
    return needed


def _layers(cache: Any, length: int) -> list[Layer]:
    if type(cache) is not DynamicCache:
        raise Unsupported(f"its cache is a {type(cache).__name__}.")
    layers = []
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise Unsupported(f"its cache has a {type(layer).__name__}.")
        if layer.get_seq_length() != length:
            raise Unsupported("its cache holds more than the prompt's tokens.")
        layers.append(Layer(layer.keys, layer.values, getattr(layer, "sliding_window", None)))
    return layers
