"""Host a handler's bundle on this machine under the platform's rules, with a playground and OpenAPI."""

import argparse
import contextlib
import ipaddress
import math
import re
import socket

import uvicorn
from starlette.types import ASGIApp

from .. import output
from ..checks.packages.drift import announce_drift
from ..errors import Failure, UsageError
from ..local.hosts import HostGuard, host_name
from ..local.playground import playground_routes
from ..local.reloader import Host
from ..local.routes import MAX_BODY_BYTES, create_app
from ..local.signals import interrupt_on_signals
from ..workspace import find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", metavar="N", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--demo", action="store_true", help="load the manifest's small stand-in model")
    parser.add_argument("--reload", action="store_true", help="load the handler again after every edit")
    parser.add_argument(
        "--allow-host",
        metavar="NAME",
        type=_host_name,
        action="append",
        default=[],
        help="admit requests whose Host or Origin has this name; may be repeated",
    )
    parser.add_argument(
        "--max-body-mb",
        metavar="MB",
        type=_megabytes,
        default=MAX_BODY_BYTES / 1e6,
        help="refuse a larger request (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name)
    announce_drift(handler)
    with (
        interrupt_on_signals(),
        # The port comes first: a clash should not cost a model load, and early requests wait for the load.
        _listen(args.host, args.port) as listener,
        Host(handler, demo=args.demo, reload=args.reload) as host,
    ):
        app: ASGIApp = create_app(host, playground_routes(host), max_body_bytes=round(args.max_body_mb * 1e6))
        if _is_loopback(listener) or args.allow_host:
            app = HostGuard(app, args.allow_host, args.host)
        url = _url(listener)
        output.note(f"Serving {handler.name}. Try it at {url}/playground, and stop it with Ctrl-C.")
        with contextlib.suppress(KeyboardInterrupt):
            output.result(url)
            _Server(app, host).run([listener])
    return 0


def _host_name(text: str) -> str:
    name = host_name(text)
    if not re.fullmatch(r"[\w.:-]+", name):
        raise argparse.ArgumentTypeError(f"{text!r} is not a host. Write one like dev.example.com or [fd00::1].")
    return name


def _megabytes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) * 1e6 < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size. Give a number above 0, such as 50.")


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, host: Host) -> None:
        # No access log: it would show query strings, which are request content.
        super().__init__(uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=3))
        self._host = host

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._host.close()  # Ends a generation under way, which Ctrl-C would otherwise wait for.
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"--port is {port}, but must be from 0 to 65535.", "Choose another, or 0 for a free one.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise Failure(
            f"Cannot listen on {host}:{port}: {error.strerror}.", "Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does this only for its own sockets.
    if not _is_loopback(listener):
        output.note("warning: the server asks for no token, so anyone who can reach this address can call it.")
    return listener


def _is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"
