"""One request's journey: whether a failure is the request's fault, or the server's."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..errors import RequestFailed
from ..redact import redact
from ..workspace.request_file import Line
from .attachments import Attachments
from .sender import Unavailable


class Poster(Protocol):
    """A `Sender`, or a `LocalEndpoint`."""

    def post(self, content: bytes, content_type: str, /) -> Any: ...


@dataclass(frozen=True)
class Outcome:
    line: Line
    reply: Any
    failed: bool = False
    resumed: bool = False  # The reply is an earlier run's.


class Courier:
    """Tells a request that gets no answer from a server that gives none, by sending another line.

    `answered` is a line that got a reply in an earlier run, and `ends` are the first line and the last.
    """

    def __init__(self, sender: Poster, attachments: Attachments, ends: Sequence[Line], answered: Line | None) -> None:
        self._sender, self._attachments, self._ends = sender, attachments, ends
        self._answered = answered
        self._one_at_a_time = threading.Lock()
        self._outage: Unavailable | None = None

    def deliver(self, *lines: Line) -> Outcome:
        """Send them as one request. Raises Unavailable if the fault is the server's."""
        try:
            return self._send(*lines)
        except Unavailable as error:
            with self._one_at_a_time:
                self._require_server(lines[0], error)
                return self._send_again(*lines)

    def _send(self, *lines: Line) -> Outcome:
        try:
            outcome = Outcome(lines[0], self._sender.post(*self._attachments.encode_lines(lines)))
        except RequestFailed as error:
            return _failure(lines[0], str(error))
        self._answered = lines[0]
        return outcome

    def _send_again(self, *lines: Line) -> Outcome:
        """It may only have been queued behind a slow line, or have gone down with one that crashed the server."""
        try:
            return self._send(*lines)
        except Unavailable as error:
            return _failure(lines[0], f"{_subject(lines[0])} got no reply, though another line did. {error}")

    def _require_server(self, line: Line, error: Unavailable) -> None:
        if self._outage:
            raise self._outage
        control = self._control(line, error)
        if control is None:
            raise error
        try:
            self._send(control)
        except Unavailable as again:
            problem = f"{_subject(line)} got no reply, and then nor did {control.place}. {again.problem}"
            self._outage = Unavailable(problem, again.fix, kind=again.kind)
            raise self._outage from None

    def _control(self, line: Line, error: Unavailable) -> Line | None:
        """A line that a working server should answer."""
        if self._answered:
            return self._answered
        # With no reply so far, only what a line could well have caused is worth a second look.
        if error.kind not in ("no-answer", "paused"):
            return None
        for end in reversed(self._ends):
            if end != line:
                return end
        return None


def _subject(line: Line) -> str:
    return line.label or f"Line {line.number}"


def _failure(line: Line, message: str) -> Outcome:
    return Outcome(line, {"error": redact(message)}, failed=True)
