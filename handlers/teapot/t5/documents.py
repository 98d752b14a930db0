"""A context's documents, tokenised at most once and indexed at most once for each size of chunk."""

from collections.abc import Iterator, Sequence
from typing import Any

from common.request import Request

from . import passages

DOCUMENTS_AT_ONCE = 1024  # The deadline is checked between them.

Offsets = Sequence[tuple[int, int]]


class Documents:
    def __init__(self, tokenizer: Any, texts: Sequence[str]) -> None:
        self.tokenizer = tokenizer
        self.texts = texts
        self.joined = "\n".join(texts)
        self._offsets: dict[int, Offsets] | None = None
        self._tokens = 0
        self._indexes: dict[int, passages.Index] = {}

    def text(self, chunk: passages.Chunk) -> str:
        return self.texts[chunk.document][chunk.start : chunk.end]

    def count_tokens(self, request: Request) -> int:
        self._tokenize(request)
        return self._tokens

    def index(self, budget: int, request: Request) -> passages.Index:
        """A long question leaves little room, and the chunks must be small enough for it. Halving keeps sizes few."""
        size = passages.MAX_CHUNK_TOKENS
        while size > 1 and 2 * size > budget:
            size //= 2
        if size not in self._indexes:
            self._indexes[size] = passages.Index(self.texts, self._chunks(size, request))
        return self._indexes[size]

    def _chunks(self, size: int, request: Request) -> Iterator[passages.Chunk]:
        for number, offsets in self._tokenize(request).items():
            for chunk in passages.split(number, self.texts[number], offsets, size):
                request.require_time("Reading the context")
                yield chunk

    def _tokenize(self, request: Request) -> dict[int, Offsets]:
        """Where the tokens lie in each document that is not blank."""
        if self._offsets is not None:
            return self._offsets
        filled = [number for number, text in enumerate(self.texts) if text.strip()]
        offsets: dict[int, Offsets] = {}
        for start in range(0, len(filled), DOCUMENTS_AT_ONCE):
            request.require_time("Reading the context")
            numbers = filled[start : start + DOCUMENTS_AT_ONCE]
            texts = [self.texts[number] for number in numbers]
            encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            offsets.update(zip(numbers, encoded["offset_mapping"], strict=True))
        self._tokens = sum(map(len, offsets.values()))
        self._offsets = offsets  # Last, since it tells another thread that both are there.
        return offsets
