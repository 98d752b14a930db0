"""A job from its submission to its end: the one object that its caller and the scheduler's thread share."""

import queue
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass

import torch

from ..generation.job import Completion
from ..generation.row import Row
from .engine import Prompt


class Unwanted(Exception):
    """Leaves a prompt half read, since its job was cancelled or has run out of time."""


@dataclass(frozen=True)
class Written:
    token: int
    logprob: float | None  # With `Job.logprobs`.
    is_end: bool  # An end-of-text token, which the completion leaves out.


class Writing:
    """Iterate over it for the tokens as they come. They wait for a slow reader, and the scheduler does not."""

    def __init__(self, row: Row) -> None:
        job = row.job
        self.row = row
        self.prompt = Prompt(job.prompt_ids, job.most_tokens, job.media, job.adapters, self._require_wanted)
        self.prompt.cache_scope = job.request.cache_scope
        self.runs_alone = False  # It was in a step that failed.
        self._submitted = time.monotonic()
        self._cancelled = False
        self._tokens: queue.SimpleQueue[Written | None] = queue.SimpleQueue()
        self._outcome: Future[Completion] = Future()

    def __iter__(self) -> Iterator[Written]:
        yield from iter(self._tokens.get, None)
        self.result()  # Raises what the job failed with.

    def result(self) -> Completion:
        """Wait for the end."""
        return self._outcome.result()

    def cancel(self) -> None:
        """End the job within a step. It does nothing to one that has ended."""
        self._cancelled = True

    # The rest is for the scheduler.

    def is_over(self) -> bool:
        return self._cancelled or self.row.finish_reason is not None or self.row.out_of_time()

    def leave_queue(self) -> None:
        progress = self.row.job.request.progress
        progress.queued_seconds = max(progress.queued_seconds, time.monotonic() - self._submitted)

    def advance(self, scores: torch.Tensor) -> None:
        row = self.row
        written, chosen = len(row.ids), len(row.choices)
        token = row.advance(scores)
        logprob = None
        if len(row.choices) > chosen:
            logprob = row.choices[-1].logprob
        self._tokens.put(Written(token, logprob, is_end=len(row.ids) == written))

    def end(self, error: Exception | None = None) -> None:
        if error:
            self._outcome.set_exception(error)
        elif self.row.finish_reason:
            self._outcome.set_result(self.row.completion())
        else:
            self._outcome.set_exception(CancelledError())
        self._tokens.put(None)
        del self.prompt  # It refers back to this object, and a cycle would keep the job's media until a collection.

    def _require_wanted(self) -> None:
        if self.is_over():
            raise Unwanted
