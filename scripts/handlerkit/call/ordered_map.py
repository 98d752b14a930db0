"""Many requests at once, with their results in order."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_order(work: Callable[[T], R], items: Sequence[T], concurrency: int) -> Iterator[R]:
    """Like `Executor.map`, whose threads would make Ctrl-C wait for every request under way.

    After an exception no more work is begun. That under way is finished, and the first exception is then raised.
    """
    pending = enumerate(items)
    taking, stop = threading.Lock(), threading.Event()
    finished: queue.SimpleQueue[tuple[int, R] | None] = queue.SimpleQueue()
    errors: list[BaseException] = []

    def worker() -> None:
        try:
            while not stop.is_set():
                with taking:
                    taken = next(pending, None)
                if taken is None:
                    break
                index, item = taken
                finished.put((index, work(item)))
        except BaseException as error:
            errors.append(error)
            stop.set()
        finished.put(None)

    workers = min(concurrency, len(items))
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
    finally:
        stop.set()
    if errors:
        raise errors[0]
