"""A job from its submission to its end: the one object that its caller, the scheduler and the engine share."""

import functools
import queue
import time
from collections.abc import Collection, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass

import torch

from ..errors import Refusal
from ..generation import sampling
from .engine import Prompt
from .job import Completion, FinishReason, Job
from .token_rules import TokenRules


class Unwanted(Exception):
    """Interrupts the prefill of a job that was cancelled or has run out of time."""


@dataclass(frozen=True)
class Written:
    token: int
    text: str  # What it adds to the reply, with `Job.detokenizer`.
    logprob: float | None  # With `Job.logprobs`.


class Sequence(Prompt):
    """Iterate over it for the tokens as they come. They are buffered, so a slow reader never stalls the batch."""

    def __init__(self, job: Job, ends: Collection[int], rules: TokenRules) -> None:
        super().__init__(job.prompt_ids, job.most_tokens, job.media, job.adapters, job.request.cache_scope)
        self.job = job
        self.output: list[int] = []
        self.history = list(rules.start or job.prompt_ids)  # All that the decoder has read or written.
        self.finish_reason: FinishReason | None = None
        self.runs_alone = False  # It was in a step that failed.
        self._ends, self._rules = ends, rules
        self._detokenizer = job.detokenizer() if job.detokenizer else None
        self._choices: list[sampling.Choice] = []
        self._generator: torch.Generator | None = None
        self._submitted = time.monotonic()
        self._cancelled = False
        self._written: queue.SimpleQueue[Written | None] = queue.SimpleQueue()
        self._ended: Future[None] = Future()

    def __iter__(self) -> Iterator[Written]:
        yield from iter(self._written.get, None)
        self._ended.result()  # Raises what the job failed with.

    def result(self) -> Completion:
        """Wait for the end."""
        self._ended.result()
        return self._completion

    def cancel(self) -> None:
        """End the job within a step. It does nothing to one that has ended."""
        self._cancelled = True

    # The rest is for the scheduler and the engine.

    def check(self) -> None:
        if self.is_over():
            raise Unwanted

    def is_over(self) -> bool:
        if not self._cancelled and not self.finish_reason and time.monotonic() > self.job.request.deadline:
            self._time_out()
        return self._cancelled or self.finish_reason is not None

    def leave_queue(self) -> None:
        progress = self.job.request.progress
        progress.queued_seconds = max(progress.queued_seconds, time.monotonic() - self._submitted)

    def advance(self, scores: torch.Tensor) -> int:
        """Choose the next token from its scores, which are changed in place, and turn it into text."""
        token, logprob = self._choose(scores)
        self.job.request.progress.has_begun = True
        if token in self._ends:
            self.finish_reason = "stop"
            self._written.put(Written(token, "", logprob))
            return token

        self.output.append(token)
        self.history.append(token)
        text = self._detokenizer.add(token) if self._detokenizer else ""
        self.finish_reason = self._reason_to_finish()
        self._written.put(Written(token, text, logprob))
        return token

    def end(self, error: Exception | None = None) -> None:
        if error and not isinstance(error, Unwanted):
            self._ended.set_exception(error)
        elif self.finish_reason:
            self._ended.set_result(None)
        else:
            self._ended.set_exception(CancelledError())
        self._written.put(None)

    def _choose(self, scores: torch.Tensor) -> tuple[int, float | None]:
        if self.job.logprobs is None:
            return self._sample(scores), None
        logprobs = scores.float().log_softmax(-1)  # First, since sampling changes the scores.
        choice = sampling.Choice.of(self._sample(scores), logprobs, self.job.logprobs)
        self._choices.append(choice)
        return choice.token, choice.logprob

    def _sample(self, scores: torch.Tensor) -> int:
        job, request = self.job, self.job.request
        sampling.penalize(scores, self.history, request.repetition_penalty)
        if job.no_repeat_ngram_size:
            sampling.ban(scores, sampling.repeating_tokens(self.history, job.no_repeat_ngram_size))
        self._rules.apply(scores, self.history, len(self.output))
        for mask in (job.format, job.constrain):
            if mask:
                mask(self.output, scores)
        if self._generator is None:
            self._generator = sampling.generator(scores.device, request.seed)
        token = sampling.pick(scores, request, self._generator, job.min_p, job.top_k)
        if token is None:
            problem = "The reply cannot go on, since its format and the bans on repeats rule out every token."
            raise Refusal(problem, "Loosen the format, or no_repeat_ngram_size.", kind="no-token")
        return token

    def _reason_to_finish(self) -> FinishReason | None:
        if self._detokenizer and self._detokenizer.stopped:
            return "stop"
        if self.job.stop and self.job.stop(self.output):
            return "stop"
        if len(self.output) >= self.job.request.max_new_tokens:
            return "length"
        return None

    def _time_out(self) -> None:
        self.finish_reason = "time_limit"
        request = self.job.request
        if not request.progress.timed_out:  # Several jobs may share a request.
            request.warnings.append("Generation was cut at the time limit (REQUEST_TIME_LIMIT).")
        request.progress.timed_out = True

    @functools.cached_property
    def _completion(self) -> Completion:
        completion = Completion(self.output, self.finish_reason or "length", len(self.ids), self._choices)
        if self._detokenizer:
            completion.text = self._detokenizer.finish()
            if self._detokenizer.stopped:
                completion.finish_reason, completion.at_stop_string = "stop", True
        return completion
