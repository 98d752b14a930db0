"""The KV cache that a graph updates in place: a slot for each sequence, with those in use at the front."""

import numpy as np

from ..engine import Prompt
from ..prefixes import BLOCK


class Slots:
    """`array` is [each layer's key and value, slots, heads, capacity, width]. Pages never written take no memory."""

    def __init__(self, tensors: int, heads: int, width: int, max_tokens: int) -> None:
        self.array = np.zeros((tensors, 0, heads, 0, width), np.float32)
        self.prompts: list[Prompt] = []
        self.lengths: list[int] = []
        self._max_tokens = max_tokens

    def add(self, prompt: Prompt) -> int:
        _, slots, _, capacity, _ = self.array.shape
        if len(self.prompts) == slots or prompt.most_tokens > capacity:
            self._lay_out([*self.prompts, prompt])
        self.prompts.append(prompt)
        self.lengths.append(0)
        return len(self.prompts) - 1

    def remove(self, prompt: Prompt) -> None:
        """The last one moves into its place."""
        slot = self.prompts.index(prompt)
        last, length = self.prompts.pop(), self.lengths.pop()
        if last is not prompt:
            self.array[:, slot, :, :length] = self.array[:, len(self.prompts), :, :length]
            self.prompts[slot], self.lengths[slot] = last, length

    def _lay_out(self, prompts: list[Prompt]) -> None:
        longest = max(prompt.most_tokens for prompt in prompts)
        capacity = longest + -longest % BLOCK
        slots = max(len(prompts), self._max_tokens // longest)
        tensors, _, heads, _, width = self.array.shape
        old, self.array = self.array, np.zeros((tensors, slots, heads, capacity, width), np.float32)
        for slot, length in enumerate(self.lengths):
            self.array[:, slot, :, :length] = old[:, slot, :, :length]
