"""Picks the parts of a long context that best match a question."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

MAX_CHUNK_TOKENS = 64
SENTENCE_END = re.compile(r"[.!?][\"'\u201d)\]]*(?=\s)|(?=\n)")
WORD = re.compile(r"[^\W_]+")
SUFFIX = re.compile(r"(?<=\w{3})(?:ing|ed|es|e|s)$")
# BM25 trusts rare words, and question words are rare in prose.
QUESTION_WORDS = frozenset(["what", "which", "who", "whom", "when", "where", "why", "how", "do", "does", "did"])
K1, B = 1.2, 0.75  # BM25's usual constants.
NEIGHBOUR_SHARE = 0.3  # An answer is often in the sentence next to the one that names its subject.


@dataclass(frozen=True)
class Chunk:
    document: int
    start: int
    end: int
    tokens: int


def split(document: int, text: str, offsets: Sequence[tuple[int, int]], most: int) -> Iterator[Chunk]:
    """Sentences, cut between words where one has over `most` tokens. `offsets` are the tokens' places in `text`."""
    sentence_ends = {match.end() for match in SENTENCE_END.finditer(text)}
    first, last_word_end = 0, None
    for index, (_, end) in enumerate(offsets):
        if text[end : end + 1].isspace():
            last_word_end = index
        if end in sentence_ends or index == len(offsets) - 1:
            last = index
        elif index - first + 1 >= most:
            last = index if last_word_end is None else last_word_end
        else:
            continue
        yield Chunk(document, offsets[first][0], offsets[last][1], last - first + 1)
        first, last_word_end = last + 1, None


class Index:
    """BM25 over the chunks of one context."""

    def __init__(self, documents: Sequence[str], chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self.terms = [Counter(_terms(documents[chunk.document][chunk.start : chunk.end])) for chunk in chunks]
        self.frequency = Counter(term for terms in self.terms for term in terms)
        self.mean_tokens = sum(chunk.tokens for chunk in chunks) / max(1, len(chunks))

    def best(self, question: str, budget: int) -> list[Chunk]:
        """The best chunks that fit in `budget` tokens, best first. Of equals, the earlier wins."""
        asked = set(_terms(question, skip=QUESTION_WORDS))
        own = [self._score(asked, index) for index in range(len(self.chunks))]

        def with_neighbours(index: int) -> float:
            near = [at for at in (index - 1, index + 1) if 0 <= at < len(own)]
            shared = [own[at] for at in near if self.chunks[at].document == self.chunks[index].document]
            return own[index] + NEIGHBOUR_SHARE * max(shared, default=0)

        kept = []
        for index in sorted(range(len(own)), key=with_neighbours, reverse=True):
            if self.chunks[index].tokens <= budget:
                kept.append(self.chunks[index])
                budget -= kept[-1].tokens
        return kept

    def _score(self, asked: set[str], index: int) -> float:
        terms, score = self.terms[index], 0.0
        damping = K1 * (1 - B + B * self.chunks[index].tokens / self.mean_tokens)
        for term in sorted(asked & terms.keys()):  # Sorted, so that every replica rounds the sum alike.
            rarity = math.log(1 + (len(self.chunks) - self.frequency[term] + 0.5) / (self.frequency[term] + 0.5))
            score += rarity * terms[term] * (K1 + 1) / (terms[term] + damping)
        return score


def merge(chunks: Sequence[Chunk], documents: Sequence[str]) -> list[Chunk]:
    """The chunks in reading order, with neighbours joined."""
    merged: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda each: (each.document, each.start)):
        last = merged[-1] if merged else None
        if last and last.document == chunk.document and not documents[last.document][last.end : chunk.start].strip():
            merged[-1] = Chunk(last.document, last.start, max(last.end, chunk.end), last.tokens + chunk.tokens)
        else:
            merged.append(chunk)
    return merged


def _terms(text: str, skip: frozenset[str] = frozenset()) -> list[str]:
    return [SUFFIX.sub("", word) for word in WORD.findall(text.casefold()) if word not in skip]
