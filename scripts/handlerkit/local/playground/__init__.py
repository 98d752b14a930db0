"""The routes that `serve` adds to the platform's: the playground page and OpenAPI."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from ...common.server.access import key_refusal
from ..openapi import openapi_document
from ..reloader import Served
from ..routes import json_response

STATIC = Path(__file__).parent / "static"
# The page never writes a reply as markup. This makes the browser refuse to, and keeps it off other hosts.
POLICY = "default-src 'self'; img-src 'self' blob:; media-src blob:; require-trusted-types-for 'script'"


def playground_routes(host: Served) -> list[BaseRoute]:
    async def page(_: Request) -> Response:
        return FileResponse(STATIC / "index.html", headers={"Content-Security-Policy": POLICY})

    async def handler(_: Request) -> Response:
        name, summary, note = _labels(host)
        facts = {"name": name, "server": host.server, "summary": summary, "demo": note if host.demo else None}
        return json_response(facts | {"interface": host.interface, "examples": list(host.examples.items())})

    async def status(_: Request) -> Response:
        return json_response({"version": host.version, "loading": host.loading, "error": host.error})

    async def openapi(_: Request) -> Response:
        name, summary, _note = _labels(host)
        return json_response(openapi_document(name, summary, host.interface, host.examples))

    return [
        Route("/playground", page),
        Route("/playground/handler.json", handler),
        Route("/playground/status.json", status),
        Mount("/playground/static", StaticFiles(directory=STATIC)),
        Route("/openapi.json", openapi),
    ]


def guard_key(app: ASGIApp, host: Served) -> ASGIApp:
    """The page itself holds nothing of the handler's, and must load to ask for the key."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        refusal = key_refusal(scope, host.key)
        if not refusal or path == "/playground" or path.startswith("/playground/static/"):
            await app(scope, receive, send)
            return
        response = json_response({"error": str(refusal), "kind": refusal.kind}, refusal.status)
        response.headers.update(refusal.headers)
        await response(scope, receive, send)

    return guarded


def _labels(host: Served) -> tuple[str, str, str]:
    try:
        return host.handler.name, host.handler.manifest.summary, host.handler.manifest.demo.note
    except ValueError:  # Under --reload the manifest may be broken from the start. The status says how.
        return host.handler.name, "", ""
