"""A decode batch: the sequences' KV caches side by side, padded on the left so that their last tokens line up."""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from .past import Layer, Past

SPARE_TOKENS = 64  # Steps that a batch takes before it must be laid out again.


class Padded:
    """The batch's KV cache. It empties the `pasts` a layer at a time, so that no cache is ever held twice."""

    def __init__(self, pasts: list[Past], spare: int, device: torch.device) -> None:
        self.width = max(past.length for past in pasts)
        self._padding = [self.width - past.length for past in pasts]
        slots = torch.arange(self.width + spare, device=device)
        self._mask = (slots >= slots.new_tensor(self._padding)[:, None]).long()
        layers = []
        while pasts[0].layers:
            layers.append(self._join([past.layers.pop(0) for past in pasts], spare))
        self.cache = Cache(layers=layers)

    def mask(self) -> torch.Tensor | None:
        if not any(self._padding):
            return None  # Without one, attention has faster kernels.
        return self._mask[:, : self.width]

    def split(self, positions: torch.Tensor) -> list[Past]:
        layers = [Layer(each.keys, each.values, getattr(each, "sliding_window", None)) for each in self.cache.layers]
        return split_rows(layers, [self.width - padding for padding in self._padding], positions)

    def _join(self, rows: list[Layer], spare: int) -> Any:
        keys, values = [row.keys for row in rows], [row.values for row in rows]
        window = rows[0].window
        if window is None:
            return _LayerWithRoom(_padded(keys, spare), _padded(values, spare), self.width)
        layer = DynamicSlidingWindowLayer(window)
        layer.update(_padded(keys, 0), _padded(values, 0))
        layer.cumulative_length = self.width
        return layer


class Batch:
    """A fixed set of rows. When a sequence joins or leaves, the batch is split and rebuilt."""

    def __init__(self, model: Any, pasts: list[Past]) -> None:
        self.model = model
        self.steps_left = SPARE_TOKENS
        self.positions = torch.cat([past.position for past in pasts], dim=-2)
        self.written = Padded(pasts, SPARE_TOKENS, model.device)

    def step(self, tokens: list[int]) -> torch.Tensor:
        self.written.width += 1
        ids = torch.tensor(tokens, device=self.model.device)[:, None]
        output = self.model(**self._inputs(ids), use_cache=True)
        self.positions = self.positions + 1
        self.steps_left -= 1
        return output.logits[:, -1].float()

    def split(self) -> list[Past]:
        return self.written.split(self.positions)

    def _inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        return {
            "input_ids": ids,
            "position_ids": self.positions,
            "attention_mask": self.written.mask(),
            "past_key_values": self.written.cache,
        }


class T5Batch(Batch):
    """T5's positions are relative, and its cross-attention has none, so padding changes neither of its caches."""

    def __init__(self, model: Any, pasts: list[Past]) -> None:
        super().__init__(model, pasts)
        self.encoded = Padded([past.encoded for past in pasts if past.encoded], 0, model.device)

    def split(self) -> list[Past]:
        pasts = super().split()
        for past, encoded in zip(pasts, self.encoded.split(self.positions), strict=True):
            past.encoded = encoded
        return pasts

    def _inputs(self, ids: torch.Tensor) -> dict[str, Any]:
        # The cache holds all that is needed of the encoder's output, but the mask is made from its shape.
        shape_alone = ids.new_zeros((), dtype=self.model.dtype).expand(len(ids), self.encoded.width, 1)
        return {
            "decoder_input_ids": ids,
            "decoder_attention_mask": self.written.mask(),
            "encoder_outputs": (shape_alone,),
            "attention_mask": self.encoded.mask(),
            "past_key_values": EncoderDecoderCache(self.written.cache, self.encoded.cache),
        }


def split_rows(layers: list[Layer], lengths: list[int], positions: torch.Tensor) -> list[Past]:
    """A view of each row's KV cache, without its left padding."""
    pasts = []
    for index, length in enumerate(lengths):
        row = slice(index, index + 1)
        own = [layer.part(row, slice(-length, None)) for layer in layers]
        pasts.append(Past(own, length, positions[..., row, :]))
    return pasts


class _LayerWithRoom(DynamicLayer):
    """transformers' own layer copies all of its cache to append one token."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        super().__init__()
        self.all_keys, self.all_values = keys, values
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self._show(length)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self._show(self.get_seq_length() + 1)
        self.keys[:, :, -1:] = keys
        self.values[:, :, -1:] = values
        return self.keys, self.values

    def _show(self, length: int) -> None:
        self.keys, self.values = self.all_keys[:, :, :length], self.all_values[:, :, :length]


def _padded(rows: list[torch.Tensor], spare: int) -> torch.Tensor:
    _, heads, _, depth = rows[0].shape
    width = max(row.shape[2] for row in rows)
    joined = rows[0].new_zeros(len(rows), heads, width + spare, depth)
    for index, row in enumerate(rows):
        joined[index, :, width - row.shape[2] : width] = row[0]
    return joined
