"""The queue, and the threads that take jobs from it into the handler: one, unless the handler is `concurrent`."""

import threading
import time
from collections.abc import Hashable
from typing import Any

from .hosted import Hosted, count_items
from .job import Job
from .metrics import Metrics
from .options import ServerSettings
from .replies import HttpError, client_left


class Workers:
    def __init__(self, hosted: Hosted, settings: ServerSettings, metrics: Metrics) -> None:
        self._hosted, self._settings, self._metrics = hosted, settings, metrics
        self.waiting: dict[Job, Hashable] = {}  # In order of arrival, each with its gathering key.
        self.running: set[Job] = set()
        self._arrival = threading.Condition()  # It guards both.
        self._threads = settings.max_concurrent_requests if hosted.concurrent else 1
        for _ in range(self._threads):
            threading.Thread(target=self._work, name="handler", daemon=True).start()

    def require_room(self) -> None:
        idle = max(0, self._threads - len(self.running))
        most = self._settings.max_queued_requests
        if len(self.waiting) >= most + idle:
            problem = f"The server is busy, and its queue holds {most:,} requests (MAX_QUEUED_REQUESTS)."
            raise HttpError(429, problem, "Try again shortly.", kind="queue-full")

    def submit(self, body: Any, *, streamed: bool, credential: str = "") -> Job:
        streamed = streamed and self._hosted.streams
        key = None if streamed else self._hosted.gathering_key(body)
        with self._arrival:
            self.require_room()
            job = Job(body, streamed=streamed, credential=credential)
            self.waiting[job] = key
            self._arrival.notify()
        return job

    def withdraw(self, job: Job) -> None:
        with self._arrival:
            job.leave()
            if job in self.waiting:
                del self.waiting[job]
                self._finish(job, None, client_left())

    def stuck_threads(self) -> int:
        """How many have been on one job for longer than any should take."""
        with self._arrival:
            starts = [job.started for job in self.running]
        too_early = time.monotonic() - self._hosted.patience
        return sum(start is not None and start < too_early for start in starts)

    def all_stuck(self) -> bool:
        return self.stuck_threads() >= self._threads

    def _work(self) -> None:
        while True:
            self._answer(self._take())  # In a call of its own, so that an idle thread holds on to no job.

    def _answer(self, jobs: list[Job]) -> None:
        if len(jobs) == 1:
            self._hosted.answer(jobs[0], self._finish)
        else:
            self._hosted.answer_together(jobs, self._finish)

    def _take(self) -> list[Job]:
        """The oldest job, and those already waiting that may share its batch. It never waits for more."""
        with self._arrival:
            self._arrival.wait_for(lambda: self.waiting)
            first = next(iter(self.waiting))
            jobs = self._company_of(first)
            for job in jobs:
                del self.waiting[job]
                job.company = jobs
                self.running.add(job)
            self._metrics.batch_size.observe(len(self.running))
        return jobs

    def _company_of(self, first: Job) -> list[Job]:
        key = self.waiting[first]
        if key is None:
            return [first]
        jobs: list[Job] = []
        items = 0
        for job, its_key in self.waiting.items():
            if its_key != key:
                continue
            items += count_items(job.body)
            is_full = len(jobs) == self._settings.max_concurrent_requests or items > self._hosted.most_items
            if jobs and is_full:
                break
            jobs.append(job)
        return jobs

    def _finish(self, job: Job, reply: Any, error: HttpError | None) -> None:
        with self._arrival:
            self.running.discard(job)
        self._metrics.record(job, reply, error)
        job.finish(reply, error)
