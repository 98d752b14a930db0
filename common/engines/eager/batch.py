"""Sequences that are decoded together: their caches side by side, padded on the left, so that they end together."""

from typing import Any, Protocol

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from .past import Layer, Past

SPARE_TOKENS = 64  # Steps that a batch takes before it must be laid out again.


class Joined(Protocol):
    """A fixed set of rows. When one joins or leaves, it is split and another is made."""

    steps_left: int

    def step(self, tokens: list[int]) -> torch.Tensor: ...

    def split(self) -> list[Past]: ...


class Batch:
    """It empties the `pasts` a layer at a time, so that the cache is never held twice."""

    def __init__(self, model: Any, pasts: list[Past]) -> None:
        self.model = model
        self.steps_left = SPARE_TOKENS
        self.width = max(past.length for past in pasts)
        self.padding = [self.width - past.length for past in pasts]
        self.positions = torch.cat([past.position for past in pasts], dim=-2)
        self.mask = None  # Without one, attention has faster kernels.
        if any(self.padding):
            slots = torch.arange(self.width + SPARE_TOKENS, device=model.device)
            self.mask = (slots >= slots.new_tensor(self.padding)[:, None]).long()
        layers = []
        while pasts[0].layers:
            layers.append(self._join([past.layers.pop(0) for past in pasts]))
        self.cache = Cache(layers=layers)

    def step(self, tokens: list[int]) -> torch.Tensor:
        mask = self.mask
        if mask is not None:
            mask = mask[:, : self.width + 1]
        output = self.model(
            input_ids=torch.tensor(tokens, device=self.model.device)[:, None],
            position_ids=self.positions,
            attention_mask=mask,
            past_key_values=self.cache,
            use_cache=True,
        )
        self.positions = self.positions + 1
        self.width += 1
        self.steps_left -= 1
        return output.logits[:, -1].float()

    def split(self) -> list[Past]:
        layers = [Layer(each.keys, each.values, getattr(each, "sliding_window", None)) for each in self.cache.layers]
        return split_rows(layers, [self.width - padding for padding in self.padding], self.positions)

    def _join(self, rows: list[Layer]) -> Any:
        keys, values = [row.keys for row in rows], [row.values for row in rows]
        window = rows[0].window
        if window is None:
            return _LayerWithRoom(_padded(keys, SPARE_TOKENS), _padded(values, SPARE_TOKENS), self.width)
        layer = DynamicSlidingWindowLayer(window)
        layer.update(_padded(keys, 0), _padded(values, 0))
        layer.cumulative_length = self.width
        return layer


def split_rows(layers: list[Layer], lengths: list[int], positions: torch.Tensor) -> list[Past]:
    """Views of each row's own tokens, which are the last of its layers'."""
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
