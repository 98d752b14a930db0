"""Runs a model with a head on windows: a text or a pair, or as much of a long one as the model reads at once."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
import torch

from ..allowance import Allowance
from ..env import EncoderSettings
from ..literal import SLICE_CHARS, clip, control_token_ids
from ..one_pass import Turns, fit_tokenizer, tokens_per_pass
from ..request import Request
from ..stack import Stack
from .encoders import convert_encoder

CHARS_AT_ONCE = 1_000_000  # Of long texts, in all threads. A tokenizer takes some hundreds of bytes for each.
TOKENS_AT_ONCE = 32_768  # Of a batch. Its later items are not tokenised until these are answered.
SIGN = r"\S[\p{M}\u200d]*"  # Not `\X`, whose cost grows with the square of a run of flags.
LETTERS_OR_SIGN = regex.compile(rf"[\w\xad]+|{SIGN}")

Span = tuple[int, int]


@dataclass
class Tokens:
    """A text's, in arrays with a row for each."""

    ids: np.ndarray
    spans: np.ndarray  # Its start and end in the text.
    words: np.ndarray  # The number of its word, as the tokenizer splits them.


class Frame:
    """The special tokens and type ids that a tokenizer puts around `count` texts, as a sample shows them."""

    def __init__(self, tokenizer: Any, count: int) -> None:
        self._sample = dict(tokenizer(*["a"] * count, return_special_tokens_mask=True))
        self._is_special = np.array(self._sample.pop("special_tokens_mask"))
        self._slots = [places[0] for places in np.split(np.flatnonzero(self._is_special == 0), count)]
        self.size = int(self._is_special.sum())

    def place(self, texts: Sequence[np.ndarray], index: int) -> slice:
        """The positions of one of the texts."""
        start = int(self._is_special[: self._slots[index]].sum()) + sum(map(len, texts[:index]))
        return slice(start, start + len(texts[index]))

    def fill(self, texts: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        repeats = self._is_special.copy()
        repeats[self._slots] = [len(text) for text in texts]
        inputs = {name: np.repeat(row, repeats) for name, row in self._sample.items()}
        for index, text in enumerate(texts):
            inputs["input_ids"][self.place(texts, index)] = text
        return inputs


@dataclass
class Window:
    """What the model reads at once."""

    request: Request
    frame: Frame
    texts: Sequence[np.ndarray]  # The token ids of each.
    kind = None

    @property
    def length(self) -> int:
        return self.frame.size + sum(map(len, self.texts))

    def place(self, index: int) -> slice:
        return self.frame.place(self.texts, index)

    def inputs(self) -> dict[str, np.ndarray]:
        return self.frame.fill(self.texts)


@dataclass
class Reading:
    """One item's windows, and what makes its reply from the logits of each."""

    windows: list[Window]
    reply: Callable[[list[np.ndarray]], Any]


class WindowRunner:
    """Several threads may use it at once. So the tokenizer never cuts or pads, which are settings that they share."""

    def __init__(self, stack: Stack, settings: EncoderSettings) -> None:
        self.model, self.tokenizer = stack.model, stack.tokenizer
        fit_tokenizer(self.tokenizer, self.model)
        self.tokenizer.split_special_tokens = True  # So that `[SEP]` in a text is only text.
        self.model.config.use_cache = False
        convert_encoder(stack, settings)
        self.limit: int = self.tokenizer.model_max_length
        self.single, self.pair = Frame(self.tokenizer, 1), Frame(self.tokenizer, 2)
        self._controls = list(control_token_ids(self.tokenizer))
        # XLNet's head reads the last position. In other models, padding on the left would shift the positions.
        self._pads_left = getattr(self.model.config, "summary_type", None) == "last"
        self._tokenizing = Allowance(CHARS_AT_ONCE)
        self._turns = Turns(self._run, tokens_per_pass(self.model), settings.batch_size)

    def encode(self, request: Request, text: str) -> np.ndarray:
        """The text's token ids, with none added."""
        with self._turn_to_tokenize(request, text):
            return self._literal(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_part(self, request: Request, text: str, *, from_end: bool = False) -> tuple[np.ndarray, bool]:
        """The same for a text that must fit one window, less what is far past that. And whether they are all."""
        part = clip(self.tokenizer, text, self.limit, from_end=from_end)
        return self.encode(request, part), len(part) == len(text)

    def locate(self, request: Request, text: str) -> Tokens:
        with self._turn_to_tokenize(request, text):
            locate = _locate_by_offsets if self.tokenizer.is_fast else _locate_by_words
            ids, spans, words = locate(self.tokenizer, text)
            return Tokens(self._literal(ids), np.array(spans, np.int32), np.array(words, np.int32))

    def answer(self, readings: Iterable[Reading]) -> list[Any]:
        """The replies, in order. Give it an iterator, and a large batch is in memory only a part at a time."""
        replies: list[Any] = []
        group: list[Reading] = []
        tokens = 0
        for reading in readings:
            group.append(reading)
            tokens += sum(window.length for window in reading.windows)
            if tokens >= TOKENS_AT_ONCE:
                replies += self._answer_together(group)
                group, tokens = [], 0
        return replies + self._answer_together(group)

    def _turn_to_tokenize(self, request: Request, text: str) -> Any:
        request.require_time("Reading the text")
        share = len(text) if len(text) > SLICE_CHARS else 0  # A short text never waits.
        return self._tokenizing.take(share, lambda: request.require_time("Reading the text"))

    def _literal(self, ids: list[int]) -> np.ndarray:
        """To some tokenizers, such as XLM-R's, `</s>` is an ordinary piece too."""
        array = np.array(ids, np.int32)
        if self.tokenizer.unk_token_id is not None:
            array[np.isin(array, self._controls)] = self.tokenizer.unk_token_id
        return array

    def _answer_together(self, readings: list[Reading]) -> list[Any]:
        logits = iter(self._turns.answer([window for reading in readings for window in reading.windows]))
        return [reading.reply([next(logits) for _ in reading.windows]) for reading in readings]

    @torch.inference_mode()
    def _run(self, windows: list[Window]) -> list[np.ndarray]:
        """Each window's logits. A head on tokens gives a row for each, and one for answers its start and end."""
        width = max(window.length for window in windows)
        places = [slice(width - each.length, width) if self._pads_left else slice(each.length) for each in windows]
        output = self.model(**self._padded(windows, places, width))
        if hasattr(output, "start_logits"):
            logits = torch.stack([output.start_logits, output.end_logits], -1)
        else:
            logits = output.logits
        rows = logits.float().cpu().numpy()
        if rows.ndim == 2:
            return list(rows)
        return [row[place] for row, place in zip(rows, places, strict=True)]

    def _padded(self, windows: list[Window], places: list[slice], width: int) -> dict[str, torch.Tensor]:
        inputs = [window.inputs() for window in windows]
        batch = {}
        for name in inputs[0]:
            padding = self.tokenizer.pad_token_id if name == "input_ids" else 0
            rows = np.full((len(windows), width), padding, np.int64)
            for row, place, each in zip(rows, places, inputs, strict=True):
                row[place] = each[name]
            batch[name] = torch.from_numpy(rows).to(self.model.device)
        return batch


def slide(count: int, room: int, overlap: int, words: np.ndarray | None = None) -> list[slice]:
    """Windows of up to `room` over `count` tokens. Given each token's word, they begin and end between words."""

    def at_word(token: int) -> int:
        """The start of the token's word, unless that is too far back."""
        if words is None:
            return token
        start = int(words.searchsorted(words[token]))
        return start if token - start <= room // 8 else token

    parts, start = [], 0
    while start + room < count:
        stop = at_word(start + room)
        parts.append(slice(start, stop))
        start = max(at_word(max(stop - overlap, 0)), start + 1)
    return [*parts, slice(start, count)]


def central(parts: list[slice]) -> list[slice]:
    """Within each window, the tokens that no other sees with more text around them."""
    joins = [(later.start + earlier.stop) // 2 for earlier, later in itertools.pairwise(parts)]
    bounds = itertools.pairwise([0, *joins, parts[-1].stop])
    return [slice(start - part.start, stop - part.start) for part, (start, stop) in zip(parts, bounds, strict=True)]


def cut(ids: np.ndarray, most: int, *, from_end: bool = False) -> np.ndarray:
    """The first `most`, or the last."""
    return ids[max(len(ids) - most, 0) :] if from_end else ids[:most]


def trim(text: str, start: int, end: int) -> Span:
    """Some tokenizers count the space before a word as part of it."""
    return end - len(text[start:end].lstrip()), end


def softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _locate_by_offsets(tokenizer: Any, text: str) -> tuple[list[int], list[Span], list[int]]:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], encoded["offset_mapping"], encoded.word_ids()


def _locate_by_words(tokenizer: Any, text: str) -> tuple[list[int], list[Span], list[int]]:
    """A tokenizer written in Python gives no offsets. So it gets one word at a time, as it does in training."""
    tokens, spans, words = [], [], []
    for number, word in enumerate(LETTERS_OR_SIGN.finditer(text)):
        cursor = word.start()
        for token in tokenizer.tokenize(word[0]):
            letters = token.removesuffix("</w>").strip("#@▁")
            start = cursor
            if text[cursor : cursor + len(letters)].lower() == letters.lower():
                cursor = min(cursor + len(letters), word.end())
            tokens.append(token)
            words.append(number)
            # One that is spelt otherwise, such as the unknown token, stands for the rest of the word.
            spans.append((start, cursor) if start < cursor else (min(start, word.end() - 1), word.end()))
    return tokenizer.convert_tokens_to_ids(tokens), spans, words
