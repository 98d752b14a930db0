"""The one decode loop. It reads a chunk of the waiting prompts, then takes a step, for as long as any job is left."""

import logging
import queue
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from .. import machine
from ..errors import Refusal
from .admission import Admission
from .engine import AppendingEngine, Engine, Prompt
from .job import Completion, Job
from .meter import Meter
from .sequence import Sequence
from .token_rules import TokenRules

log = logging.getLogger("handlerkit")

WHOLE_PROMPT_TOKENS = 2048  # Read between two steps, on an engine that takes no chunks.
MOST_DRAFTING = 3  # In a larger batch, a step costs each job less than any draft would.


class Scheduler:
    """Any thread may submit. One thread of its own runs the engine, the samplers and the jobs' callbacks.

    The jobs of one call take their turns as one request. Unset, `drafts` is on where it leaves the text the same.
    """

    def __init__(
        self,
        engine: Engine,
        ends: Collection[int],
        rules: TokenRules,
        max_batch_tokens: int,
        drafts: bool | None = None,
    ) -> None:
        self.engine, self.ends, self.rules = engine, ends, rules
        self.meter = Meter()
        self._appender = engine if isinstance(engine, AppendingEngine) else None
        self._chunk_tokens = self._appender.chunk_tokens if self._appender else WHOLE_PROMPT_TOKENS
        self._is_exact = self._appender is not None and self._appender.appends_exactly
        self._drafts = self._is_exact if drafts is None else drafts
        self._admission = Admission(engine, max_batch_tokens)
        self._oldest_first = True
        self._arrivals: queue.SimpleQueue[list[Sequence]] = queue.SimpleQueue()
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

    def spare_the_cores(self) -> None:
        """Sample on one thread, for an engine that has threads of its own."""
        self._thread.submit(machine.keep_torch_to_this_thread)

    def _enqueue(self, jobs: Iterable[Job]) -> list[Sequence]:
        turn = object()
        sequences = [Sequence(job, self.ends, self.rules, turn) for job in jobs]
        for sequence in sequences:
            sequence.job.request.progress.adapters.add(self.meter.label(sequence.adapters))
        self._arrivals.put(sorted(sequences, key=lambda each: each.most_tokens))  # Similar lengths pad less.
        return sequences

    @torch.inference_mode()
    def _work(self) -> None:
        admission = self._admission
        try:
            while self._gather():
                self._prefill()
                while newest := admission.over_the_budget():
                    self._preempt(newest)
                self._decode()
        except Exception as error:  # The engine could not even release a job. No caller may be left waiting.
            self.meter.failure = f"The engine failed with {type(error).__name__}."
            for sequence in admission.running + admission.drop_waiting(lambda _: True):
                sequence.end(error)
            admission.running.clear()

    def _gather(self) -> bool:
        """Queue the new jobs, and end those that were cancelled or timed out. False when none is left."""
        admission = self._admission
        while not self._arrivals.empty():
            for sequence in self._arrivals.get():
                admission.add(sequence)
        for sequence in list(admission.running):
            if sequence.is_over():
                self._release(sequence)
        for sequence in admission.drop_waiting(Sequence.is_over):
            sequence.leave_queue()
            sequence.end()
        self._count()
        return bool(self.meter.waiting or self.meter.running)

    def _prefill(self) -> None:
        """Admit what fits, and read about one chunk's worth of prompts, so that the running jobs never wait long."""
        budget = self._chunk_tokens
        while budget > 0:
            if newcomer := self._next_to_admit():
                budget -= self._admit(newcomer)
            elif reading := self._next_to_read():
                budget -= self._read_chunk(reading)
            else:
                return

    def _next_to_admit(self) -> Sequence | None:
        newcomer = self._admission.next_in_turn()
        while newcomer and not self._admission.fits(newcomer):
            surplus = self._admission.over_its_share(newcomer)
            if surplus is None:
                return None
            self._preempt(surplus)
        return newcomer

    def _next_to_read(self) -> Sequence | None:
        """The oldest prompt and the shortest get alternate chunks, so neither kind can starve the other."""
        reading = [sequence for sequence in self._admission.running if sequence.unread]
        if not reading:
            return None
        self._oldest_first = not self._oldest_first
        if self._oldest_first:
            return reading[0]
        return min(reading, key=lambda sequence: sequence.unread)

    def _admit(self, sequence: Sequence) -> int:
        """Returns how many tokens were read."""
        self._admission.start(sequence)
        if sequence.leave_queue():
            self.meter.prompt_tokens[self.meter.label(sequence.adapters)] += len(sequence.ids)
        try:
            sequence.check()
            with self._busy():
                restored = self._appender.open(sequence) if self._appender else None
                if restored is not None:
                    sequence.opened(restored, replay=self._is_exact)
                    return 0
                sequence.score_whole(self.engine)
                scores = self.engine.admit(sequence)
        except Exception as error:
            self._fail([sequence], error)
            return 0
        sequence.admitted(is_scored=scores is not None)
        if scores is not None:
            self._advance(sequence, scores)
        return len(sequence.ids)

    def _read_chunk(self, sequence: Sequence) -> int:
        chunk, scored = sequence.next_chunk(self._chunk_tokens)
        scores = self._append(sequence, chunk, scored)
        if scores is not None:
            sequence.read(chunk, scores)
            if not sequence.unread:
                self._advance(sequence, scores[-1])
        return len(chunk)

    def _decode(self) -> None:
        batch = [sequence for sequence in self._admission.running if not sequence.unread]
        stepping = []
        for sequence in batch:
            draft = []
            if self._drafts and len(batch) <= MOST_DRAFTING:
                draft = sequence.draft(len(batch))
            if draft:
                self._verify(sequence, draft)
            else:
                stepping.append(sequence)
        if stepping:
            self._step(stepping)

    def _step(self, batch: list[Sequence]) -> None:
        tokens: dict[Prompt, int] = {sequence: sequence.history[sequence.cached] for sequence in batch}
        try:
            with self._busy():
                scores = self.engine.step(tokens)
        except Exception as error:
            self._fail(batch, error)
            return
        for sequence in batch:
            sequence.cached += 1
            self._advance(sequence, scores[sequence])

    def _verify(self, sequence: Sequence, draft: list[int]) -> None:
        """Score a draft in one pass. Each token is still sampled as usual, and the first that differs ends it."""
        assert self._appender
        ids = [sequence.history[-1], *draft]
        scores = self._append(sequence, ids, len(ids))
        if scores is None:
            return
        for kept, (token, row) in enumerate(zip(ids, scores, strict=True)):
            if token != sequence.history[-1]:
                self._appender.rewind(sequence, len(ids) - kept)
                return
            sequence.cached += 1
            self._advance(sequence, row)
            if not sequence.has_cache:
                return

    def _append(self, sequence: Sequence, ids: list[int], scored: int) -> torch.Tensor | None:
        assert self._appender
        try:
            with self._busy():
                return self._appender.append(sequence, ids, scored)
        except Exception as error:
            self._fail([sequence], error)
            return None

    def _advance(self, sequence: Sequence, scores: torch.Tensor) -> None:
        if sequence.cached < len(sequence.history):  # It is being rebuilt, and has written this token before.
            return
        try:
            self.meter.written_tokens[self.meter.label(sequence.adapters)] += sequence.advance(scores)
        except Exception as error:
            self._release(sequence, error)
            return
        if sequence.is_over():
            self._release(sequence)

    def _fail(self, batch: list[Sequence], error: Exception) -> None:
        """A failed step does not say which job caused it, and memory may suffice without the neighbours."""
        is_out_of_memory = machine.is_out_of_gpu_memory(error)
        has_company = len(self._admission.running) > 1
        if len(batch) > 1 or (is_out_of_memory and has_company):
            log.warning("A pass of %d jobs failed with %s, so they go on one by one.", len(batch), type(error))
            for sequence in reversed(batch):
                sequence.runs_alone = True
                self._preempt(sequence)
            return
        if is_out_of_memory:  # Not `Busy`, since clients would send it again and again.
            tokens = len(batch[0].ids) + len(batch[0].output)
            problem = f"The GPU ran out of memory for this sequence of {tokens:,} tokens, with no other running."
            fix = "Send less, or ask for fewer tokens. The endpoint's owner can lower PREFIX_CACHE_TOKENS."
            error = Refusal(problem, fix, kind="out-of-memory")
        self._release(batch[0], error)

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens and its sampler, so the text goes on as it would have."""
        self._free(sequence)
        self._admission.put_back(sequence)
        self.meter.preemptions += 1

    def _release(self, sequence: Sequence, error: Exception | None = None) -> None:
        self._free(sequence)
        self._admission.running.remove(sequence)
        self._count()
        sequence.end(error)

    def _free(self, sequence: Sequence) -> None:
        if sequence.has_cache:
            self.engine.release(sequence)
        sequence.has_cache = False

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
        self.meter.waiting, self.meter.running = self._admission.waiting_count(), len(self._admission.running)
