"""What `serve` adds to either server: the playground's page, what it knows of the handler, and OpenAPI."""

import contextlib
import os
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Mount, Route, Router, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from ... import __version__, output
from ...common import env
from ...common.manifest import Server
from ...common.server.access import key_refusal
from ...common.server.openapi import platform_document
from ...common.server.realtime import wire
from ...common.server.replies import HttpError, json_response
from ...errors import Failure
from ...workspace import Handler
from ...workspace.request_file import read_requests
from ...workspace.shipped import describe

STATIC = Path(__file__).parent / "static"
# The page never writes a reply as markup. This makes the browser refuse to, and keeps it off other hosts.
POLICY = "default-src 'self'; img-src 'self' blob:; media-src blob:; require-trusted-types-for 'script'"


class Served:
    """The handler that is being served, and how its last load went."""

    def __init__(self, handler: Handler, *, demo: bool, server: Server) -> None:
        self.handler, self.demo, self.server = handler, demo, server
        self.interface: dict[str, Any] | None = None
        self.examples: dict[str, Any] = {}
        self.loading = True
        self.error: str | None = None
        self.version = 0  # Counts loads, so that the playground can follow them.
        self.key = env.read("API_KEY")

    def read_again(self) -> Handler:
        """A new `Handler`, since each keeps the manifest that it first read. A broken one leaves the key as it was."""
        handler = Handler(self.handler.folder)
        with contextlib.suppress(ValueError):
            self.key = env.read("API_KEY", {**handler.manifest.deploy.variables, **os.environ})
        return handler

    def describe(self, handler: Handler) -> None:
        self.handler, self.examples = handler, _examples(handler)
        try:
            self.interface = describe(handler)
        except Failure as error:
            self.interface = None
            output.note(f"warning: {error} The playground will have no form.")


def playground_routes(served: Served) -> list[BaseRoute]:
    async def page(_: Request) -> Response:
        return FileResponse(STATIC / "index.html", headers={"Content-Security-Policy": POLICY})

    async def handler(_: Request) -> Response:
        name, summary, note = _labels(served)
        facts = {"name": name, "server": served.server, "summary": summary, "demo": note if served.demo else None}
        return json_response(facts | {"interface": served.interface, "examples": list(served.examples.items())})

    async def status(_: Request) -> Response:
        return json_response({"version": served.version, "loading": served.loading, "error": served.error})

    async def openapi(_: Request) -> Response:
        name, summary, _note = _labels(served)
        return json_response(platform_document(name, summary, served.interface, served.examples, __version__))

    return [
        Route("/playground", page),
        Route("/playground/handler.json", handler),
        Route("/playground/status.json", status),
        Mount("/playground/static", StaticFiles(directory=STATIC)),
        Route("/openapi.json", openapi),
    ]


def playground_app(served: Served) -> ASGIApp:
    """The playground alone. Any other route gets a 503 that says why the handler did not start."""

    async def refuse_call(socket: WebSocket) -> None:
        await wire.turn_away(socket, HttpError(503, served.error or ""))

    routes = playground_routes(served)
    if served.error:
        routes.append(WebSocketRoute(wire.PATH, refuse_call))
        routes.append(Route("/{path:path}", json_response({"error": served.error}, 503)))
    return guard_key(Router(routes), served)


def guard_key(app: ASGIApp, served: Served) -> ASGIApp:
    """The page itself holds nothing of the handler's, and must load to ask for the key."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        refusal = key_refusal(scope, served.key)
        if not refusal or path == "/playground" or path.startswith("/playground/static/"):
            await app(scope, receive, send)
            return
        response = json_response({"error": str(refusal), "kind": refusal.kind}, refusal.status)
        response.headers.update(refusal.headers)
        await response(scope, receive, send)

    return guarded


def _labels(served: Served) -> tuple[str, str, str]:
    try:
        return served.handler.name, served.handler.manifest.summary, served.handler.manifest.demo.note
    except ValueError:  # Under --reload the manifest may be broken from the start. The status says how.
        return served.handler.name, "", ""


def _examples(handler: Handler) -> dict[str, Any]:
    examples: dict[str, Any] = {}
    for path in handler.examples:
        try:
            lines = read_requests(path)
        except (Failure, ValueError) as error:
            output.note(f"warning: left out an example. {error}")
            continue
        if len(lines) == 1:
            examples[path.stem] = lines[0].body
        else:
            examples |= {f"{path.stem} {line.number}": line.body for line in lines}
    return examples
