"""The server's process. HTTP has a thread of its own, since some handlers can load only on the main one."""

import argparse
import asyncio
import functools
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

import uvicorn
from starlette.types import ASGIApp

from .. import env, machine
from ..engines.meter import METERS
from ..errors import Fault
from ..hosting import logs, worker
from ..manifest import load_manifest
from . import options
from .access import guard_hosts
from .access_log import AccessLog, put_ids_in_errors
from .app import create_app
from .identify import identify_and_log
from .realtime.transport import ImpatientWebSocket
from .service import Service

log = logging.getLogger("handlerkit")

IDLE_CONNECTION_SECONDS = 75  # Longer than a proxy's usual minute, or it would reuse a connection as it closes.
# A tenth of Python's own. torch gives up the GIL at every operation, and then waits this long behind a busy thread.
GIL_TURN_SECONDS = 0.0005


def run(folder: Path, listener: socket.socket, args: argparse.Namespace) -> NoReturn:
    """Serve `folder/handler.py` until a signal. `args` are those of `options.add_arguments`."""
    logs.enable_logging()
    try:
        manifest = load_manifest(folder)
        service = make_service(manifest.deploy.name or manifest.repo or folder.name, manifest.summary, args)
    except Fault as error:
        log.error("%s", error)
        _exit(1)
    if not (options.is_loopback(listener) or service.settings.api_key):
        log.warning("API_KEY is not set, so anyone who can reach this address can call it.")
    process = Process(service, create_app(service), listener, args)
    try:
        process.load(folder)
    except BaseException:
        log.exception("The handler did not start")
        _exit(1)
    log.info("Serving at %s", options.url(listener))
    process.wait()


def make_service(name: str, summary: str, args: argparse.Namespace) -> Service:
    settings = env.load_settings(options.ServerSettings)
    return Service(name, settings, summary=summary, max_body_bytes=round(args.max_body_mb * 1e6))


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, app: ASGIApp) -> None:
        self._service, settings = service, service.settings
        websocket: Any = functools.partial(ImpatientWebSocket, patience=settings.max_idle_seconds)
        config = uvicorn.Config(
            identify_and_log(app, AccessLog(enabled=settings.access_log)),
            log_config=None,
            log_level="warning",
            access_log=False,  # It would show query strings, which are request content.
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            ws=websocket,
            ws_max_size=round(2 * settings.max_message_mb * 1e6),  # Up to this, the route can say what is wrong.
            ws_ping_timeout=None,  # A pong may wait behind sound. The pings still keep a proxy from closing.
            ws_per_message_deflate=False,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would cut each live call off. Those end by themselves, once the service is stopping."""
        while self._service.stopping and self._service.open_sockets:
            await asyncio.sleep(0.05)
        await super().shutdown(sockets)


class Process:
    """It answers from the moment that it is made. The first signal drains it, and the second ends it at once."""

    def __init__(self, service: Service, app: ASGIApp, listener: socket.socket, args: argparse.Namespace) -> None:
        self._service = service
        self._loaded = False
        logs.enable_logging()
        log.propagate = not log.handlers  # Or a handler's `basicConfig` would double every line.
        put_ids_in_errors()
        self._server = HttpServer(service, guard_hosts(app, listener, args, keyed=bool(service.settings.api_key)))
        self._http = threading.Thread(target=self._server.run, args=([listener],), name="http", daemon=True)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        self._http.start()
        # uvicorn imports as it starts, and a handler's own modules could hide those once its folder is on the path.
        while self._http.is_alive() and not self._server.started:
            time.sleep(0.005)

    def load(self, folder: Path) -> None:
        handler = worker.load_handler(str(folder), str(folder))
        for meter in METERS:
            meter.forget_tokens()  # A warm-up is no client's use of an adapter.
        self._service.open(handler)
        machine.dismiss_torch_threads()  # From here on, the model runs on the queue's threads.
        gc.collect()
        gc.freeze()  # Or each full collection would stop every stream while it walks the libraries' objects.
        sys.setswitchinterval(GIL_TURN_SECONDS)
        self._loaded = True

    def wait(self) -> NoReturn:
        while self._http.is_alive():
            self._http.join(0.5)  # Python runs signal handlers here, whichever thread the signal has woken.
        _exit(0 if self._service.stopping else 1)

    def _stop(self, *_: object) -> None:
        if self._service.stopping or not self._loaded:
            _exit(0)
        log.info("Stopping once %d requests are answered. A second signal stops at once.", sum(self._service.load()))
        self._service.stopping = True
        self._server.config.timeout_graceful_shutdown = round(self._service.queue.stuck_after)
        self._server.should_exit = True


def _exit(code: int) -> NoReturn:
    """Python's own exit would wait for the handler's threads, or abort if one is inside torch."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
