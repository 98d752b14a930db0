"""Finds the entities in a text of any length, as whole words and as the caller wrote them."""

import bisect
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
import torch

from .encoder_request import TaggingRequest
from .errors import Refusal
from .fields import show
from .one_pass import fit_tokenizer, in_batches, require_time_for_any
from .stack import Stack

__all__ = ["Tagger"]

OUTSIDE = "O"
CHARS_AT_ONCE = 100_000  # Of a batch's texts. Tokens, words and windows take a hundred times a text's memory.
LABEL = regex.compile(r"(?:([BIESLU])-)?(.*)")  # The schemes BIO, BIOES and BILOU, or no scheme.
OPENING, CLOSING = ("B", "S", "U"), ("E", "L", "S", "U")
# Scripts such as Chinese and Thai have no spaces between words, so an entity may end at any token.
UNSPACED = r"[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Line_Break=SA}]"
SIGN = r"\S[\p{M}\u200d]*"  # Not `\X`, whose cost grows with the square of a run of flags.
WORD = regex.compile(rf"(?V1)[[\w\xad]--{UNSPACED}]+|{SIGN}")
LETTERS_OR_SIGN = regex.compile(rf"[\w\xad]+|{SIGN}")

Span = tuple[int, int]


@dataclass
class Word:
    start: int  # In the text.
    end: int
    tokens: list[int]


@dataclass
class Window:
    """The part of a text that the model reads at once."""

    request: TaggingRequest
    inputs: dict[str, list[int]]
    kept: slice  # The positions that no other window sees with more text around them.
    kind = None

    @property
    def length(self) -> int:
        return len(self.inputs["input_ids"])


@dataclass
class Tokenized:
    request: TaggingRequest
    spans: list[Span]  # Of each token of the text.
    first_index: int  # The number of special tokens in front, such as `[CLS]`.
    words: list[Word]
    windows: list[Window]


@dataclass
class Entity:
    group: str
    start: int
    end: int
    scores: list[float]
    is_closed: bool = False


class Tagger:
    """Runs a token classifier. `batch_size` windows go through the model together."""

    def __init__(self, stack: Stack, batch_size: int) -> None:
        fit_tokenizer(stack.tokenizer, stack.model)
        self.model, self.tokenizer, self.batch_size = stack.model, stack.tokenizer, batch_size
        self.tokenizer.split_special_tokens = True  # So that `[SEP]` in a text is only text.
        self.labels = [self.model.config.id2label[index] for index in range(self.model.config.num_labels)]
        self._room = self.tokenizer.model_max_length - self.tokenizer.num_special_tokens_to_add()

    def prepare(self, request: TaggingRequest) -> TaggingRequest:
        """Check an item, or refuse it."""
        self._require_known_labels(request)
        self._stride(request.stride)
        return request

    def answer(self, items: list[TaggingRequest]) -> list[list[dict[str, Any]]]:
        """For each item its entities, in the text's order. Each `word` is `text[start:end]`."""
        return [reply for group in _groups(items) for reply in self._answer_together(group)]

    def _tokenize(self, request: TaggingRequest) -> Tokenized:
        stride = self._stride(request.stride)
        encoded, spans = self._encode(request.text)
        if not spans:  # The tokenizer drops some characters, and the text has no others.
            return Tokenized(request, [], 0, [], [])
        head = encoded.pop("special_tokens_mask").index(0)
        words = _words(request.text, spans)
        windows = []
        for read, kept in _window_ranges([word.tokens[0] for word in words], len(spans), self._room, stride):
            inputs = {
                name: row[:head] + row[head + read.start : head + read.stop] + row[head + len(spans) :]
                for name, row in encoded.items()
            }
            shift = head - read.start
            windows.append(Window(request, inputs, slice(kept.start + shift, kept.stop + shift)))
        return Tokenized(request, spans, head, words, windows)

    def _answer_together(self, requests: list[TaggingRequest]) -> list[list[dict[str, Any]]]:
        require_time_for_any(requests, "Reading the text")
        items = [self._tokenize(request) for request in requests]
        windows = [window for item in items for window in item.windows]
        scores = iter(in_batches(windows, self._run, self.batch_size))
        return [self._reply(item, [next(scores) for _ in item.windows]) for item in items]

    def _require_known_labels(self, request: TaggingRequest) -> None:
        known = {OUTSIDE, *(_split(label)[1] for label in self.labels)}
        if request.aggregation_strategy == "none":
            known.update(self.labels)
        for label in request.ignore_labels:
            if label not in known:
                problem = f"ignore_labels holds {show(label)}, but the labels are {sorted(known)}."
                raise Refusal(problem, "Send only those.", kind="bad-value")

    def _stride(self, asked: int | None) -> int:
        limit = self.tokenizer.model_max_length
        if asked is None:
            return limit // 4
        if asked > limit // 2:
            raise Refusal(f"stride is {asked}, but must be at most {limit // 2}, half a window.", "Lower it.")
        return asked

    def _encode(self, text: str) -> tuple[dict[str, list[int]], list[Span]]:
        """The model's inputs for the whole text, and where in it each token is."""
        options = {"return_special_tokens_mask": True, "verbose": False}
        if not self.tokenizer.is_fast:
            tokens, spans = _locate_tokens(self.tokenizer, text)
            ids = self.tokenizer.convert_tokens_to_ids(tokens)
            return dict(self.tokenizer.prepare_for_model(ids, **options)), spans
        encoded = dict(self.tokenizer(text, return_offsets_mapping=True, **options))
        marked = zip(encoded.pop("offset_mapping"), encoded["special_tokens_mask"], strict=True)
        return encoded, [span for span, is_special in marked if not is_special]

    @torch.inference_mode()
    def _run(self, windows: list[Window]) -> list[np.ndarray]:
        require_time_for_any((window.request for window in windows), "Running the model")
        batch = self.tokenizer.pad([window.inputs for window in windows], padding_side="right", return_tensors="pt")
        scores = self.model(**batch.to(self.model.device)).logits.float().softmax(-1).cpu().numpy()
        return [rows[window.kept] for window, rows in zip(windows, scores, strict=True)]

    def _reply(self, item: Tokenized, by_window: list[np.ndarray]) -> list[dict[str, Any]]:
        if not by_window:
            return []
        scores = np.concatenate(by_window)  # A row a token, and a column a label.
        if item.request.aggregation_strategy == "none":
            return self._tokens(item, scores)
        return [
            {"entity_group": each.group, **_found(item.request.text, each.start, each.end, each.scores)}
            for each in self._entities(item, scores)
            if each.group not in item.request.ignore_labels
        ]

    def _tokens(self, item: Tokenized, scores: np.ndarray) -> list[dict[str, Any]]:
        text, found = item.request.text, []
        for index, (span, row) in enumerate(zip(item.spans, scores, strict=True), item.first_index):
            label = self.labels[row.argmax()]
            if {label, _split(label)[1]}.isdisjoint(item.request.ignore_labels):
                found.append({"entity": label, "index": index, **_found(text, *_trim(text, span), [row.max()])})
        return found

    def _entities(self, item: Tokenized, scores: np.ndarray) -> list[Entity]:
        entities: list[Entity] = []
        for word in item.words:
            label, word_scores = self._label(scores[word.tokens], item.request.aggregation_strategy)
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


