"""The outermost layer of the server, which gives each request and each call its id and its line in the log."""

from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access_log import CURRENT, ID_HEADER, POLLED, UNKNOWN, AccessLog, Entry, request_id
from .replies import CLIENT_LEFT

STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
SWITCHING_PROTOCOLS = 101


def identify_and_log(app: ASGIApp, access_log: AccessLog) -> ASGIApp:
    """It goes outside every other layer, so that their refusals have an id and a line too."""

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        client, _ = scope.get("client") or (UNKNOWN, 0)
        method = scope.get("method", "GET")  # A WebSocket's handshake is one.
        entry = Entry(request_id(Headers(scope=scope).get(ID_HEADER)), client, method, status=CLIENT_LEFT)
        CURRENT.set(entry)  # It lasts as long as the request's task, in which uvicorn then logs a route's bug.

        async def send_with_id(message: Message) -> None:
            if message["type"] in STARTS:
                entry.status = message.get("status", SWITCHING_PROTOCOLS)
                headers = [*message["headers"], (ID_HEADER.lower().encode(), entry.id.encode())]
                message = {**message, "headers": headers}
            elif message["type"] == "websocket.close" and entry.status == CLIENT_LEFT:
                entry.status = 403  # What uvicorn makes of a close before the handshake.
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            entry.route = _route(scope)
            is_playground = method == "GET" and scope["path"].startswith("/playground")  # It polls.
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
