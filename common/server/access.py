"""Who may call a server: those who have its key, and no web page of another site. And the record of who did.

A page can post to loopback, which shows in `Origin`, or point its own name at loopback, which shows in `Host`.
"""

import argparse
import hmac
import ipaddress
import socket

from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..fields import show
from .access_log import CURRENT, ID_HEADER, POLLED, UNKNOWN, AccessLog, Entry, request_id
from .options import LIVE_ROUTE, PROBES, host_name, is_loopback
from .replies import CLIENT_LEFT, HttpError, json_response


def key_refusal(scope: Scope, key: str | None) -> HttpError | None:
    """None for a request that has the key, or needs none."""
    if not key or scope["type"] != "http":
        return None
    if scope["method"] in ("GET", "HEAD") and scope["path"] in PROBES:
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
        # An orchestrator probes by the pod's address, and would restart a server that refused it.
        is_guarded = scope["type"] == "http" and scope["path"] != LIVE_ROUTE
        problem = is_guarded and _foreign_host(Headers(scope=scope), flags)
        if problem:
            chosen = json_response({"error": f"{problem} To admit it, name it with --allow-host."}, 403)
        await chosen(scope, receive, send)

    if is_loopback(listener) or flags.allow_host:
        return guarded
    return app  # On any other address, the server cannot know its own names unless it is told.


def identify_and_log(app: ASGIApp, access_log: AccessLog) -> ASGIApp:
    """It goes outside every other layer, so that their refusals have an id and a line too."""

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        client, _ = scope.get("client") or (UNKNOWN, 0)
        entry = Entry(request_id(Headers(scope=scope).get(ID_HEADER)), client, scope["method"], status=CLIENT_LEFT)
        CURRENT.set(entry)  # It lasts as long as the request's task, in which uvicorn then logs a route's bug.

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                headers = [*message["headers"], (ID_HEADER.lower().encode(), entry.id.encode())]
                message = {**message, "headers": headers}
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            entry.route = _route(scope)
            is_playground = scope["method"] == "GET" and scope["path"].startswith("/playground")  # It polls.
            if not is_playground:
                access_log.write(entry)

    return logged


def _route(scope: Scope) -> str:
    """As it was declared, with no parameter filled in. A request that lacks the key was never routed."""
    for route in getattr(scope.get("app"), "routes", []):
        match, _ = route.matches(scope)
        if match is not Match.NONE:
            return str(route.path)
    return scope["path"] if scope["path"] in POLLED else UNKNOWN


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
