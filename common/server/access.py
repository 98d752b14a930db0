"""Who may call a server: those who have its key, and no web page of another site.

A page can post to loopback, which shows in `Origin`, or point its own name at loopback, which shows in `Host`.
"""

import argparse
import hmac
import ipaddress
import socket
from urllib.parse import unquote_to_bytes

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..fields import show
from .options import LIVE_ROUTE, PROBES, host_name, is_loopback
from .replies import HttpError, json_response

KEY_SUBPROTOCOL = "openai-insecure-api-key."  # A browser can set no other header of a WebSocket, and URLs are logged.


def key_refusal(scope: Scope, key: str | None) -> HttpError | None:
    """None for a request that has the key, or needs none."""
    if not key or scope["type"] == "lifespan":
        return None
    if scope.get("method") in ("GET", "HEAD") and scope["path"] in PROBES:
        return None
    headers = dict(scope["headers"])
    offered = [headers.get(b"x-api-key", b"")]
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        offered.append(token.strip())
    for subprotocol in scope.get("subprotocols", []):
        if subprotocol.startswith(KEY_SUBPROTOCOL):
            offered.append(unquote_to_bytes(subprotocol.removeprefix(KEY_SUBPROTOCOL)))
    if any(hmac.compare_digest(each, key.encode()) for each in offered):
        return None
    fix = "Send API_KEY as `Authorization: Bearer KEY`, or as `X-API-Key: KEY`."
    if scope["type"] == "websocket":
        fix += f" A browser sends the subprotocols `realtime` and `{KEY_SUBPROTOCOL}KEY`."
    return HttpError(401, "The key is missing or wrong.", fix, kind="unauthorized")


def guard_hosts(app: ASGIApp, listener: socket.socket, flags: argparse.Namespace, *, keyed: bool = False) -> ASGIApp:
    """Starlette's TrustedHostMiddleware does not look at `Origin`, and its refusal names no fix."""
    knows_its_names = is_loopback(listener) or bool(flags.allow_host)  # On any other address, it must be told.

    def find_problem(scope: Scope) -> str | None:
        # An orchestrator probes by the pod's address, and would restart a server that refused it.
        if scope["type"] == "lifespan" or scope["path"] == LIVE_ROUTE:
            return None
        headers = Headers(scope=scope)
        if knows_its_names:
            return _foreign_host(headers, flags) or _foreign_origin(headers, flags)
        # A browser keeps an HTTP reply from another site's page, but lets any page read a WebSocket.
        if scope["type"] == "websocket" and not keyed:
            return _foreign_origin(headers, flags)
        return None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        chosen = app
        problem = find_problem(scope)
        if problem:
            chosen = json_response({"error": f"{problem} To admit it, name it with --allow-host."}, 403)
        await chosen(scope, receive, send)

    return guarded


def _foreign_host(headers: Headers, flags: argparse.Namespace) -> str | None:
    host = headers.get("host", "localhost")  # Every browser sends one.
    name = host_name(host)
    if name not in ("localhost", flags.host.lower(), *flags.allow_host) and not _is_local_address(name):
        return f"The Host header is {show(host)}, which is not this machine."
    return None


def _foreign_origin(headers: Headers, flags: argparse.Namespace) -> str | None:
    host = headers.get("host", "localhost")
    for origin in headers.getlist("origin"):
        same_origin = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
        if not same_origin and host_name(origin) not in flags.allow_host:
            return f"The request comes from a page at {show(origin)}, which is not this server."
    return None


def _is_local_address(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
