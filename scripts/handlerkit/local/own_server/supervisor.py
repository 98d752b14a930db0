"""The tool's side: starting the server's process, and again when it dies or a file is edited."""

import argparse
import json
import multiprocessing
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ... import output
from ...common.hosting import child
from ...errors import Failure
from ...workspace import Handler
from ..imitation import imitation_in_thread
from ..reloader import Served
from ..staging import Staged, StartFailed, stage
from ..watch import Watcher
from .inside import Orders

TOOL_FOLDER = Path(__file__).parents[3]
# The tool's folder is on the path for that one import, since the handler must find nothing through it.
ENTER = f"""
import sys
sys.path.insert(0, sys.argv[1])
import handlerkit
del sys.path[0]
from {__package__}.inside import main
main(int(sys.argv[2]), int(sys.argv[3]))
"""


class Supervisor:
    def __init__(self, handler: Handler, listener: socket.socket, flags: argparse.Namespace) -> None:
        self._served = Served(handler, demo=flags.demo, server="handlerkit")
        self._listener = listener
        shared = ("host", "allow_host", "max_body_mb")
        self._flags = argparse.Namespace(**{name: getattr(flags, name) for name in shared})
        self._watcher = Watcher(handler) if flags.reload else None

    def run(self, announce: Callable[[Served], None]) -> None:
        """Until KeyboardInterrupt. `announce` is called after the first load."""
        while True:
            with ExitStack() as running:
                ended = self._start(running)
                self._served.version += 1
                if self._served.version == 1:
                    announce(self._served)
                self._wait(ended)

    def _start(self, running: ExitStack) -> threading.Event:
        """The event is set if the server ends by itself."""
        self._served.error = None
        try:
            return running.enter_context(self._server())
        except (Failure, ValueError, OSError) as error:
            if not self._watcher:
                raise
            self._served.error = str(error)
            output.note(f"error: {error}\nWaiting for the next edit.")
        running.enter_context(imitation_in_thread(_Broken(self._served), self._served, self._listener, self._flags))
        return threading.Event()

    def _wait(self, ended: threading.Event) -> None:
        if self._watcher and self._watcher.wait_for_edit(ended):
            output.note(f"Reloading {self._served.handler.name}")
            return
        ended.wait()
        output.note("warning: the server's process ended. Starting it again, as the platform would.")

    @contextmanager
    def _server(self) -> Iterator[threading.Event]:
        handler = self._served.read_again()
        tool, inside = multiprocessing.Pipe()
        with tool, inside, stage(handler, demo=self._served.demo, with_server=True) as staged:
            self._served.describe(handler)
            with self._spawn(staged, inside.fileno()) as process:
                try:
                    inside.close()
                    tool.send(Orders(self._served, staged.folder, staged.sources, self._flags))
                    _await_load(tool.recv_bytes, process, staged)
                    yield _when_ended(process)
                except KeyboardInterrupt:
                    self._listener.close()  # Or new clients would wait in its backlog.
                    process.terminate()
                    process.wait()
                    raise
                finally:
                    process.kill()

    def _spawn(self, staged: Staged, channel: int) -> subprocess.Popen[bytes]:
        descriptors = (channel, self._listener.fileno())
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", ENTER, str(TOOL_FOLDER), *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=staged.log.descriptor,
            stderr=staged.log.descriptor,
            env=staged.environ,
            cwd=staged.cwd,
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C reaches it once, through this process.
        )


class _Broken:
    """Stands in for a handler that did not start, so that requests and the playground are told why."""

    def __init__(self, served: Served) -> None:
        self._served = served

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        raise StartFailed(self._served.error)

    def trouble(self) -> str | None:
        return self._served.error

    def abandon(self) -> None:
        pass


def _await_load(receive: Callable[[], bytes], process: subprocess.Popen[bytes], staged: Staged) -> None:
    try:
        child.unwrap(json.loads(receive()))
    except (EOFError, ConnectionError):
        raise staged.start_failure(child.death(process.wait())) from None
    except (ValueError, RuntimeError) as error:
        raise staged.start_failure(error) from error


def _when_ended(process: subprocess.Popen[bytes]) -> threading.Event:
    ended = threading.Event()

    def watch() -> None:
        process.wait()
        ended.set()

    threading.Thread(target=watch, daemon=True).start()
    return ended
