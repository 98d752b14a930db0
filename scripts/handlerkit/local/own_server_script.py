"""The calls that `own_server.py` makes in its child, which runs the bundle's `common.server` beside the playground."""

import argparse
import asyncio
import functools
import importlib
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send


def _import_from(folder: Path, package: str) -> None:
    """The folder leaves the path again, so that none of its other modules hides a library, or is found by mistake."""
    sys.path.insert(0, str(folder))
    importlib.import_module(package)
    del sys.path[0]


_import_from(Path(__file__).parents[2], "handlerkit")

from handlerkit.local.playground import Served, playground_app  # noqa: E402
from handlerkit.local.staging import locate  # noqa: E402
from handlerkit.workspace import Handler  # noqa: E402

POLL_SECONDS = 0.05


class _Front:
    """Chooses between the server and the playground, and holds requests and calls while the handler loads."""

    server: ASGIApp
    process: Any

    def show(self, served: Served) -> None:
        self._playground = playground_app(served)
        self._served = served

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        needs_handler = scope["type"] == "websocket" or scope["method"] == "POST"
        while needs_handler and self._served.loading:
            await asyncio.sleep(POLL_SECONDS)
        if self._served.error or scope["path"].startswith("/playground"):
            await self._playground(scope, receive, send)
        else:
            await self.server(scope, receive, send)


_front = _Front()


def listen(
    served: Served, handler: Handler, folder: Path, sources: Mapping[str, Path], port: int, flags: argparse.Namespace
) -> None:
    _import_from(folder, "common")  # The bundle's own copy, whose classes are the ones that the handler uses.
    run = importlib.import_module("common.server.run")
    service = run.make_service(handler.name, handler.manifest.summary, flags)
    service.locate = functools.partial(locate, folder, sources)
    listener = socket.socket(fileno=port)
    listener.set_inheritable(False)  # A process that the handler starts must not keep the port.
    _front.show(served)
    _front.server = run.create_app(service)
    _front.process = run.Process(service, _front, listener, flags)


def load(folder: Path) -> None:
    _front.process.load(folder)


def resume(served: Served) -> None:
    _front.show(served)


def run_until_stopped() -> None:
    _front.process.wait()
