"""`serve` under the platform's rules (huggingface-inference-toolkit 0.5.6). This process answers HTTP itself."""

import argparse
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from typing import Any

import anyio
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import ASGIApp
from starlette.websockets import WebSocket

from .. import output
from ..common import env
from ..common.hosting.call import stop_after
from ..common.server import rules
from ..common.server.access import guard_hosts
from ..common.server.options import MAX_BODY_BYTES
from ..common.server.realtime import wire
from ..common.server.replies import HttpError, json_response, read_body, wants_crash
from ..errors import RequestFailed
from ..workspace import Handler
from .endpoint import Crashed, LocalEndpoint, Running
from .playground import Served, guard_key, playground_routes
from .staging import StartFailed

POLL_SECONDS = 0.05
PING_SECONDS = 3
ABANDON_EVERY_SECONDS = 0.2


class PlatformServer:
    """Like the platform, it stops no request that a client still waits for. It only reports one that is stuck."""

    def __init__(self, served: Served, listener: socket.socket, flags: argparse.Namespace) -> None:
        self._served, self._listener, self._flags = served, listener, flags
        self._endpoint: LocalEndpoint | None = None
        self._http = ExitStack()
        self._ping = threading.Thread()
        self._pinging = threading.Lock()

    def load(self, handler: Handler) -> None:
        self._endpoint = LocalEndpoint(handler, demo=self._served.demo, as_platform=True)

    def resume(self) -> None:
        if self._served.version == 1:  # Until then, clients wait in the socket's backlog.
            routes = playground_routes(self._served)
            app = create_app(self, routes, max_body_bytes=round(self._flags.max_body_mb * 1e6))
            self._http.enter_context(serve_in_thread(guard_key(app, self._served), self._listener, self._flags))

    def has_ended(self) -> bool:
        return False  # `Child` starts the handler's process again by itself.

    def unload(self) -> None:
        endpoint, self._endpoint = self._endpoint, None
        if endpoint:
            endpoint.close()

    def close(self) -> None:
        self._served.error = "The server is stopping."
        with self._http:
            self.unload()  # First, or the HTTP server would wait for a generation under way.

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any:
        while True:
            endpoint = self._await_endpoint()
            started, outcome = time.monotonic(), "Refused"
            try:
                reply = endpoint.post(body, content_type, query)
                outcome = "Answered"
                return reply
            except RequestFailed:
                if endpoint is self._endpoint:
                    raise
                outcome = "Interrupted"  # By a reload, so the new code gets the request.
            finally:
                output.note(f"{outcome} a request in {time.monotonic() - started:.2f} s")

    def trouble(self) -> str | None:
        """What keeps the handler from answering, if anything. One that is down is started again."""
        endpoint = self._endpoint
        if endpoint is None:
            return self._served.error or "The handler is reloading."
        with self._pinging:
            if not self._ping.is_alive():
                self._ping = threading.Thread(target=endpoint.child.ping, daemon=True)
                self._ping.start()
            ping = self._ping
        ping.join(PING_SECONDS)
        if endpoint.child.down:
            return f"The handler cannot restart: {endpoint.child.down}"
        if ping.is_alive() or not endpoint.child.loaded:
            return "The handler is restarting. If that does not end, see the log."
        if _is_stuck(endpoint):
            return (
                f"A request has run for more than {_patience(endpoint):g} s, so the handler seems stuck. "
                "End that request, or raise REQUEST_TIME_LIMIT."
            )
        return None

    def abandon(self) -> None:
        """Nobody waits for the request under way. A restart costs a model load, so it is kept for a stuck handler."""
        endpoint = self._endpoint
        if endpoint is None or endpoint.child.busy_since is None:
            return
        if _is_stuck(endpoint):
            endpoint.child.process.popen.kill()
        else:
            endpoint.child.cancel()

    def _await_endpoint(self) -> LocalEndpoint:
        while True:
            endpoint, error = self._endpoint, self._served.error
            if error:
                raise StartFailed(error)
            if endpoint and not self._served.loading:
                return endpoint
            time.sleep(POLL_SECONDS)


def _is_stuck(endpoint: LocalEndpoint) -> bool:
    since = endpoint.child.busy_since
    return since is not None and time.monotonic() - since > _patience(endpoint)


def _patience(endpoint: LocalEndpoint) -> float:
    """A hand-written handler has no time limit of its own, so it is held to the usual one."""
    time_limit = endpoint.child.time_limit
    if time_limit is None:
        time_limit = env.Settings().request_time_limit
        with suppress(ValueError):
            time_limit = env.load_settings(env.Settings, endpoint.child.environ).request_time_limit
    return stop_after(time_limit)


