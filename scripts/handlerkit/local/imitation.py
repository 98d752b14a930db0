"""`serve` under the platform's rules: its routes and the playground, on a socket."""

import argparse
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from ..common.server.access import guard_hosts
from .playground import guard_key, playground_routes
from .reloader import Host, Served
from .routes import Backend, create_app


def serve_imitation(host: Host, listener: socket.socket, flags: argparse.Namespace) -> None:
    """Until a signal."""
    _Server(_config(host, host, listener, flags), host).run([listener])


@contextmanager
def imitation_in_thread(
    backend: Backend, served: Served, listener: socket.socket, flags: argparse.Namespace
) -> Iterator[None]:
    """It leaves `listener` open."""
    server = uvicorn.Server(_config(backend, served, listener, flags))
    thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, host: Host) -> None:
        super().__init__(config)
        self._host = host

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._host.close()  # Ends a generation under way, which Ctrl-C would otherwise wait for.
        await super().shutdown(sockets)


def _config(backend: Backend, served: Served, listener: socket.socket, flags: argparse.Namespace) -> uvicorn.Config:
    app = create_app(backend, playground_routes(served), max_body_bytes=round(flags.max_body_mb * 1e6))
    guarded = guard_hosts(guard_key(app, served), listener, flags)
    # No access log: it would show query strings, which are request content.
    return uvicorn.Config(guarded, log_level="warning", access_log=False, timeout_graceful_shutdown=3)
