"""One direction of a call, between the event loop and the call's thread."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

ITEM_BYTES = 200  # What holding any item takes, so that many small ones fill it too.


class Pipe(Generic[T]):
    """Putting and taking never wait. A side first waits until `has_room` or `has_item`: by `block`, or by `wait`."""

    def __init__(self, most_bytes: float) -> None:
        self.closed = False
        self._room = most_bytes
        self._items: deque[tuple[T, int]] = deque()
        self._changed = threading.Condition()
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    def has_room(self) -> bool:
        return self.closed or not self._items or self._room > 0

    def has_item(self) -> bool:
        return self.closed or bool(self._items)

    def is_spent(self) -> bool:
        return self.closed and not self._items

    def put(self, item: T, size: int) -> None:
        with self._changed:
            if not self.closed:
                self._items.append((item, size + ITEM_BYTES))
                self._room -= size + ITEM_BYTES
                self._notify()

    def take(self) -> T | None:
        with self._changed:
            if not self._items:
                return None
            item, size = self._items.popleft()
            self._room += size
            self._notify()
        return item

    def close(self, *, drop: bool = False) -> None:
        """What it holds can still be taken, unless that is dropped."""
        with self._changed:
            self.closed = True
            if drop:
                self._items.clear()
            self._notify()

    def block(self, until: Callable[[], bool], seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(until, seconds)

    async def wait(self, until: Callable[[], bool]) -> None:
        while not until():
            await self._woken.wait()
            self._woken.clear()

    def _notify(self) -> None:
        self._changed.notify()
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._woken.set)
