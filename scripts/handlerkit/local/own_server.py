"""`serve` under the bundle's own server. Its process takes over the socket, so no proxy stands in a token's way."""

import argparse
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from .. import output
from ..common import env
from ..common.hosting import runtime
from ..common.hosting.child import Process, Stopped, pack
from ..common.server.access_log import AccessLog
from ..common.server.identify import identify_and_log
from ..workspace import Handler
from .platform_server import serve_in_thread
from .playground import Served, playground_app
from .staging import Staged, stage

SCRIPT = Path(__file__).with_name("own_server_script.py")


class OwnServer:
    def __init__(self, served: Served, listener: socket.socket, flags: argparse.Namespace) -> None:
        self._served, self._listener = served, listener
        shared = ("host", "allow_host", "max_body_mb")
        self._flags = argparse.Namespace(**{name: getattr(flags, name) for name in shared})
        self._process: Process | None = None  # Once it answers HTTP.
        self._running = ExitStack()

    def load(self, handler: Handler) -> None:
        staged = self._running.enter_context(stage(handler, demo=self._served.demo, with_server=True))
        port = self._listener.fileno()
        process = Process(
            _server_environ(handler, staged),
            log=staged.log.descriptor,
            cwd=staged.cwd,
            pass_fds=[port],
            start_new_session=True,  # Ctrl-C reaches it only once, through `close`.
        )
        self._running.enter_context(process)
        try:
            process.call(SCRIPT, "listen", self._served, handler, staged.folder, staged.sources, port, self._flags)
            self._process = process
            process.call(SCRIPT, "load", staged.folder)
        except (ValueError, RuntimeError) as error:
            raise staged.start_failure(error) from error

    def resume(self) -> None:
        """After a failed load, the child tells the requests that it holds why. With no child, this process does."""
        if self._process:
            with suppress(Stopped):
                self._process.call(SCRIPT, "resume", self._served)
                self._process.send(pack(SCRIPT, "run_until_stopped"))
        if self._served.error and (self._process is None or self.has_ended()):
            self._process = None
            app = identify_and_log(playground_app(self._served), AccessLog(enabled=False))
            self._running.enter_context(serve_in_thread(app, self._listener, self._flags))

    def has_ended(self) -> bool:
        return self._process is not None and self._process.popen.poll() is not None

    def unload(self) -> None:
        self._process = None
        self._running.close()

    def close(self) -> None:
        """The server first answers the requests that it has. A second signal cuts that short."""
        with self._running:
            self._listener.close()  # Or new clients would wait in its backlog.
            if self._process and not self._served.loading:
                self._process.popen.terminate()
                self._process.popen.wait()


def _server_environ(handler: Handler, staged: Staged) -> dict[str, str]:
    """As on an endpoint, the server joins the handler on its packages, since no stream or call crosses a pipe."""
    has_runtime = runtime.LOCK in staged.sources or handler.manifest.runtime.packages
    if not has_runtime or env.read("HANDLER_RUNTIME", staged.environ) != "private":
        return runtime.hosting_environ(staged.environ)
    output.note("Using the private runtime")
    try:
        packages = runtime.install(staged.folder, env.read("HANDLER_CACHE", staged.environ))
    except ValueError as error:
        raise staged.start_failure(error) from error
    return runtime.hosting_environ(staged.environ, packages)
