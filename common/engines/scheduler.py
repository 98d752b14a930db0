"""The one decode loop. A job joins at any step, and leaves at the step that ends it."""

import logging
import queue
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from .. import machine
from ..generation.job import Completion, Job
from ..generation.row import Row
from ..generation.token_rules import TokenRules
from ..meter import Meter
from .engine import Engine
from .writing import Unwanted, Writing

log = logging.getLogger("handlerkit")


class Scheduler:
    """Any thread may submit. One thread of its own runs the engine, the samplers and the jobs' callbacks.

    Jobs are admitted in order of arrival, for as long as their number times the longest of them stays within
    `max_batch_tokens`, since engines pad to the longest. A job that is over the budget by itself runs alone.
    """

    def __init__(self, engine: Engine, ends: Collection[int], rules: TokenRules, max_batch_tokens: int) -> None:
        self.engine, self.ends, self.rules = engine, ends, rules
        self.max_batch_tokens = max_batch_tokens
        self.meter = Meter()
        self._arrivals: queue.SimpleQueue[list[Writing]] = queue.SimpleQueue()
        self._waiting: deque[Writing] = deque()
        self._running: list[Writing] = []
        self._thread = ThreadPoolExecutor(1, "scheduler")

    def submit(self, job: Job) -> Writing:
        (writing,) = self._enqueue([job])
        self._thread.submit(self._work)
        return writing

    def generate(self, jobs: Sequence[Job]) -> list[Completion]:
        """Write the jobs beside whatever else is being written, and return their completions in order."""
        writings = self._enqueue(jobs)
        self._thread.submit(self._work)
        try:
            return [writing.result() for writing in writings]
        finally:
            for writing in writings:  # If one failed, nobody waits for the others.
                writing.cancel()

    def drain(self, jobs: Sequence[Job]) -> list[Completion]:
        """`generate` on the caller's thread, with its autocast and its Ctrl-C. Only for a scheduler not shared."""
        writings = self._enqueue(jobs)
        self._work()
        return [writing.result() for writing in writings]

    def _enqueue(self, jobs: Sequence[Job]) -> list[Writing]:
        writings = []
        for job in jobs:
            history = list(self.rules.start) or job.prompt_ids
            writings.append(Writing(Row(job, self.ends, history, self.rules)))
        self._arrivals.put(sorted(writings, key=lambda each: each.prompt.most_tokens))  # Like lengths pad less.
        return writings

    @torch.inference_mode()
    def _work(self) -> None:
        try:
            while self._gather():
                while self._waiting and self._fits(self._waiting[0]):
                    self._admit(self._waiting.popleft())
                if self._running:
                    self._step()
        except Exception as error:  # The engine could not even release a job. No caller may be left waiting.
            self.meter.failure = f"The engine failed with {type(error).__name__}."
            for writing in [*self._running, *self._waiting]:
                writing.end(error)
            self._running, self._waiting = [], deque()

    def _gather(self) -> bool:
        """Take in the new jobs, and end those that nobody waits for. False when there is nothing left to do."""
        while not self._arrivals.empty():
            self._waiting += self._arrivals.get()
        for writing in list(self._running):
            if writing.is_over():
                self._release(writing)
        queued, self._waiting = self._waiting, deque()
        for writing in queued:
            if writing.is_over():
                writing.leave_queue()
                writing.end()
            else:
                self._waiting.append(writing)
        self._count()
        return bool(self._waiting or self._running)

    def _fits(self, writing: Writing) -> bool:
        if not self._running:
            return True
        together = [*self._running, writing]
        if any(each.runs_alone for each in together) or not self.engine.has_room():
            return False
        longest = max(each.prompt.most_tokens for each in together)
        return len(together) * longest <= self.max_batch_tokens

    def _admit(self, writing: Writing) -> None:
        writing.leave_queue()
        try:
            writing.prompt.check()
            with self._busy():
                scores = self.engine.admit(writing.prompt)
        except Unwanted:
            writing.end()
            return
        except Exception as error:
            writing.end(error)
            return
        self._running.append(writing)
        if writing.runs_alone:
            self._catch_up(writing, scores)
            return
        self.meter.prompt_tokens += len(writing.prompt.ids)
        if scores is not None:
            self._advance(writing, scores)

    def _step(self) -> None:
        tokens = {writing.prompt: writing.row.history[-1] for writing in self._running}
        try:
            with self._busy():
                scores = self.engine.step(tokens)
        except Exception as error:
            self._isolate(error)
            return
        for writing in list(self._running):
            self._advance(writing, scores[writing.prompt])

    def _advance(self, writing: Writing, scores: torch.Tensor) -> None:
        try:
            writing.advance(scores)
        except Exception as error:
            self._release(writing, error)
            return
        self.meter.written_tokens += 1
        if writing.is_over():
            self._release(writing)

    def _release(self, writing: Writing, error: Exception | None = None) -> None:
        self.engine.release(writing.prompt)
        self._running.remove(writing)
        self._count()
        writing.end(error)

    def _isolate(self, error: Exception) -> None:
        """A step that fails does not say whose fault it was, so each of its jobs goes on alone."""
        if len(self._running) == 1:
            self._release(self._running[0], error)
            return
        log.warning("A step of %d jobs failed with %s, so they go on one by one.", len(self._running), type(error))
        for writing in self._running:
            self.engine.release(writing.prompt)
            writing.runs_alone = True
        self._waiting.extendleft(reversed(self._running))
        self._running = []

    def _catch_up(self, writing: Writing, first_scores: torch.Tensor | None) -> None:
        """Rebuild the cache of a job that was admitted again, up to the token that its next step appends."""
        row = writing.row
        if first_scores is None:
            appended = row.history[:-1]
        else:
            appended = row.ids[:-1]
        try:
            for token in appended:
                writing.prompt.check()
                with self._busy():
                    self.engine.step({writing.prompt: token})
        except Unwanted:
            self._release(writing)
        except Exception as error:
            self._release(writing, error)

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._count()
        self.meter.busy_since = time.monotonic()
        try:
            yield
        except RuntimeError:
            self.meter.failure = self.meter.failure or machine.gpu_failure()
            raise
        finally:
            self.meter.busy_since = None

    def _count(self) -> None:
        self.meter.waiting, self.meter.running = len(self._waiting), len(self._running)
