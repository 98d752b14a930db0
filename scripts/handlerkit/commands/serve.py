"""Host a handler's bundle on this machine under the platform's rules, with a playground and OpenAPI."""

import argparse
import contextlib
import ipaddress
import signal
import socket

import uvicorn

from .. import output
from ..errors import Failure, UsageError
from ..local.playground import playground_routes
from ..local.reloader import Host
from ..local.routes import create_app
from ..workspace import find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", metavar="N", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--demo", action="store_true", help="load the manifest's small stand-in model")
    parser.add_argument("--reload", action="store_true", help="load the handler again after every edit")


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Either signal removes the staged bundle.
    # The port comes first: a clash should not cost a model load, and early requests wait for the load.
    with _listen(args.host, args.port) as listener, Host(handler, demo=args.demo, reload=args.reload) as host:
        url = _url(listener)
        output.note(f"Serving {handler.name}. Try it at {url}/playground, and stop it with Ctrl-C.")
        output.result(url)
        with contextlib.suppress(KeyboardInterrupt):
            _Server(host).run([listener])
    return 0


class _Server(uvicorn.Server):
    def __init__(self, host: Host) -> None:
        app = create_app(host, playground_routes(host))
        # No access log: it would show query strings, which are request content.
        super().__init__(uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=3))
        self._host = host

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._host.close()  # Ends a generation under way, which Ctrl-C would otherwise wait for.
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"--port is {port}, but must be from 0 to 65535.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Failure(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does this only for its own sockets.
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        output.note("warning: the server asks for no token, so anyone who can reach this address can call it.")
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
