"""A call's own thread, on which the handler's `live` runs."""

import contextlib
import time
from collections.abc import Callable, Generator

from ... import live, machine
from ...hosting import logs
from .. import access_log
from ..options import ServerSettings
from ..queue import Queue
from ..replies import HttpError, http_error
from .dialogue import Dialogue, Received
from .pipe import Pipe
from .session import Session

BASE64_GROWTH = 4 / 3
# A call that has events waiting keeps the handler this long, or each short piece would wait behind a whole request.
TURN_SECONDS = 0.25


class LiveCall(live.Call):
    """The thread holds the handler, except while it waits for the client: for an event, or for room to send one."""

    def __init__(self, queue: Queue, session: Session, settings: ServerSettings) -> None:
        most_bytes = settings.max_waiting_seconds * live.BYTES_A_SECOND
        self.inbox: Pipe[Received] = Pipe(most_bytes)
        self.outbox: Pipe[str] = Pipe(most_bytes * BASE64_GROWTH)
        self.error: HttpError | None = None  # Why it ended, unless by the client's or the handler's choice.
        self.ending_since: float | None = None
        self.started: float | None = None  # When the handler began its present step.
        self.quiet_since: float | None = None  # When the handler began to wait for an event.
        self.received_seconds = 0.0
        self._read_seconds = 0.0
        self._queue = queue
        self._entry = access_log.CURRENT.get()
        self._dialogue = Dialogue(session, self._send)
        self._first: live.Incoming | None = None
        self._turn_ends = 0.0

    def __next__(self) -> live.Incoming:
        event = self._read(None)
        if event is None:
            raise StopIteration
        return event

    def poll(self, seconds: float = 0.0) -> live.Incoming | None:
        return self._read(seconds)

    @property
    def is_over(self) -> bool:
        return self._first is None and self.inbox.is_spent()

    @property
    def waiting_seconds(self) -> float:
        return self.received_seconds - self._read_seconds

    def end(self, error: HttpError | None = None) -> None:
        """The handler still reads what has come, and what it then yields is sent. The first reason holds."""
        if self.ending_since is None:
            self.error, self.ending_since = error, time.monotonic()
        self.inbox.close()

    def abandon(self) -> None:
        """Nobody listens any more. The handler is closed at its next `yield`."""
        self.end()
        self.inbox.close(drop=True)
        self.outbox.close(drop=True)

    def run(self) -> None:
        with access_log.working_on(self._entry):
            self._enter()
            try:
                with logs.log_failure():
                    self._converse()
                self.end()
            except BaseException as raised:  # Even SystemExit ends only its call.
                self.end()
                self.error = http_error(raised)
                if self.error.status == 500:
                    self._queue.failure = self._queue.failure or machine.gpu_failure()
            finally:
                self._leave()
                self._queue.calls.discard(self)
                self.outbox.close()
                del self._dialogue  # It refers to this call, which could then be freed only by the garbage collector.

    def _converse(self) -> None:
        self._first = self._dialogue.begin()
        with contextlib.closing(self._outgoing()) as events:
            for event in events:
                if self.outbox.closed:
                    return
                self._dialogue.write(event)
                self._end_step()
        self._dialogue.finish()

    def _outgoing(self) -> Generator[live.Outgoing, None, None]:
        yield from self._queue.handler.live(self)  # It may be any iterable, and only a generator can be closed.

    def _read(self, seconds: float | None) -> live.Incoming | None:
        """The next event that is for the handler. It waits so long for each message."""
        event, self._first = self._first, None
        while event is None:
            self._dialogue.settle()
            self._end_step()
            self.quiet_since = self.quiet_since or time.monotonic()
            if seconds != 0:
                self._await(self.inbox, self.inbox.has_item, seconds)
            received = self.inbox.take()
            if received is None:
                return None
            self.quiet_since = None
            if isinstance(received, live.Sound):
                self._read_seconds += received.seconds
            event = self._dialogue.read(received)
        return event

    def _send(self, message: str) -> None:
        self.quiet_since = None  # A caller may listen in silence.
        self._await(self.outbox, self.outbox.has_room)
        self.outbox.put(message, len(message))

    def _await(self, pipe: Pipe[Received] | Pipe[str], until: Callable[[], bool], seconds: float | None = None) -> None:
        if not until():
            self._leave()
            pipe.block(until, seconds)
            self._enter()

    def _end_step(self) -> None:
        self.started = time.monotonic()
        if self.started > self._turn_ends:
            self._leave()
            self._enter()

    def _enter(self) -> None:
        self._queue.turn.take()
        self.started = time.monotonic()
        self._turn_ends = self.started + TURN_SECONDS

    def _leave(self) -> None:
        self.started = None
        self._queue.turn.give_up()
