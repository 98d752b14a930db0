"""The loop behind `serve`: load the handler, and load it again after each edit or when its server ends."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

import watchfiles

from .. import output
from ..common import manifest
from ..errors import Failure
from ..workspace import Handler
from ..workspace.bundle import build_bundle
from .own_server import OwnServer
from .platform_server import PlatformServer
from .playground import Served

QUIET_MS = 300  # An edit is over once no file has changed for this long.


def supervise(
    server: PlatformServer | OwnServer, served: Served, *, reload: bool, announce: Callable[[], None]
) -> NoReturn:
    """Until KeyboardInterrupt. `announce` is called after the first load.

    Either server holds new requests from `unload` to `resume`, and then gives them `served.error` if there is one.
    """
    watcher = Watcher(served.handler.folder) if reload else None  # First, so that an edit during the load is seen.
    with closing(server):
        while True:
            try:
                handler = served.read_again()
                server.load(handler)
                served.describe(handler)
            except (Failure, ValueError, OSError) as error:
                if not reload:
                    raise
                served.error = str(error)
                output.note(f"error: {error}\nWaiting for the next edit.")
            served.version += 1
            served.loading = False
            server.resume()
            if served.version == 1:
                announce()

            if watcher and watcher.wait_for_edit(server.has_ended):
                output.note(f"Reloading {served.handler.name}")
            else:
                while not server.has_ended():
                    time.sleep(QUIET_MS / 1000)
                output.note("warning: the server's process ended. Starting it again, as the platform would.")
            served.loading, served.error = True, None
            server.unload()  # Before the next load: two models may not fit, and replies from stale code would mislead.


class Watcher:
    """watchfiles says when to look. The bundle's files say whether anything that matters has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: list[Path] = []
        self._stamps = self._scan()

    def wait_for_edit(self, give_up: Callable[[], bool]) -> bool:
        """Whether a file was changed, added or removed before `give_up` said so."""
        while not self._folder.is_dir():  # As after a switch to a branch without this handler.
            time.sleep(QUIET_MS / 1000)
        links = [path for path in self._sources if path.is_symlink() and path.exists()]
        wakes = watchfiles.watch(
            self._folder,
            Handler(self._folder).common,
            *links,
            watch_filter=None,
            step=QUIET_MS,
            rust_timeout=QUIET_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        with closing(wakes):
            for count, events in enumerate(wakes):
                if events or count == 0:  # No event tells of an edit made before the watch began.
                    before, self._stamps = self._stamps, self._scan()
                    if self._stamps != before:
                        return True
                if give_up():
                    break
        return False

    def _scan(self) -> dict[Path, tuple[int, int]]:
        with suppress(Failure, ValueError, OSError):  # Loading reports it. Until then, the old list will do.
            self._sources = list(build_bundle(Handler(self._folder)).files.values())
        stamps = {}
        for path in [*self._sources, self._folder / "demo.py", self._folder / manifest.FILENAME]:
            with suppress(OSError):
                status = path.stat()
                stamps[path] = (status.st_mtime_ns, status.st_size)
        return stamps
