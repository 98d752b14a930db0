"""The prefix cache: KV blocks of earlier prompts, so that a system prompt or a chat's history is prefilled once."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from .engine import Prompt

BLOCK = 64  # Tokens.

Block = TypeVar("Block")


class Prefixes(Generic[Block]):
    """A block is keyed by its scope, its adapters and every token up to its end."""

    def __init__(self, max_tokens: int) -> None:
        self._most = max_tokens // BLOCK
        self._blocks: OrderedDict[bytes, Block] = OrderedDict()  # The least recently used is first.

    def find(self, prompt: Prompt) -> list[Block]:
        """Leaves two tokens to prefill, since one alone would run as a decode step, which rounds differently."""
        found = []
        for key in self._keys(prompt, len(prompt.ids) - 2):
            if key not in self._blocks:
                break
            found.append(self._blocks[key])
        return found

    def keep(self, prompt: Prompt, copy: Callable[[slice], Block], cached: int) -> None:
        """`copy` returns a range of the prompt's KV cache, which holds `cached` tokens so far."""
        keys = self._keys(prompt, min(cached, len(prompt.ids)))
        for index in reversed(range(len(keys))):  # A block is of no use without those before it, so they outlast it.
            key = keys[index]
            if key not in self._blocks:
                self._blocks[key] = copy(slice(index * BLOCK, (index + 1) * BLOCK))
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._most:
            self._blocks.popitem(last=False)

    def _keys(self, prompt: Prompt, tokens: int) -> list[bytes]:
        if prompt.cache_scope is None:
            return []
        digest = hashlib.sha256(repr((prompt.cache_scope, prompt.adapters)).encode())
        keys = []
        for index in range(min(tokens // BLOCK, self._most)):
            digest.update(repr(prompt.ids[index * BLOCK : (index + 1) * BLOCK]).encode())
            keys.append(digest.digest())
        return keys
