"""Many requests at once, with their results in order."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
LEAD = 16  # Times the concurrency: the most results that pile up behind a slow item, or a slow reader.


def map_in_order(work: Callable[[T], R], items: Iterable[T], concurrency: int) -> Iterator[R]:
    """Like `Executor.map`, whose threads would make Ctrl-C wait for every request under way.

    After an exception no more work is begun. That under way is finished, and the first exception is then raised.
    """
    if concurrency == 1:
        yield from map(work, items)
        return
    pending = enumerate(items)
    room = threading.Semaphore(LEAD * concurrency)
    taking, stop = threading.Lock(), threading.Event()
    finished: queue.SimpleQueue[tuple[int, R] | None] = queue.SimpleQueue()
    errors: list[BaseException] = []

    def halt() -> None:
        stop.set()
        room.release(concurrency)

    def worker() -> None:
        try:
            while room.acquire() and not stop.is_set():
                with taking:
                    taken = next(pending, None)
                if taken is None:
                    break
                index, item = taken
                finished.put((index, work(item)))
        except BaseException as error:
            errors.append(error)
            halt()
        finished.put(None)

    workers = concurrency
    for _ in range(workers):
        threading.Thread(target=worker, daemon=True).start()
    early: dict[int, R] = {}
    due = 0
    try:
        while workers:
            done = finished.get()
            if done is None:  # A worker has left.
                workers -= 1
                continue
            index, result = done
            early[index] = result
            while due in early:
                yield early.pop(due)
                due += 1
                room.release()
    finally:
        halt()
    if errors:
        raise errors[0]
