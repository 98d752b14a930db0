"""One HTTP request on its way between the event loop and a thread of the handler's."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ..engines.meter import METERS
from ..hosting.call import Call, Runner
from ..hosting.child import Recording
from ..hosting.worker import to_json
from ..piece import Piece
from ..request import Request
from . import access_log
from .bodies import Share
from .replies import HttpError, client_left

KEEP_ALIVE_SECONDS = 10.0


class HttpCall(Call):
    """The handler's thread only appends and signals, so it never waits for a client, however slowly that reads."""

    def __init__(self, body: Any, *, streamed: bool, credential: str, runner: Runner | None = None) -> None:
        super().__init__(self._append if streamed else None, credential)
        self.body = body
        self.entry = access_log.CURRENT.get()
        self.share: Share | None = None  # A handler may hold the body for long after its client has left.
        self.runner = runner  # That of an `Operation`, which answers in place of the handler.
        self.arrived = time.monotonic()
        self.started: float | None = None
        self.first_piece: float | None = None
        self.batch: Sequence[HttpCall] = ()  # All the calls of its `predict_batch`, where it shares one.
        self.left = False  # Nobody waits for the handler any more.
        self.given_up: HttpError | None = None  # Why, unless the client has left.
        self.done = False
        self.reply: Any = None
        self.error: HttpError | None = None
        self._pieces: deque[Piece | dict[str, Any]] = deque()
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._signalled = False

    @property
    def requests(self) -> Sequence[Request]:
        """The body's items, once an `Endpoint` has parsed them."""
        return self._requests

    async def result(self) -> Any:
        while not self.done:
            await self._wait(None)
        if self.error:
            raise self.error
        return self.reply

    async def begin_stream(self) -> None:
        """Wait until a status is due. The platform scales by the requests that have none, so a queued call has none."""
        while not (self.done or self.first_piece or self._needs_keep_alive()):
            await self._wait(KEEP_ALIVE_SECONDS)
        if self.error and not self.first_piece:
            raise self.error

    async def pieces(self) -> AsyncIterator[list[Piece | dict[str, Any]]]:
        """In lists of those that came together. An empty list says that none came for a while."""
        while not self.done:
            yield self._take_pieces()
            if not self.done:
                await self._wait(KEEP_ALIVE_SECONDS)
        rest = self._take_pieces()
        text = text_of(self.reply)
        if text and not self.first_piece:
            rest.append(Piece(text))
        if rest:
            yield rest
        if self.error:
            raise self.error

    def finish(self, reply: Any, error: HttpError | None) -> None:
        self.body, self.share, self.batch = None, None, ()
        self.take_emit()  # It refers to this call, which could then be freed only by the garbage collector.
        self.reply, self.error = reply, error
        self.done = True
        self._signal()

    def leave(self) -> None:
        """The client has left. A shared `predict_batch` may heed any one item's deadline, so it ends with the last."""
        self.left = True
        if self.entry and not self.done:  # Its line is written before the handler has stopped.
            self.entry.outcome = "failed" if self.given_up else "abandoned"
        batch = self.batch or [self]
        if all(call.left for call in batch):
            for call in batch:
                call.abandon()
        self._changed.set()

    async def _wait(self, seconds: float | None) -> None:
        """Until something has changed, or at most so long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        self._changed.clear()
        self._signalled = False
        if self.left:
            raise self.given_up or client_left()

    def _needs_keep_alive(self) -> bool:
        if self.started is None or time.monotonic() - self.started < KEEP_ALIVE_SECONDS:
            return False
        return not any(meter.waiting for meter in list(METERS))  # It may still be in a scheduler's queue.

    def _take_pieces(self) -> list[Piece | dict[str, Any]]:
        return [self._pieces.popleft() for _ in range(len(self._pieces))]

    def _append(self, piece: Any) -> None:
        if isinstance(piece, dict):
            piece = to_json(piece, Recording.of)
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