@contextmanager
def serve_in_thread(app: ASGIApp, listener: socket.socket, flags: argparse.Namespace) -> Iterator[None]:
    """It leaves `listener` open."""
    guarded = guard_hosts(app, listener, flags)
    # No access log: it would show query strings, which are request content.
    config = uvicorn.Config(guarded, log_level="warning", access_log=False, timeout_graceful_shutdown=3)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def create_app(
    endpoint: PlatformServer | Running, extra_routes: Sequence[BaseRoute] = (), *, max_body_bytes: int = MAX_BODY_BYTES
) -> Starlette:
    """The caller keeps `endpoint` and closes it. `extra_routes` are matched before the platform's."""
    one_at_a_time = anyio.CapacityLimiter(1)

    async def health(_: Request) -> Response:
        if isinstance(endpoint, PlatformServer):
            trouble = await anyio.to_thread.run_sync(endpoint.trouble, abandon_on_cancel=True)
            if trouble:
                return json_response({"error": trouble}, 503)
        return PlainTextResponse("Ok")

    async def metrics(_: Request) -> Response:
        load = one_at_a_time.statistics()
        sizes = {"inf_batch_current_size": load.borrowed_tokens, "inf_queue_size": load.tasks_waiting}
        return PlainTextResponse("".join(f"{name} {size}\n" for name, size in sizes.items()))

    async def predict(request: Request) -> Response:
        try:
            rules.require_acceptable(request.headers.get("accept"))
            body = await read_body(request, max_body_bytes)
        except HttpError as error:
            return json_response({"error": str(error)}, error.status)
        except ValueError as error:
            return json_response({"error": str(error)}, 400)
        return await _Call(endpoint, request, body).respond(one_at_a_time)

    routes = [
        *extra_routes,
        *(Route(path, health) for path in ("/", "/health")),
        *(Route(path, predict, methods=["POST"]) for path in ("/", "/predict")),
        Route("/metrics", metrics),
        WebSocketRoute(wire.PATH, _refuse_call),
    ]
    return Starlette(routes=routes)


async def _refuse_call(socket: WebSocket) -> None:
    fix = 'Serve it with `--server handlerkit`, and deploy it with server = "handlerkit" under [deploy].'
    await wire.turn_away(socket, HttpError(404, "The platform's server holds no live calls.", fix, kind="no-route"))


class _Call:
    """One request. If its client leaves, it gives up its place in the queue, or is cut short."""

    def __init__(self, endpoint: PlatformServer | Running, request: Request, body: bytes) -> None:
        self._endpoint, self._request, self._body = endpoint, request, body
        self._running = False

    async def respond(self, turn: anyio.CapacityLimiter) -> Response:
        response = json_response({"error": "The client has left."}, 400)
        async with AsyncExitStack() as held, anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_client, tasks.cancel_scope)
            # The turn is held until the watcher has ended, or it might abandon the next client's request.
            await held.enter_async_context(turn)
            self._running = True
            response = await self._post()
            tasks.cancel_scope.cancel()
        return response

    async def _post(self) -> Response:
        content_type, query = self._request.headers.get("content-type"), dict(self._request.query_params)
        accept = self._request.headers.get("accept", "")
        try:
            # Abandoned if the server must stop, since a thread cannot be cancelled.
            reply = await anyio.to_thread.run_sync(
                self._endpoint.post, self._body, content_type, query, abandon_on_cancel=True
            )
            if accept in rules.IMAGE_TYPES:
                picture = await anyio.to_thread.run_sync(rules.encode_image, reply, accept)
                return Response(picture, media_type=accept)
        except (RequestFailed, ValueError) as error:
            body: dict[str, Any] = {"error": str(error)}
            if isinstance(error, Crashed) and wants_crash(self._request):
                body["crash"] = error.place
            return json_response(body, 400)
        except StartFailed as error:
            return json_response({"error": str(error)}, 503)
        return json_response(reply)

    async def _watch_client(self, waiting: anyio.CancelScope) -> None:
        await self._request.receive()  # After the body, the only message is the disconnect.
        if not self._running:
            waiting.cancel()
            return
        while isinstance(self._endpoint, PlatformServer):  # Repeated, since the handler may not have the request yet.
            await anyio.to_thread.run_sync(self._endpoint.abandon)
            await anyio.sleep(ABANDON_EVERY_SECONDS)
