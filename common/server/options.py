"""The server's flags, variables and socket. These are needed before any package is installed."""

import argparse
import contextlib
import ipaddress
import math
import re
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from ..errors import Fault
from ..fields import field

PORT = 8000
HEALTH_ROUTE = "/health"
LIVE_ROUTE = "/live"
PROBES = ("/", HEALTH_ROUTE, LIVE_ROUTE)
MAX_BODY_BYTES = 400_000_000  # The largest media item, 256 MB, is 363 MB as line-wrapped base64 in JSON.
BACKLOG = 2048


@dataclass(kw_only=True)
class ServerSettings:
    """A field's variable is its name in capitals."""

    api_key: str | None = field(None, "If set, every route but health and liveness needs it.", secret=True)
    max_concurrent_requests: int = field(32, "Most requests that share the model at one time.", ge=1, le=1024)
    max_queued_requests: int = field(256, "Most requests that wait for a place. The next gets 429.", ge=0)
    access_log: bool = field(True, "Log a line for each request.")
    max_bodies_mb: float = field(512.0, "Most megabytes of large bodies held at once. The next gets 429.", gt=0, le=1e6)
    max_json_values: int = field(1_000_000, "Most values in a JSON body, keys included.", ge=1)
    max_calls: int = field(8, "Most live calls at one time. A handler may hold fewer.", ge=1, le=1024)
    max_call_seconds: float = field(3600.0, "Longest live call.", gt=0)
    max_idle_seconds: float = field(120.0, "Longest that a call may send nothing, or read nothing.", gt=0, le=86_400)
    max_message_mb: float = field(16.0, "Largest message of a call.", gt=0, le=1000)
    max_waiting_seconds: float = field(30.0, "Most sound that waits in a call, each way. Its sender then waits.", gt=0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", metavar="N", type=int, default=PORT, help="0 picks a free one (default: %(default)s)")
    parser.add_argument(
        "--allow-host",
        metavar="NAME",
        type=_allowed_host,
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


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        problem = f"--port is {port}, but must be from 0 to 65535."
        raise Fault(problem, "Choose another, or 0 for a free one.", kind="usage")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise Fault(f"Cannot listen on {host}:{port}: {error.strerror}.", "Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does this only for its own sockets.
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"


def host_name(text: str) -> str:
    """The name or address in a URL or in `name:port`, in lower case. Empty if there is none."""
    if "://" not in text:
        text = f"//{text}"
    try:
        parts = urlsplit(text)
    except ValueError:
        return ""
    if "@" in parts.netloc:
        return ""
    return parts.hostname or ""


def _allowed_host(text: str) -> str:
    name = host_name(text)
    if not re.fullmatch(r"[\w.:-]+", name):
        raise argparse.ArgumentTypeError(f"{text!r} is not a host. Write one like dev.example.com or [fd00::1].")
    return name


def _megabytes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) * 1e6 < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size. Give a number above 0, such as 50.")
