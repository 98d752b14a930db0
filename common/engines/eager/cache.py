"""One attention layer's KV cache, in the form that transformers' models update."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

SPARE_TOKENS = 64  # That a layer can grow by before it must be copied.

KV = tuple[torch.Tensor, torch.Tensor]  # Keys and values, each [rows, heads, tokens, depth].


class Layer(DynamicLayer):
    """It appends in place, where transformers' own layers copy all that they hold. The latest append can be undone.

    A sliding layer drops the tokens before its `window` whenever it is copied. `expected` tokens need no copy.
    """

    def __init__(self, window: int | None, expected: int = 0) -> None:
        super().__init__()
        self.window, self.is_sliding = window, window is not None
        self.length = 0
        self.dropped = 0
        self._expected = min(expected, window or expected)
        self._storage: KV | None = None

    @classmethod
    def join(cls, rows: list["Layer"]) -> "Layer":
        """One below another, padded on the left so that their last tokens line up."""
        longest = max(rows, key=lambda row: row.length)
        width, _ = longest.get_mask_sizes(0)
        keys = _padded([row.keys for row in rows], width)
        values = _padded([row.values for row in rows], width)
        return cls(longest.window).hold((keys, values), longest.length, SPARE_TOKENS)

    def hold(self, storage: KV, length: int, spare: int = 0) -> "Layer":
        """`storage` ends with the last of `length` tokens, and then `spare` free slots."""
        self._storage = storage
        self.dropped = length + spare - storage[0].shape[2]
        self.dtype, self.device, self.is_initialized = storage[0].dtype, storage[0].device, True
        self.resize(length)
        return self

    def resize(self, length: int) -> None:
        assert self._storage
        self.length = length
        self.keys, self.values = (each[:, :, : length - self.dropped] for each in self._storage)

    def row(self, index: int, length: int) -> "Layer":
        """A view of one row, without its padding."""
        keys, values = (each[index : index + 1, :, -length:] for each in (self.keys, self.values))
        return Layer(self.window).hold((keys, values), length)

    def copy_of(self, tokens: slice) -> KV:
        return self.keys[:, :, tokens].clone(), self.values[:, :, tokens].clone()

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> KV:
        count = keys.shape[2]
        visible = self.get_mask_sizes(count)[0]
        if self._storage is None or self.length + count > self.dropped + self._storage[0].shape[2]:
            self._grow(keys, values, visible - count)
        self.resize(self.length + count)
        self.keys[:, :, -count:] = keys
        self.values[:, :, -count:] = values
        return self.keys[:, :, -visible:], self.values[:, :, -visible:]

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many keys that many new tokens attend to, and the position of the first."""
        first = max(self.length - self.window + 1, 0) if self.window else 0
        return self.length + query_length - first, first

    def _grow(self, keys: torch.Tensor, values: torch.Tensor, kept: int) -> None:
        size = max(kept + keys.shape[2], self._expected) + SPARE_TOKENS
        new_keys, new_values = (each.new_empty(*each.shape[:2], size, each.shape[3]) for each in (keys, values))
        if kept:
            new_keys[:, :, :kept] = self.keys[:, :, -kept:]
            new_values[:, :, :kept] = self.values[:, :, -kept:]
        self.hold((new_keys, new_values), self.length, size - kept)


class RaggedLayer(DynamicLayer):
    """Several layers that pass for one padded batch. It returns their tensors in lists, as our attention takes them."""

    def __init__(self, parts: list[Layer]) -> None:
        super().__init__()
        self._parts = parts
        self._longest = max(parts, key=lambda part: part.length)
        self.is_sliding, self.is_initialized = self._longest.is_sliding, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        sizes = [len(part.keys) for part in self._parts]
        updated = list(map(Layer.update, self._parts, keys.split(sizes), values.split(sizes)))
        return [each[0] for each in updated], [each[1] for each in updated]

    def get_seq_length(self) -> int:
        return self._longest.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._longest.get_mask_sizes(query_length)


def _padded(rows: list[torch.Tensor], width: int) -> torch.Tensor:
    _, heads, _, depth = rows[0].shape
    joined = rows[0].new_zeros(len(rows), heads, width + SPARE_TOKENS, depth)
    for index, row in enumerate(rows):
        kept = min(row.shape[2], width)
        joined[index, :, width - kept : width] = row[0, :, -kept:]
    return joined
