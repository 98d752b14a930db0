"""From a bare Python to the server: open the port, install the lock, and start again on its packages."""

import argparse
import contextlib
import functools
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any, NoReturn

from ... import env
from ...errors import Explained
from ...hosting import runtime
from .. import options
from ..access_log import ID_HEADER, POLLED, UNKNOWN, AccessLog, Entry, request_id

log = logging.getLogger("handlerkit")

LISTENER = "HANDLERKIT_LISTENER"  # The descriptor of the open port, for the second start.
BODY = json.dumps({"error": "The server is installing its packages. Try again shortly."}).encode()
PATIENCE_SECONDS = 2  # With a slow client, which must not delay the start.


def main(folder: str) -> None:
    args = _parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # A container's first process would otherwise ignore it.
    try:
        listener = _inherited_listener() or options.listen(args.host, args.port)
        if env.read("HANDLER_RUNTIME") != "host":
            _start_again_on_the_lock(Path(folder), listener)
    except Explained as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

    try:
        from ..run import run
    except ModuleNotFoundError as error:
        fix = (
            f"If {runtime.SERVER_LOCK} is from an earlier handlerkit, run `handlerkit lock`. "
            "Unset HANDLER_RUNTIME if it is host, so that the lock is installed."
        )
        sys.exit(f"error: The server needs {error.name}, which is not installed. {fix}")
    run(Path(folder), listener, args)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Install server.lock into a cache, and serve handler.py. /health answers 503 until it is ready."
    )
    options.add_arguments(parser)
    return parser.parse_args()


def _inherited_listener() -> socket.socket | None:
    descriptor = os.environ.pop(LISTENER, None)
    if descriptor is None:
        return None
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)  # A process that the handler starts must not keep the port.
    return listener


def _start_again_on_the_lock(folder: Path, listener: socket.socket) -> NoReturn:
    """A new interpreter reads the lock's .pth files, and has imported nothing of the host's. It keeps the port."""
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.info("Answering 503 on %s until the model is ready", options.url(listener))
    with _answering_503(listener):
        packages = runtime.install(folder, None, runtime.SERVER_LOCK)
    environ = runtime.hosting_environ(os.environ, packages) | {LISTENER: str(listener.fileno())}
    listener.set_inheritable(True)
    os.execve(sys.executable, [sys.executable, "-u", str(folder / "server.py"), *sys.argv[1:]], environ)


class _Unavailable(BaseHTTPRequestHandler):
    timeout = PATIENCE_SECONDS

    def __init__(self, access_log: AccessLog, *connection: Any) -> None:
        self._access_log = access_log
        super().__init__(*connection)

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The client left, or is too slow.
            super().handle()
            # Closing with a body unread would reset the connection, and the client would never see the status.
            self.connection.shutdown(socket.SHUT_WR)
            while self.connection.recv(2**16):
                pass

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        status, body = HTTPStatus.SERVICE_UNAVAILABLE, BODY
        headers = {"Content-Type": "application/json", "Retry-After": "5"}
        if path == options.LIVE_ROUTE:
            status, body = HTTPStatus.OK, b"Ok"
            headers = {"Content-Type": "text/plain"}
        route = path if path in POLLED else UNKNOWN
        entry = Entry(request_id(self.headers[ID_HEADER]), self.client_address[0], self.command, route, status)
        self._access_log.write(entry)

        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body)), ID_HEADER: entry.id}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_GET

    def log_message(self, *_: object) -> None:
        """It would show query strings, which are request content."""


@contextlib.contextmanager
def _answering_503(listener: socket.socket) -> Iterator[None]:
    """`listener` stays open afterwards, so that a client who comes during the hand-over waits and is not refused."""
    access_log = AccessLog(enabled=env.load_settings(options.ServerSettings).access_log)
    answer = functools.partial(_Unavailable, access_log)
    server = ThreadingTCPServer(listener.getsockname(), answer, bind_and_activate=False)
    server.socket.close()
    server.socket = listener.dup()
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        closing = threading.Thread(target=server.server_close, daemon=True)  # It waits for the replies under way.
        closing.start()
        closing.join(PATIENCE_SECONDS)
