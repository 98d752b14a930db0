"""The KV cache that a graph updates in place: a slot for each sequence, as long as the model's whole context.

That is only address space. A page takes memory from when a token is written to it until its sequence ends.
"""

import math
import mmap
import sys
from contextlib import suppress

import numpy as np

from ..engine import Prompt, Unsupported

SLOTS = 128
FREE_SLOTS_BETWEEN = 8  # A step runs over every slot between its first and its last, so gaps cost a little.
MAP_NORESERVE = 0x4000  # Linux's. Python names it only from 3.13.


class Slots:
    """`array` is [each layer's key and value, slots, heads, capacity, width]."""

    def __init__(self, tensors: int, heads: int, width: int, positions: int) -> None:
        self.page_tokens = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, 4 * width)
        capacity = positions + -positions % self.page_tokens
        shape = (tensors, SLOTS, heads, capacity, width)
        self._memory = _reserve(4 * math.prod(shape))
        self.array = np.frombuffer(self._memory, np.float32).reshape(shape)
        self.slot: dict[Prompt, int] = {}
        self.length: dict[Prompt, int] = {}

    def add(self, prompt: Prompt) -> None:
        self.slot[prompt], self.length[prompt] = self._first_free(), 0

    def part(self, prompt: Prompt, tokens: slice) -> np.ndarray:
        return self.array[:, self.slot[prompt], :, tokens]

    def remove(self, prompt: Prompt) -> None:
        slot = self.slot.pop(prompt)
        del self.length[prompt]
        for tensor in range(len(self.array)):
            self._discard(tensor, slot)
        while max(self.slot.values(), default=0) > 2 * len(self.slot) + FREE_SLOTS_BETWEEN:
            self._move_forward(max(self.slot, key=self.slot.__getitem__))

    def _first_free(self) -> int:
        return min(set(range(SLOTS)) - set(self.slot.values()))

    def _move_forward(self, prompt: Prompt) -> None:
        """A tensor at a time, so that the sequence is never in memory twice."""
        old, new, length = self.slot[prompt], self._first_free(), self.length[prompt]
        for tensor, slots in enumerate(self.array):
            slots[new, :, :length] = slots[old, :, :length]
            self._discard(tensor, old)
        self.slot[prompt] = new

    def _discard(self, tensor: int, slot: int) -> None:
        tensor_bytes, slot_bytes = self.array.strides[:2]
        self._memory.madvise(mmap.MADV_DONTNEED, tensor * tensor_bytes + slot * slot_bytes, slot_bytes)


def _reserve(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        raise Unsupported("its KV cache needs a POSIX system.")
    flags = mmap.MAP_PRIVATE
    if sys.platform == "linux":
        flags |= MAP_NORESERVE
    try:
        memory = mmap.mmap(-1, size, flags)
    except OSError as error:
        problem = f"its KV cache needs {size / 1e9:,.0f} GB of address space"
        raise Unsupported(f"{problem}, which `ulimit -v` or vm.overcommit_memory=2 forbids.") from error
    if sys.platform == "linux":
        with suppress(OSError):  # A kernel without huge pages.
            memory.madvise(mmap.MADV_NOHUGEPAGE)  # One token would take 2 MB in every head of every layer.
    return memory
