"""Finds the entities in a text of any length, as whole words and as the caller wrote them."""

import bisect
import functools
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex

from .encoder_request import TaggingRequest
from .engines.windows import SIGN, Reading, Span, Tokens, Window, WindowRunner, central, slide, softmax, trim
from .env import EncoderSettings
from .errors import Refusal
from .fields import show
from .stack import Stack

__all__ = ["Tagger"]

OUTSIDE = "O"
LABEL = regex.compile(r"(?:([BIESLU])-)?(.*)")  # The schemes BIO, BIOES and BILOU, or no scheme.
OPENING, CLOSING = ("B", "S", "U"), ("E", "L", "S", "U")
# Scripts such as Chinese and Thai have no spaces between words, so an entity may end at any token.
UNSPACED = r"[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Line_Break=SA}]"
WORD = regex.compile(rf"(?V1)[[\w\xad]--{UNSPACED}]+|{SIGN}")


@dataclass
class Word:
    start: int  # In the text.
    end: int
    tokens: list[int]


@dataclass
class Entity:
    group: str
    start: int
    end: int
    scores: list[float]
    is_closed: bool = False


class Tagger:
    """Runs a token classifier. Several threads may use it at once."""

    def __init__(self, stack: Stack, settings: EncoderSettings) -> None:
        self._runner = WindowRunner(stack, settings)
        config = stack.model.config
        self.labels = [config.id2label[index] for index in range(config.num_labels)]
        self.answer([TaggingRequest(text="Hello.")])  # So that a model that cannot do it stops the start.

    def prepare(self, request: TaggingRequest) -> TaggingRequest:
        """Check an item, or refuse it."""
        self._require_known_labels(request)
        self._stride(request.stride)
        return request

    def answer(self, items: list[TaggingRequest]) -> list[list[dict[str, Any]]]:
        """For each item its entities, in the text's order. Each `word` is `text[start:end]`."""
        return self._runner.answer(map(self._read, items))

    def _read(self, request: TaggingRequest) -> Reading:
        tokens, frame = self._runner.locate(request, request.text), self._runner.single
        if not len(tokens.ids):  # The tokenizer drops some characters, and the text has no others.
            return Reading([], list)
        parts = slide(len(tokens.ids), self._runner.limit - frame.size, self._stride(request.stride), tokens.words)
        windows = [Window(request, frame, [tokens.ids[part]]) for part in parts]
        return Reading(windows, functools.partial(self._reply, request, tokens, windows, central(parts)))

    def _require_known_labels(self, request: TaggingRequest) -> None:
        known = {OUTSIDE, *(_split(label)[1] for label in self.labels)}
        if request.aggregation_strategy == "none":
            known.update(self.labels)
        for label in request.ignore_labels:
            if label not in known:
                problem = f"ignore_labels holds {show(label)}, but the labels are {sorted(known)}."
                raise Refusal(problem, "Send only those.", kind="bad-value")

    def _stride(self, asked: int | None) -> int:
        limit = self._runner.limit
        if asked is None:
            return limit // 4
        if asked > limit // 2:
            raise Refusal(f"stride is {asked}, but must be at most {limit // 2}, half a window.", "Lower it.")
        return asked

    def _reply(
        self,
        request: TaggingRequest,
        tokens: Tokens,
        windows: list[Window],
        kept: list[slice],
        logits: list[np.ndarray],
    ) -> list[dict[str, Any]]:
        rows = [each[window.place(0)][part] for each, window, part in zip(logits, windows, kept, strict=True)]
        scores = softmax(np.concatenate(rows))  # A row a token, and a column a label.
        spans = tokens.spans.tolist()
        if request.aggregation_strategy == "none":
            return self._tokens(request, spans, scores, first_index=windows[0].place(0).start)
        return [
            {"entity_group": each.group, **_found(request.text, each.start, each.end, each.scores)}
            for each in self._entities(request, spans, scores)
            if each.group not in request.ignore_labels
        ]

    def _tokens(
        self, request: TaggingRequest, spans: list[Span], scores: np.ndarray, first_index: int
    ) -> list[dict[str, Any]]:
        text, found = request.text, []
        for index, (span, row) in enumerate(zip(spans, scores, strict=True), first_index):
            label = self.labels[row.argmax()]
            if {label, _split(label)[1]}.isdisjoint(request.ignore_labels):
                found.append({"entity": label, "index": index, **_found(text, *trim(text, *span), [row.max()])})
        return found

    def _entities(self, request: TaggingRequest, spans: list[Span], scores: np.ndarray) -> list[Entity]:
        entities: list[Entity] = []
        for word in _words(request.text, spans):
            label, word_scores = self._label(scores[word.tokens], request.aggregation_strategy)
            place, group = _split(label)
            if not entities or entities[-1].is_closed or entities[-1].group != group or place in OPENING:
                entities.append(Entity(group, word.start, word.end, []))
            entity = entities[-1]
            entity.end, entity.is_closed = word.end, place in CLOSING
            entity.scores += word_scores
        return entities

    def _label(self, rows: np.ndarray, strategy: str) -> tuple[str, list[float]]:
        """A word's label, from its tokens' scores, and the scores of that label."""
        if strategy == "simple":
            labels = [self.labels[index] for index in rows.argmax(1)]
            label = next((each for each in labels if each != OUTSIDE), OUTSIDE)
            agreeing = [_split(each)[1] == _split(label)[1] for each in labels]
            return label, rows[agreeing].max(1).tolist()
        if strategy == "average":
            row = rows.mean(0)
        elif strategy == "max":
            row = rows[rows.max(1).argmax()]
        else:
            row = rows[0]
        return self.labels[row.argmax()], [row.max()]


def _split(label: str) -> tuple[str | None, str]:
    """Its place in an entity, and its group: `B-PER` gives `B` and `PER`."""
    return LABEL.match(label).groups()


def _found(text: str, start: int, end: int, scores: list[float]) -> dict[str, Any]:
    return {"score": statistics.fmean(scores), "word": text[start:end], "start": start, "end": end}


def _words(text: str, spans: list[Span]) -> list[Word]:
    """The text's words and signs, each with its tokens. Those that share a token are one.

    The tokenizer's word ids are too coarse: to SentencePiece, `Paris.` is one word, and so is a Chinese sentence.
    """
    bounds = [match.span() for match in WORD.finditer(text)]
    starts, ends = [start for start, _ in bounds], [end for _, end in bounds]
    words: list[Word] = []
    for token, (start, end) in enumerate(spans):
        if not text[start:end].strip() and text[end - 1 : end] in ("", " "):
            end += 1  # A word's first token, which is the one that was trained, may be only the space before it.
        first, last = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end) - 1
        if first > last:  # White space.
            continue
        if not words or starts[first] >= words[-1].end:
            words.append(Word(starts[first], ends[last], []))
        words[-1].end = max(words[-1].end, ends[last])
        words[-1].tokens.append(token)
    return words
