"""A file of requests, sent concurrently, with a progress bar and without repeating what a journal holds."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from .. import output
from ..errors import RequestFailed
from ..redact import redact
from ..workspace.request_file import Line
from .attachments import Attachments
from .journal import Journal
from .ordered_map import map_in_order
from .sender import Sender, Unavailable


@dataclass(frozen=True)
class Outcome:
    line: Line
    reply: Any
    failed: bool = False


def send_all(
    sender: Sender, lines: Sequence[Line], attachments: Attachments, journal: Journal | None, concurrency: int
) -> Iterator[Outcome]:
    """An outcome for each line, in order. A failure is not journalled, so the next run tries that line again."""
    keyed = list(zip(_keys(lines, attachments), lines, strict=True))
    kept = {key: line for key, line in keyed if journal is not None and key in journal}
    if kept:
        output.note(f"Kept {len(kept):,} of {len(lines):,} replies from the last run. --restart sends them all again.")
    courier = _Courier(sender, attachments, lines, answered=next(iter(kept.values()), None))

    def send(item: tuple[str, Line]) -> Outcome:
        key, line = item
        outcome = courier.deliver(line)
        if journal is not None and not outcome.failed:
            journal[key] = outcome.reply
        with bar.get_lock():
            bar.update()
        return outcome

    def outcome_of(key: str, line: Line) -> Outcome:
        if journal is not None and key in kept:
            return Outcome(line, journal[key])
        return next(sent)

    hidden = len(lines) == 1 or not sys.stderr.isatty()
    with tqdm(total=len(lines), initial=len(kept), unit="request", disable=hidden) as bar:
        unsent = [(key, line) for key, line in keyed if key not in kept]
        sent = map_in_order(send, unsent, concurrency)
        for key, line in keyed:
            outcome = outcome_of(key, line)
            with tqdm.external_write_mode():  # The caller prints, and the bar is drawn again below that.
                yield outcome


class _Courier:
    """Sends lines, and tells one that gets no answer from a server that gives none, by sending another line."""

    def __init__(self, sender: Sender, attachments: Attachments, lines: Sequence[Line], answered: Line | None) -> None:
        self._sender, self._attachments, self._lines = sender, attachments, lines
        self._answered = answered
        self._one_at_a_time = threading.Lock()
        self._outage: Unavailable | None = None

    def deliver(self, line: Line) -> Outcome:
        """Raises Unavailable if the fault is the server's."""
        try:
            return self._send(line)
        except Unavailable as error:
            with self._one_at_a_time:
                self._require_server(line, error)
                return self._send_again(line)

    def _send(self, line: Line) -> Outcome:
        try:
            outcome = Outcome(line, self._sender.post(*self._attachments.encode(line.body)))
        except RequestFailed as error:
            return _failure(line, str(error))
        self._answered = line
        return outcome

    def _send_again(self, line: Line) -> Outcome:
        """It may only have been queued behind a slow line, or have gone down with one that crashed the server."""
        try:
            return self._send(line)
        except Unavailable as error:
            return _failure(line, f"Line {line.number} got no reply, though another line did. {error}")

    def _require_server(self, line: Line, error: Unavailable) -> None:
        if self._outage:
            raise self._outage
        control = self._control(line, error)
        if control is None:
            raise error
        try:
            self._send(control)
        except Unavailable as again:
            problem = f"Line {line.number} got no reply, and then nor did line {control.number}. {again.problem}"
            self._outage = Unavailable(problem, again.fix, kind=again.kind)
            raise self._outage from None

    def _control(self, line: Line, error: Unavailable) -> Line | None:
        """A line that a working server should answer."""
        if self._answered:
            return self._answered
        # With no reply so far, only what a line could well have caused is worth a second look.
        if error.kind not in ("no-answer", "paused") or len(self._lines) == 1:
            return None
        if line is self._lines[-1]:
            return self._lines[0]
        return self._lines[-1]


def _failure(line: Line, message: str) -> Outcome:
    return Outcome(line, {"error": redact(message)}, failed=True)


def _keys(lines: Sequence[Line], attachments: Attachments) -> Iterator[str]:
    """Equal lines are counted, since each is owed its own sample."""
    seen: Counter[str] = Counter()
    for line in lines:
        fingerprint = attachments.fingerprint(line.body)
        seen[fingerprint] += 1
        yield f"{fingerprint}-{seen[fingerprint]}"
