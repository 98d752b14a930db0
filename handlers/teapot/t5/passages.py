"""Picks the parts of a long context that best match a question."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.request import Request

MAX_CHUNK_TOKENS = 64
SENTENCE_END = re.compile(r"[.!?][\"'\u201d)\]]*(?=\s)|(?=\n)")
WORD = re.compile(r"[^\W_]+")
SUFFIX = re.compile(r"(?<=\w{3})(?:ing|ed|es|e|s)$")
# BM25 trusts rare words, and question words are rare in prose.
QUESTION_WORDS = frozenset(["what", "which", "who", "whom", "when", "where", "why", "how", "do", "does", "did"])
K1, B = 1.2, 0.75  # BM25's usual constants.
NEIGHBOUR_SHARE = 0.3  # An answer is often in the sentence next to the one that names its subject.
DOCUMENTS_AT_ONCE = 1024  # The deadline is checked between them.

Offsets = Sequence[tuple[int, int]]


@dataclass(frozen=True, order=True)
class Chunk:
    document: int
    start: int
    end: int
    tokens: int


def split(document: int, text: str, offsets: Offsets, most: int) -> Iterator[Chunk]:
    """Sentences, cut between words where one has over `most` tokens. `offsets` are the tokens' places in `text`."""
    sentence_ends = {match.end() for match in SENTENCE_END.finditer(text)}
    first, last_word_end = 0, None
    for index, (_, end) in enumerate(offsets):
        if text[end : end + 1].isspace():
            last_word_end = index
        if end in sentence_ends or index == len(offsets) - 1:
            last = index
        elif index - first + 1 < most:
            continue
        elif last_word_end is None:
            last = index
        else:
            last = last_word_end
        yield Chunk(document, offsets[first][0], offsets[last][1], last - first + 1)
        first, last_word_end = last + 1, None


class Index:
    """BM25 over the chunks of one context."""

    def __init__(self, documents: Sequence[str], chunks: Iterable[Chunk]) -> None:
        self.chunks: list[Chunk] = []
        self.postings: dict[str, list[tuple[int, int]]] = defaultdict(list)  # A term's chunks, and its count in each.
        for index, chunk in enumerate(chunks):
            self.chunks.append(chunk)
            terms = Counter(_terms(documents[chunk.document][chunk.start : chunk.end]))
            for term, count in terms.items():
                self.postings[term].append((index, count))
        self.sizes = np.array([chunk.tokens for chunk in self.chunks], dtype=int)
        self.mean_size = self.sizes.sum() / max(1, len(self.chunks))
        self.next_is_neighbour = np.diff([chunk.document for chunk in self.chunks]) == 0
        self._term_scores: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def best(self, question: str, budget: int) -> list[Chunk]:
        """The best chunks that fit in `budget` tokens, best first. Of equals, the earlier wins."""
        waiting = np.argsort(-self._scores(question), kind="stable")
        kept: list[Chunk] = []
        while True:
            waiting = waiting[self.sizes[waiting] <= budget]
            if not len(waiting):
                return kept
            taken = waiting[self.sizes[waiting].cumsum() <= budget]
            kept += [self.chunks[index] for index in taken]
            budget -= self.sizes[taken].sum()
            waiting = waiting[len(taken) :]

    def _scores(self, question: str) -> np.ndarray:
        own = np.zeros(len(self.chunks))
        asked = {term for term in _terms(question, skip=QUESTION_WORDS) if term in self.postings}
        for term in sorted(asked):  # Sorted, so that every replica rounds the sum alike.
            holders, scores = self._score(term)
            own[holders] += scores
        before, after = np.zeros_like(own), np.zeros_like(own)
        before[1:] = np.where(self.next_is_neighbour, own[:-1], 0)
        after[:-1] = np.where(self.next_is_neighbour, own[1:], 0)
        return own + NEIGHBOUR_SHARE * np.maximum(before, after)

    def _score(self, term: str) -> tuple[np.ndarray, np.ndarray]:
        """The chunks that hold a term, and what it adds to each."""
        if term not in self._term_scores:
            holders, counts = np.array(self.postings[term]).T
            rarity = math.log(1 + (len(self.chunks) - len(holders) + 0.5) / (len(holders) + 0.5))
            damping = K1 * (1 - B + B * self.sizes[holders] / self.mean_size)
            self._term_scores[term] = holders, rarity * counts * (K1 + 1) / (counts + damping)
        return self._term_scores[term]


def merge(chunks: Iterable[Chunk], documents: Sequence[str]) -> list[Chunk]:
    """The chunks in reading order, with neighbours joined."""
    merged: list[Chunk] = []
    for chunk in sorted(chunks):
        if merged and _adjoin(merged[-1], chunk, documents):
            last = merged.pop()
            chunk = Chunk(last.document, last.start, max(last.end, chunk.end), last.tokens + chunk.tokens)
        merged.append(chunk)
    return merged


class Documents:
    """A context's documents, tokenised at most once and indexed at most once for each size of chunk."""

    def __init__(self, tokenizer: Any, texts: Sequence[str]) -> None:
        self.tokenizer = tokenizer
        self.texts = texts
        self.joined = "\n".join(texts)
        self._offsets: dict[int, Offsets] | None = None
        self._tokens = 0
        self._indexes: dict[int, Index] = {}

    def text(self, chunk: Chunk) -> str:
        return self.texts[chunk.document][chunk.start : chunk.end]

    def count_tokens(self, request: Request) -> int:
        self._tokenize(request)
        return self._tokens

    def index(self, budget: int, request: Request) -> Index:
        """A long question leaves little room, and the chunks must be small enough for it. Halving keeps sizes few."""
        size = MAX_CHUNK_TOKENS
        while size > 1 and 2 * size > budget:
            size //= 2
        if size not in self._indexes:
            self._indexes[size] = Index(self.texts, self._chunks(size, request))
        return self._indexes[size]

    def _chunks(self, size: int, request: Request) -> Iterator[Chunk]:
        for number, offsets in self._tokenize(request).items():
            for chunk in split(number, self.texts[number], offsets, size):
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


def _adjoin(first: Chunk, second: Chunk, documents: Sequence[str]) -> bool:
    if first.document != second.document:
        return False
    between = documents[first.document][first.end : second.start]
    return not between.strip()


def _terms(text: str, skip: frozenset[str] = frozenset()) -> list[str]:
    return [SUFFIX.sub("", word) for word in WORD.findall(text.casefold()) if word not in skip]
