"""A job from its submission to its end: the one object that its caller, the scheduler and the engine share."""

import functools
import queue
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass

import torch

from ..errors import Refusal
from ..generation import sampling
from .drafts import MOST_TOKENS, Drafter
from .engine import MOST_SCORED, Engine, Prompt, ScoringEngine, Unsupported
from .job import Completion, FinishReason, Job
from .sampler import Sampler
from .token_rules import TokenRules


class Unwanted(Exception):
    """Interrupts the prefill of a job that was cancelled or has run out of time."""


@dataclass(frozen=True)
class Written:
    token: int
    text: str  # What it adds to the reply, with `Job.detokenizer`.
    choice: sampling.Choice | None  # With `Job.logprobs`.
    reasoning: str = ""

    @property
    def logprob(self) -> float | None:
        return self.choice.logprob if self.choice else None


class Sequence(Prompt):
    """Iterate over it for the tokens as they come. They are buffered, so a slow reader never stalls the batch."""

    def __init__(self, job: Job, ends: Collection[int], rules: TokenRules, turn: object = None) -> None:
        scope = job.request.cache_scope if job.prompt_logprobs is None else None  # Cached tokens have no scores.
        super().__init__(job.prompt_ids, job.most_tokens, job.media, job.adapters, scope)
        self.job = job
        self.turn = turn  # The same for the jobs of one request.
        self.output: list[int] = []
        self.history = list(rules.start or job.prompt_ids)  # All that the decoder has read or written.
        self.finish_reason: FinishReason | None = None
        self.runs_alone = False  # It was in a step that failed.
        self.has_cache = False  # The engine holds one, which must be released.
        self.cached = 0  # The tokens of `history` that the KV cache holds.
        self.unread = 0  # The tokens after those that are yet to be appended in chunks.
        self._ends = ends
        self._sampler = Sampler(job, ends, rules)
        self._drafter: Drafter | None = None
        self._detokenizer = job.detokenizer() if job.detokenizer else None
        self._choices: list[sampling.Choice] = []
        self._prompt_choices: list[sampling.Choice] = []
        self._has_left_queue = False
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
            self.finish_reason = "time_limit"
            self.job.note_time_limit()
        return self._cancelled or self.finish_reason is not None

    def leave_queue(self) -> bool:
        """False if it has left before, and was preempted."""
        if self._has_left_queue:
            return False
        self._has_left_queue = True
        progress = self.job.request.progress
        progress.queued_seconds = max(progress.queued_seconds, time.monotonic() - self._submitted)
        return True

    def opened(self, restored: int, *, replay: bool) -> None:
        """After a preemption, the output is appended in chunks too if `replay` is set, and otherwise by steps."""
        self.has_cache, self.cached = True, restored
        self.unread = len(self.history if replay else self.ids) - restored
        self._drafter = Drafter(self.history, len(self.ids))

    def admitted(self, *, is_scored: bool) -> None:
        """The engine has read the prompt whole, except the last token if it gave no scores."""
        self.has_cache, self.unread, self._drafter = True, 0, None
        self.cached = len(self.history) - len(self.output)
        if not is_scored:
            self.cached -= 1

    def score_whole(self, engine: Engine) -> None:
        """The log-probabilities of a prompt that is not read in chunks, if they are wanted."""
        if self.job.prompt_logprobs is None:
            return
        if isinstance(engine, ScoringEngine):
            with suppress(Unsupported):
                self._prompt_choices.clear()  # Of a try before a preemption.
                engine.score(self, lambda scores: self._record(self.ids[1:], scores))
                return
        problem = "This model's engine cannot give the log-probabilities of this prompt."
        raise Refusal(problem, "Leave out echo, or decoder_input_details.", kind="unsupported")

    def next_chunk(self, size: int) -> tuple[list[int], int]:
        """The ids, and how many need scores. A chunk's end does not depend on the load, so neither does rounding."""
        scores_all = self.job.prompt_logprobs is not None
        if scores_all:
            size = min(size, MOST_SCORED)
        count = size - self.cached % size
        is_last = count >= self.unread - 1  # One token alone would run as a decode step, which rounds differently.
        if is_last:
            count = self.unread
        chunk = self.history[self.cached : self.cached + count]
        return chunk, count if scores_all else int(is_last)

    def read(self, chunk: list[int], scores: torch.Tensor) -> None:
        start = self.cached
        self.cached += len(chunk)
        self.unread -= len(chunk)
        if self.job.prompt_logprobs is None or start < len(self._prompt_choices):
            return
        self._record(self.ids[start + 1 : self.cached + 1], scores)

    def _record(self, tokens: list[int], scores: Iterable[torch.Tensor]) -> None:
        assert self.job.prompt_logprobs is not None
        for token, row in zip(tokens, scores, strict=False):
            self._prompt_choices.append(sampling.Choice.of(token, row.log_softmax(-1), self.job.prompt_logprobs))

    def draft(self, batch_size: int) -> list[int]:
        """Tokens that are likely to come next: what the grammar forces, else what the sequence's own text suggests."""
        if self._drafter is None or self.cached < len(self.history) - 1:
            return []
        forced = self.job.format.forced(self.output) if self.job.format else []
        room = self.job.request.max_new_tokens - len(self.output) - 1
        return (forced or self._drafter.draft(batch_size))[: min(room, MOST_TOKENS)]

    def advance(self, scores: torch.Tensor) -> int:
        """Choose the next token from its scores, and turn it into text. Returns how many tokens were chosen."""
        job = self.job
        job.request.progress.has_begun = True
        if not job.request.max_new_tokens:  # Only the prompt's scores were wanted.
            self.finish_reason = "length"
            return 0
        token, choice = self._choose(scores)
        if token in self._ends and (job.format or not job.ignore_eos):
            self.finish_reason = "stop"
            self._written.put(Written(token, "", choice))
            return 1

        self.output.append(token)
        self.history.append(token)
        text, reasoning = "", ""
        if self._detokenizer:
            text, reasoning = self._detokenizer.add(token), self._detokenizer.thought
        self.finish_reason = self._reason_to_finish()
        self._written.put(Written(token, text, choice, reasoning))
        return 1

    def end(self, error: Exception | None = None) -> None:
        if error and not isinstance(error, Unwanted):
            self._ended.set_exception(error)
        elif self.finish_reason:
            self._ended.set_result(None)
        else:
            self._ended.set_exception(CancelledError())
        self._written.put(None)

    def _choose(self, scores: torch.Tensor) -> tuple[int, sampling.Choice | None]:
        if self.job.logprobs is None:
            return self._sampler.sample(scores, self.history, self.output), None
        logprobs = scores.float().log_softmax(-1)  # First, since sampling changes the scores.
        token = self._sampler.sample(scores, self.history, self.output)
        choice = sampling.Choice.of(token, logprobs, self.job.logprobs)
        self._choices.append(choice)
        return token, choice

    def _reason_to_finish(self) -> FinishReason | None:
        if self._detokenizer and self._detokenizer.stopped:
            return "stop"
        if self.job.stop and self.job.stop(self.output):
            return "stop"
        if len(self.output) >= self.job.request.max_new_tokens:
            return "length"
        return None

    @functools.cached_property
    def _completion(self) -> Completion:
        completion = Completion(self.output, self.finish_reason or "length", len(self.ids), self._choices)
        completion.prompt_choices = self._prompt_choices
        if self._detokenizer:
            completion.text = self._detokenizer.finish(is_cut=self.finish_reason != "stop")
            completion.parts = self._detokenizer.parts()
            if self._detokenizer.stopped:
                completion.finish_reason, completion.at_stop_string = "stop", True
        return completion
