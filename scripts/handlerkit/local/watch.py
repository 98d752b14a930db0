"""Noticing edits to the files that a handler's bundle is made of."""

import contextlib
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import watchfiles

from ..common import manifest
from ..errors import Failure
from ..workspace import Handler
from ..workspace.bundle import build_bundle

POLL_SECONDS = 0.3

Stamps = dict[Path, tuple[int, int]]


class Watcher:
    """watchfiles says when to look. The bundle's files say whether anything that matters has changed."""

    def __init__(self, handler: Handler) -> None:
        self._folder = handler.folder
        self._sources: list[Path] = []
        self._seen = self._scan()

    def wait_for_edit(self, stop: threading.Event) -> bool:
        """True once a file was changed, added or removed and the writing has ended; False once `stop` is set."""
        while not stop.is_set():
            try:
                return self._watch(stop)
            except OSError:  # The folder is gone for the moment, or the system has no watches left.
                if not stop.wait(POLL_SECONDS) and self._rescan():
                    return True
        return False

    def _watch(self, stop: threading.Event) -> bool:
        quiet_ms = round(POLL_SECONDS * 1000)
        folders = [self._folder, Handler(self._folder).common]
        options: dict[str, Any] = {"step": quiet_ms, "rust_timeout": quiet_ms, "yield_on_timeout": True}
        wakes = watchfiles.watch(*folders, stop_event=stop, ignore_permission_denied=True, **options)
        with contextlib.closing(wakes):
            for count, events in enumerate(wakes):
                # No event tells of an edit made before the watch began, nor of one in some mounted folders.
                worth_tracing = events or count == 0 or _stamps(self._seen) != self._seen
                if worth_tracing and self._rescan():
                    return True
        return False

    def _rescan(self) -> bool:
        before, self._seen = self._seen, self._scan()
        return self._seen != before

    def _scan(self) -> Stamps:
        with contextlib.suppress(Failure, ValueError, OSError):  # Loading reports it. Until then, the old list will do.
            self._sources = list(build_bundle(Handler(self._folder)).files.values())
        return _stamps([*self._sources, self._folder / "demo.py", self._folder / manifest.FILENAME])


def _stamps(paths: Iterable[Path]) -> Stamps:
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps[path] = (status.st_mtime_ns, status.st_size)
    return stamps
