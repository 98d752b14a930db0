"""Who is inside a handler that is not `concurrent`: a request's thread, or a live call's."""

import threading


class Turn:
    """A lock that its holder cannot take again ahead of a thread that waits. A `shared` one never makes any wait."""

    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._next_in_line = threading.Lock()
        self._inside = threading.Lock()

    def take(self) -> None:
        if not self._shared:
            with self._next_in_line:
                self._inside.acquire()

    def give_up(self) -> None:
        if not self._shared:
            self._inside.release()
