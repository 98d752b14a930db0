"""Noticing edits to the files that a handler's bundle is made of."""

import contextlib
import threading
from collections.abc import Iterable
from pathlib import Path

from ..errors import Failure
from ..workspace import Handler
from ..workspace.bundle import build_bundle

POLL_SECONDS = 0.3

Stamps = dict[Path, tuple[int, int]]


class Watcher:
    """Polls, since that works alike on every system and in mounted folders."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._sources: list[Path] = []
        self._seen = self._scan()

    def wait_for_edit(self, stop: threading.Event) -> bool:
        """True once a file was changed, added or removed and the writing has ended; False once `stop` is set."""
        edited = False
        while not stop.wait(POLL_SECONDS):
            # Tracing the bundle is the costly part, so it waits until a known file or folder changes.
            if _stamps(self._places) != self._place_stamps:
                before, self._seen = self._seen, self._scan()
                edited |= self._seen != before
            elif edited:
                return True
        return False

    def _scan(self) -> Stamps:
        folder = self._handler.folder
        with contextlib.suppress(Failure, OSError):  # Loading reports it. Until then, the old list will do.
            self._sources = [*build_bundle(self._handler).files.values(), folder / "demo.py"]
        self._places = {folder, *self._sources, *(path.parent for path in self._sources)}
        self._place_stamps = _stamps(self._places)
        return {path: self._place_stamps[path] for path in self._sources if path in self._place_stamps}


def _stamps(paths: Iterable[Path]) -> Stamps:
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps[path] = (status.st_mtime_ns, status.st_size)
    return stamps
