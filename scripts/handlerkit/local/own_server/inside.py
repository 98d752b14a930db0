"""The server's process: the bundle's own `common.server`, with the playground beside it."""

import argparse
import contextlib
import functools
import importlib
import os
import socket
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from ...common.hosting import worker
from ..playground import guard_key, playground_routes
from ..reloader import Served
from ..staging import locate

LOADED = b'{"reply": null}'  # In the form of `worker.py`'s answers, as a failure is.


@dataclass(frozen=True)
class Orders:
    served: Served
    folder: Path
    sources: Mapping[str, Path]
    flags: argparse.Namespace


def main(tool_descriptor: int, listener_descriptor: int) -> None:
    tool = Connection(tool_descriptor)
    orders: Orders = tool.recv()
    threading.Thread(target=_end_with, args=(tool,), daemon=True).start()
    for descriptor in (tool_descriptor, listener_descriptor):
        os.set_inheritable(descriptor, False)
    try:
        process = _start(orders, socket.socket(fileno=listener_descriptor))
    except Exception as error:
        tool.send_bytes(worker.failure(error, with_traceback=True))
        os._exit(1)
    tool.send_bytes(LOADED)
    process.wait()


def _start(orders: Orders, listener: socket.socket) -> Any:
    served = orders.served
    run = _import_from(orders.folder, "common.server.run")
    service = run.make_service(served.handler.name, served.handler.manifest.summary, orders.flags)
    service.locate = functools.partial(locate, orders.folder, orders.sources)
    playground, server = guard_key(Router(playground_routes(served)), served), run.create_app(service)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        chosen = playground if scope["path"].startswith("/playground") else server
        await chosen(scope, receive, send)

    served.loading = True
    process = run.Process(service, app, listener, orders.flags)
    process.load(orders.folder)
    served.version += 1
    served.loading = False
    return process


def _import_from(folder: Path, module: str) -> Any:
    """The server must be the bundle's own copy, whose classes are the ones that the handler uses."""
    sys.path.insert(0, str(folder))
    importlib.import_module("common")
    del sys.path[0]  # Until the server has its libraries, which the handler's modules could hide.
    return importlib.import_module(module)


def _end_with(tool: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        tool.recv_bytes()
    os._exit(0)
