"""Who may call a server: those who have its key, and no web page of another site.

A page can post to loopback, which shows in `Origin`, or point its own name at loopback, which shows in `Host`.
"""

import argparse
import hmac
import ipaddress
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..fields import show
from .options import HEALTH_ROUTE, host_name, is_loopback
from .replies import HttpError, json_response


def key_refusal(scope: Scope, key: str | None) -> HttpError | None:
    """None for a request that has the key, or needs none."""
    if not key or scope["type"] != "http":
        return None
    if scope["method"] in ("GET", "HEAD") and scope["path"] in ("/", HEALTH_ROUTE):
        return None
    headers = dict(scope["headers"])
    offered = [headers.get(b"x-api-key", b"")]
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        offered.append(token.strip())
    if any(hmac.compare_digest(each, key.encode()) for each in offered):
        return None
    fix = "Send API_KEY as `Authorization: Bearer KEY`, or as `X-API-Key: KEY`."
    return HttpError(401, "The key is missing or wrong.", fix, kind="unauthorized")


def guard_hosts(app: ASGIApp, listener: socket.socket, flags: argparse.Namespace) -> ASGIApp:
    """Starlette's TrustedHostMiddleware does not look at `Origin`, and its refusal names no fix."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        chosen = app
        problem = scope["type"] == "http" and _foreign_host(Headers(scope=scope), flags)
        if problem:
            chosen = json_response({"error": f"{problem} To admit it, name it with --allow-host."}, 403)
        await chosen(scope, receive, send)

    if is_loopback(listener) or flags.allow_host:
        return guarded
    return app  # On any other address, the server cannot know its own names unless it is told.


def _foreign_host(headers: Headers, flags: argparse.Namespace) -> str | None:
    host = headers.get("host", "localhost")  # Every browser sends one.
    name = host_name(host)
    if name not in ("localhost", flags.host.lower(), *flags.allow_host) and not _is_local_address(name):
        return f"The Host header is {show(host)}, which is not this machine."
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
