"""One request on its way between the event loop and a thread of the handler's."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ..engines.meter import METERS
from ..hosting.call import Call
from ..hosting.worker import to_json
from ..piece import Piece
from .replies import HttpError, client_left

KEEP_ALIVE_SECONDS = 10.0

Part = Piece | dict[str, Any]


class Job:
    """The handler's thread only appends and signals, so it never waits for a client, however slowly that reads."""

    def __init__(self, body: Any, *, streamed: bool, credential: str = "") -> None:
        self.body = body
        self.call = Call(self._emit if streamed else None, credential)
        self.arrived = time.monotonic()
        self.started: float | None = None
        self.first_piece: float | None = None
        self.company: Sequence[Job] = ()  # All the jobs of its `predict_batch`, where it shares one.
        self.left = False
        self.done = False
        self.reply: Any = None
        self.error: HttpError | None = None
        self._pieces: deque[Part] = deque()
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._signalled = False

    def finish(self, reply: Any = None, error: HttpError | None = None) -> None:
        self.body, self.company = None, ()
        self.call.take_emit()  # It refers to this job, which could then be freed only by the garbage collector.
        self.reply, self.error = reply, error
        self.done = True
        self._signal()

    def leave(self) -> None:
        """The client has left. A shared `predict_batch` may heed any one item's deadline, so it ends with the last."""
        self.left = True
        company = self.company or [self]
        if all(job.left for job in company):
            for job in company:
                job.call.abandon()
        self._changed.set()

    async def wait(self, seconds: float | None = None) -> None:
        """Until something has changed, or at most so long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        self._changed.clear()
        self._signalled = False
        if self.left:
            raise client_left()

    def take_pieces(self) -> list[Part]:
        return [self._pieces.popleft() for _ in range(len(self._pieces))]

    def _emit(self, piece: Any) -> None:
        if isinstance(piece, dict):
            piece = to_json(piece)
        elif not isinstance(piece, Piece):
            raise TypeError(f"stream yielded a value of type {type(piece).__name__}. Yield a str, a Piece or a dict.")
        self._pieces.append(piece)
        if self.first_piece is None:
            self.first_piece = time.monotonic()
        self._signal()

    def _signal(self) -> None:
        """One wake-up serves all the pieces that come before the event loop has its turn."""
        if not self._signalled:
            self._signalled = True
            with contextlib.suppress(RuntimeError):  # The server has stopped.
                self._loop.call_soon_threadsafe(self._changed.set)


class Stream:
    """A job's pieces, in lists of those that came together. An empty list says that none came for a while."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def reply(self) -> Any:
        return self._job.reply

    async def begin(self) -> None:
        """Wait until a status is due. The platform scales by the requests that have none, so a queued job has none."""
        job = self._job
        while not (job.done or job.first_piece or self._is_long_at_work()):
            await job.wait(KEEP_ALIVE_SECONDS)
        if job.error and not job.first_piece:
            raise job.error

    async def __aiter__(self) -> AsyncIterator[list[Part]]:
        job = self._job
        while not job.done:
            yield job.take_pieces()
            if not job.done:
                await job.wait(KEEP_ALIVE_SECONDS)
        rest = job.take_pieces()
        text = text_of(job.reply)
        if text and not job.first_piece:
            rest.append(Piece(text))
        if rest:
            yield rest
        if job.error:
            raise job.error

    def _is_long_at_work(self) -> bool:
        started = self._job.started
        if started is None or time.monotonic() - started < KEEP_ALIVE_SECONDS:
            return False
        return not any(meter.waiting for meter in list(METERS))


def sole_reply(body: Any) -> dict[str, Any]:
    """The one item's reply, which some handlers put in a list. Empty for any other body."""
    if isinstance(body, list) and len(body) == 1:
        body = body[0]
    if isinstance(body, dict):
        return body
    return {}


def text_of(body: Any) -> str | None:
    text = sole_reply(body).get("generated_text")
    if isinstance(text, str):
        return text
    return None
