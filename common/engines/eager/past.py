"""The KV cache of one sequence or of a padded batch, a pass over it, and the rule for which models allow that."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from ..engine import Unsupported
from .cache import Layer, RaggedLayer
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
class Past:
    layers: list[Layer]
    lengths: list[int]  # Of each row.
    positions: torch.Tensor  # The next `position_ids`: [rows, 1], or [axes, rows, 1] where pictures have their own.
    encoded: "Past | None" = None  # An encoder-decoder's cross-attention cache.

    @classmethod
    def of(cls, solo: Solo, model: Any) -> "Past":
        """Raises `Unsupported` unless a step needs nothing but a token, its position and this cache."""
        if solo.model is not model or solo.processors:
            raise Unsupported("its steps need more than a cache of keys and values.")
        if model.config.is_encoder_decoder:
            return cls._of_t5(solo, model)
        inputs = solo.step_inputs(0)
        others = _needed(inputs, model) - JOINED_INPUTS
        if others:
            raise Unsupported(f"each step needs {', '.join(sorted(others))}.")
        if inputs.get("position_ids") is None:
            raise Unsupported("it takes no position_ids.")
        length = solo.ids.shape[1]
        return cls(_layers(solo.state.get("past_key_values"), length), [length], inputs["position_ids"])

    @classmethod
    def _of_t5(cls, solo: Solo, model: Any) -> "Past":
        """T5's positions are relative, and its cross-attention has none, so padding changes neither of its caches."""
        if model.config.model_type not in T5_FAMILY or solo.has_media:
            raise Unsupported("its decoder counts positions by the length of its cache, which padding would change.")
        cache, position = solo.state["past_key_values"], solo.ids.new_ones(1, 1)
        length = cache.cross_attention_cache.get_seq_length()
        encoded = cls(_layers(cache.cross_attention_cache, length), [length], position)
        return cls(_layers(cache.self_attention_cache, 1), [1], position, encoded)

    @classmethod
    def join(cls, rows: list["Past"]) -> "Past":
        """It empties the `rows` a layer at a time, so that no cache is ever held twice."""
        if len(rows) == 1:
            return rows[0]
        layers = []
        while rows[0].layers:
            layers.append(Layer.join([row.layers.pop(0) for row in rows]))
        joined = cls(layers, [row.lengths[0] for row in rows], torch.cat([row.positions for row in rows], dim=-2))
        if rows[0].encoded:
            joined.encoded = cls.join([row.encoded for row in rows if row.encoded])
        return joined

    def split(self) -> list["Past"]:
        """A view of each row."""
        rows = []
        for index, length in enumerate(self.lengths):
            layers = [layer.row(index, length) for layer in self.layers]
            rows.append(Past(layers, [length], self.positions[..., index : index + 1, :]))
        if self.encoded:
            for row, encoded in zip(rows, self.encoded.split(), strict=True):
                row.encoded = encoded
        return rows

    def advance(self, count: int) -> None:
        """Count the tokens that the layers have been given."""
        self.lengths = [length + count for length in self.lengths]
        self.positions = self.positions + count

    def rewind(self, count: int) -> None:
        for layer in self.layers:
            layer.resize(layer.length - count)
        self.advance(-count)


def forward(model: Any, pasts: list[Past], tokens: list[list[int]], scored: int = 1) -> torch.Tensor:
    """Append tokens to every row of the `pasts` in one pass. Returns the scores, as [rows, scored, vocabulary]."""
    ids = torch.tensor(tokens, device=model.device)
    count = ids.shape[1]
    mask = _mask([length + count for past in pasts for length in past.lengths], ids.device)
    layers: list[Any] = pasts[0].layers
    if len(pasts) > 1:
        layers = [RaggedLayer(list(parts)) for parts in zip(*(past.layers for past in pasts), strict=True)]
    cache = Cache(layers=layers)
    inputs: dict[str, Any]
    if pasts[0].encoded:
        inputs = _t5_inputs(model, ids, mask, cache, pasts[0].encoded)
    else:
        firsts = torch.cat([past.positions for past in pasts], dim=-2).to(ids.device)
        positions = firsts + torch.arange(count, device=ids.device)
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "past_key_values": cache}
    if count > scored and model._supports_logits_to_keep():
        inputs["logits_to_keep"] = max(scored, 1)  # 0 would keep all.
    logits = model(**inputs, use_cache=True, return_dict=True).logits
    for past in pasts:
        past.advance(count)
    return logits[:, logits.shape[1] - scored :].float()


def _t5_inputs(model: Any, ids: torch.Tensor, mask: torch.Tensor | None, cache: Cache, encoded: Past) -> dict[str, Any]:
    # The cache holds all that is needed of the encoder's output, but the mask is made from its shape.
    shape_alone = ids.new_zeros((), dtype=model.dtype).expand(len(ids), max(encoded.lengths), 1)
    encoded_layers: list[Any] = encoded.layers
    return {
        "decoder_input_ids": ids,
        "decoder_attention_mask": mask,
        "encoder_outputs": (shape_alone,),
        "attention_mask": _mask(encoded.lengths, ids.device),
        "past_key_values": EncoderDecoderCache(cache, Cache(layers=encoded_layers)),
    }


def _mask(lengths: list[int], device: torch.device) -> torch.Tensor | None:
    width = max(lengths)
    if min(lengths) == width:
        return None  # Without one, attention has faster kernels.
    padding = torch.tensor([width - length for length in lengths], device=device)
    return (torch.arange(width, device=device) >= padding[:, None]).long()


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
        layers.append(Layer(getattr(layer, "sliding_window", None)).hold((layer.keys, layer.values), length))
    return layers
