"""Answers 503 to everything, for as long as the real server is not installed."""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

__all__: list[str] = []

BODY = json.dumps({"error": "The server is installing its packages. Try again shortly."}).encode()
PATIENCE_SECONDS = 2  # With a slow client, which must not delay the start.


class _Unavailable(BaseHTTPRequestHandler):
    timeout = PATIENCE_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The client left, or is too slow.
            super().handle()
            # Closing with a body unread would reset the connection, and the client would never see the status.
            self.connection.shutdown(socket.SHUT_WR)
            while self.connection.recv(2**16):
                pass

    def do_HEAD(self) -> None:
        self.send_response(HTTPStatus.SERVICE_UNAVAILABLE)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(BODY)))
        self.send_header("Retry-After", "5")
        self.end_headers()

    def do_GET(self) -> None:
        self.do_HEAD()
        self.wfile.write(BODY)

    do_POST = do_GET

    def log_message(self, *_: object) -> None:
        """Health is probed every second."""


@contextlib.contextmanager
def answering_503(listener: socket.socket) -> Iterator[None]:
    """`listener` stays open afterwards, so that a client who comes during the hand-over waits and is not refused."""
    server = ThreadingTCPServer(listener.getsockname(), _Unavailable, bind_and_activate=False)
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