def _groups(requests: list[TaggingRequest]) -> Iterator[list[TaggingRequest]]:
    group: list[TaggingRequest] = []
    characters = 0
    for request in requests:
        if group and characters + len(request.text) > CHARS_AT_ONCE:
            yield group
            group, characters = [], 0
        group.append(request)
        characters += len(request.text)
    if group:
        yield group


def _split(label: str) -> tuple[str | None, str]:
    """Its place in an entity, and its group: `B-PER` gives `B` and `PER`."""
    return LABEL.match(label).groups()


def _found(text: str, start: int, end: int, scores: list[float]) -> dict[str, Any]:
    return {"score": statistics.fmean(scores), "word": text[start:end], "start": start, "end": end}


def _trim(text: str, span: Span) -> Span:
    """Some tokenizers count the space before a word as part of it."""
    start, end = span
    return end - len(text[start:end].lstrip()), end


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


def _locate_tokens(tokenizer: Any, text: str) -> tuple[list[str], list[Span]]:
    """A tokenizer written in Python gives no offsets. So it gets one word at a time, as it does in training."""
    tokens, spans = [], []
    for word in LETTERS_OR_SIGN.finditer(text):
        cursor = word.start()
        for token in tokenizer.tokenize(word[0]):
            letters = token.removesuffix("</w>").strip("#@▁")
            start = cursor
            if text[cursor : cursor + len(letters)].lower() == letters.lower():
                cursor = min(cursor + len(letters), word.end())
            tokens.append(token)
            # One that is spelt otherwise, such as the unknown token, stands for the rest of the word.
            spans.append((start, cursor) if start < cursor else (min(start, word.end() - 1), word.end()))
    return tokens, spans


def _window_ranges(word_starts: list[int], count: int, room: int, stride: int) -> list[tuple[range, range]]:
    """For each window, the tokens that it reads and those that it labels. Two that overlap meet in the middle."""

    def at_word(token: int, least: int) -> int:
        """The start of the token's word, unless that is too far back."""
        index = bisect.bisect_right(word_starts, token) - 1
        if index >= 0 and word_starts[index] >= least:
            return word_starts[index]
        return token

    slack = room // 8
    reads, start = [], 0
    while start + room < count:
        stop = at_word(start + room, start + room - slack)
        reads.append(range(start, stop))
        start = max(at_word(stop - stride, stop - stride - slack), start + 1)
    reads.append(range(start, count))
    joins = [(later.start + earlier.stop) // 2 for earlier, later in itertools.pairwise(reads)]
    kept = [range(*ends) for ends in itertools.pairwise([0, *joins, count])]
    return list(zip(reads, kept, strict=True))
