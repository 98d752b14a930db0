"""The one decode loop. A job joins at any step, and leaves at the step that ends it."""

import logging
import queue
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from .. import machine
from .engine import Engine, Prompt
from .job import Completion, Job
from .meter import Meter
from .sequence import Sequence
from .token_rules import TokenRules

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
        self._arrivals: queue.SimpleQueue[list[Sequence]] = queue.SimpleQueue()
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._thread = ThreadPoolExecutor(1, "scheduler")

    def submit(self, job: Job) -> Sequence:
        (sequence,) = self._enqueue([job])
        self._thread.submit(self._work)
        return sequence

    def generate(self, jobs: Iterable[Job]) -> list[Completion]:
        """Run the jobs in the shared batch, and return their completions in order."""
        sequences = self._enqueue(jobs)
        self._thread.submit(self._work)
        try:
            return [sequence.result() for sequence in sequences]
        finally:
            for sequence in sequences:  # If one failed, nobody waits for the others.
                sequence.cancel()

    def drain(self, jobs: Iterable[Job]) -> list[Completion]:
        """`generate` on the caller's thread, with its autocast and its Ctrl-C. Not for a shared scheduler."""
        sequences = self._enqueue(jobs)
        self._work()
        return [sequence.result() for sequence in sequences]

    def _enqueue(self, jobs: Iterable[Job]) -> list[Sequence]:
        sequences = [Sequence(job, self.ends, self.rules) for job in jobs]
        self._arrivals.put(sorted(sequences, key=lambda each: each.most_tokens))  # Similar lengths pad less.
        return sequences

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
            for sequence in [*self._running, *self._waiting]:
                sequence.end(error)
            self._running, self._waiting = [], deque()

    def _gather(self) -> bool:
        """Queue the new jobs, and end those that were cancelled or timed out. False when none is left."""
        while not self._arrivals.empty():
            self._waiting += self._arrivals.get()
        for sequence in list(self._running):
            if sequence.is_over():
                self._release(sequence)
        queued, self._waiting = self._waiting, deque()
        for sequence in queued:
            if sequence.is_over():
                sequence.leave_queue()
                sequence.end()
            else:
                self._waiting.append(sequence)
        self._count()
        return bool(self._waiting or self._running)

    def _fits(self, sequence: Sequence) -> bool:
        if not self._running:
            return True
        together = [*self._running, sequence]
        if any(each.runs_alone for each in together) or not self.engine.has_room():
            return False
        longest = max(each.most_tokens for each in together)
        return len(together) * longest <= self.max_batch_tokens

    def _admit(self, sequence: Sequence) -> None:
        sequence.leave_queue()
        try:
            sequence.check()
            with self._busy():
                scores = self.engine.admit(sequence)
        except Exception as error:
            sequence.end(error)
            return
        self._running.append(sequence)
        if sequence.runs_alone:
            self._catch_up(sequence, scores)
            return
        self.meter.prompt_tokens += len(sequence.ids)
        if scores is not None:
            self._advance(sequence, scores)

    def _step(self) -> None:
        tokens: dict[Prompt, int] = {sequence: sequence.history[-1] for sequence in self._running}
        try:
            with self._busy():
                scores = self.engine.step(tokens)
        except Exception as error:
            self._isolate(error)
            return
        for sequence in list(self._running):
            self._advance(sequence, scores[sequence])

    def _advance(self, sequence: Sequence, scores: torch.Tensor) -> None:
        try:
            sequence.advance(scores)
        except Exception as error:
            self._release(sequence, error)
            return
        self.meter.written_tokens += 1
        if sequence.is_over():
            self._release(sequence)

    def _release(self, sequence: Sequence, error: Exception | None = None) -> None:
        self.engine.release(sequence)
        self._running.remove(sequence)
        self._count()
        sequence.end(error)

    def _isolate(self, error: Exception) -> None:
        """A failed step does not say which job caused it, so each job of the batch is resumed alone."""
        if len(self._running) == 1:
            self._release(self._running[0], error)
            return
        log.warning("A step of %d jobs failed with %s, so they go on one by one.", len(self._running), type(error))
        for sequence in self._running:
            self.engine.release(sequence)
            sequence.runs_alone = True
        self._waiting.extendleft(reversed(self._running))
        self._running = []

    def _catch_up(self, sequence: Sequence, first_scores: torch.Tensor | None) -> None:
        """Rebuild a resumed job's KV cache by replaying its tokens, except the last, which the next step appends."""
        if first_scores is None:
            appended = sequence.history[:-1]
        else:
            appended = sequence.output[:-1]
        try:
            for token in appended:
                sequence.check()
                with self._busy():
                    self.engine.step({sequence: token})
        except Exception as error:
            self._release(sequence, error)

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
