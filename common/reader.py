"""Finds the answer to a question in a context of any length, and gives it as the caller wrote it."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .engines.windows import Reading, Span, Tokens, Window, WindowRunner, slide, softmax, trim
from .env import EncoderSettings
from .errors import Refusal
from .reader_request import QuestionRequest
from .stack import Stack

__all__ = ["Question", "Reader"]

USUAL_WINDOW, USUAL_OVERLAP = 384, 128  # What readers are trained with.
NO_ANSWER = (0, 0)


@dataclass
class Question:
    request: QuestionRequest
    ids: np.ndarray
    room: int  # For the context, in each window.
    overlap: int


class Reader:
    """Runs an extractive question answering model. Several threads may use it at once."""

    def __init__(self, stack: Stack, settings: EncoderSettings) -> None:
        self._runner = WindowRunner(stack, settings)
        # A model that pads on the left, such as XLNet, is trained with the context before the question.
        self._context_index = 1 if stack.tokenizer.padding_side == "right" else 0
        self.answer([self.prepare(QuestionRequest(question="Who?", context="Me."))])  # Or the start stops.

    def prepare(self, request: QuestionRequest) -> Question:
        """Check an item, or refuse it."""
        limit = self._runner.limit
        width = request.max_seq_len or min(USUAL_WINDOW, limit)
        if width > limit:
            raise Refusal(f"max_seq_len is {width:,}, but the model reads {limit:,} tokens.", "Lower it.")
        ids, _ = self._runner.encode_part(request, request.question)
        ids = ids[: request.max_question_len]
        room = width - self._runner.pair.size
        most = room * 3 // 4  # Every window repeats the question.
        if len(ids) > most:
            problem = f"question has over {most:,} tokens, which leaves too little of a window of {width:,}."
            fix = f"Shorten it, or set max_question_len to {most} to have it cut."
            raise Refusal(problem, fix, kind="too-long")
        room -= len(ids)
        return Question(request, ids, room, _overlap(request.doc_stride, width, room))

    def answer(self, questions: list[Question]) -> list[Any]:
        """For each item `{answer, score, start, end}`, or with `top_k` a list of different ones, best first."""
        return self._runner.answer(map(self._read, questions))

    def _read(self, question: Question) -> Reading:
        request = question.request
        tokens = self._runner.locate(request, request.context)
        windows = {}  # By the number of its first token in the context.
        for part in slide(len(tokens.ids), question.room, question.overlap):
            texts = [question.ids]
            texts.insert(self._context_index, tokens.ids[part])
            windows[part.start] = Window(request, self._runner.pair, texts)
        return Reading(list(windows.values()), functools.partial(self._reply, request, tokens, windows))

    def _reply(
        self, request: QuestionRequest, tokens: Tokens, windows: dict[int, Window], logits: list[np.ndarray]
    ) -> Any:
        scores: dict[Span, float] = {}
        no_answer = 1.0  # The context has none only if no window has one.
        for (offset, window), rows in zip(windows.items(), logits, strict=True):
            request.require_time("Finding the answers")
            chances, none_here = self._chances(window, rows)
            no_answer = min(no_answer, none_here)
            for span, score in itertools.islice(_answers(request, tokens, offset, chances), request.top_k):
                scores[span] = max(score, scores.get(span, 0.0))
        if request.handle_impossible_answer or not scores:
            scores[NO_ANSWER] = no_answer
        answers = [
            {"answer": request.context[start:end], "score": score, "start": start, "end": end}
            for (start, end), score in sorted(scores.items(), key=lambda each: -each[1])[: request.top_k]
        ]
        return answers if request.top_k > 1 else answers[0]

    def _chances(self, window: Window, logits: np.ndarray) -> tuple[np.ndarray, float]:
        """That the answer starts and that it ends at each token of the context; and that the window has none."""
        context = logits[window.place(self._context_index)]
        null = logits[window.inputs()["input_ids"] == self._runner.tokenizer.cls_token_id][:1]
        if not len(context):  # The tokenizer drops some characters, and the context has no others.
            return context, 1.0
        chances = softmax(np.concatenate([context, null]), axis=0)
        return chances[: len(context)], chances[-1].prod().item() if len(null) else 0.0


def _overlap(asked: int | None, width: int, room: int) -> int:
    most = room * 7 // 8  # Or each token would be read very many times.
    if asked is None:
        return min(USUAL_OVERLAP, width // 2, most)
    if asked > most:
        problem = f"doc_stride is {asked:,}, but must be at most {most:,}: a window has {room:,} tokens of context."
        raise Refusal(problem, "Lower it, or raise max_seq_len.")
    return asked


def _answers(
    request: QuestionRequest, tokens: Tokens, offset: int, chances: np.ndarray
) -> Iterator[tuple[Span, float]]:
    """A window's different answers, best first. Its first token is number `offset` of the context."""
    count = len(chances)
    firsts, extents = np.indices((count, min(request.max_answer_len, count)))
    inside = firsts + extents < count
    firsts, lasts = firsts[inside], (firsts + extents)[inside]
    scores = chances[firsts, 0] * chances[lasts, 1]
    seen = set()
    for index in np.argsort(-scores, kind="stable"):
        span = _span(request, tokens, offset + firsts[index], offset + lasts[index])
        if span[0] < span[1] and span not in seen:
            seen.add(span)
            yield span, scores[index].item()


def _span(request: QuestionRequest, tokens: Tokens, first: int, last: int) -> Span:
    """Where in the context the tokens from `first` to `last` are."""
    if request.align_to_words:
        first = int(tokens.words.searchsorted(tokens.words[first]))
        last = int(tokens.words.searchsorted(tokens.words[last], "right")) - 1
    return trim(request.context, int(tokens.spans[first, 0]), int(tokens.spans[last, 1]))
