"""Bounds the memory of work that many threads do at once."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

from .errors import Busy, Refusal

__all__ = ["Allowance"]

_POLL_SECONDS = 0.05


class Allowance:
    """A `total` that threads take shares of, in the order that they ask. A share over the total waits to be alone."""

    def __init__(self, total: float) -> None:
        self.total = total
        self._shares: list[float] = []
        self._queue: collections.deque[object] = collections.deque()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def take(self, share: float, check_time: Callable[[], None]) -> Iterator[None]:
        """`check_time` is called while the thread waits, and ends the wait by raising. Never nest two of these."""
        if not share:
            yield
            return
        self._wait_for(share, check_time)
        try:
            yield
        finally:
            with self._changed:
                self._shares.remove(share)
                self._changed.notify_all()

    def _wait_for(self, share: float, check_time: Callable[[], None]) -> None:
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
            try:
                while self._queue[0] is not ticket or not self._fits(share):
                    _check_waiting(check_time)
                    self._changed.wait(_POLL_SECONDS)
                self._shares.append(share)
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def _fits(self, share: float) -> bool:
        return not self._shares or sum(self._shares) + share <= self.total


def _check_waiting(check_time: Callable[[], None]) -> None:
    """Time that runs out in the queue is no fault of the request, which may be answered if it is sent again."""
    try:
        check_time()
    except Refusal as refusal:
        if refusal.kind != "time-limit":
            raise
        raise Busy("other requests held the memory until REQUEST_TIME_LIMIT had passed.") from None
