"""The platform's HTTP routes around a handler (huggingface-inference-toolkit 0.5.6)."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Protocol, runtime_checkable

import anyio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from ..common.server.options import MAX_BODY_BYTES as MAX_BODY_BYTES
from ..common.server.replies import HttpError, read_body, wants_crash
from ..common.server.replies import json_response as json_response
from ..container import request_rules
from ..errors import RequestFailed
from .endpoint import Crashed, StartFailed

ABANDON_EVERY_SECONDS = 0.2


class Backend(Protocol):
    """A `LocalEndpoint`, or something that stands in front of one."""

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any: ...


@runtime_checkable
class _Supervised(Protocol):
    """What a backend may offer beyond `post`."""

    def trouble(self) -> str | None: ...

    def abandon(self) -> None: ...


def create_app(
    endpoint: Backend, extra_routes: Sequence[BaseRoute] = (), *, max_body_bytes: int = MAX_BODY_BYTES
) -> Starlette:
    """The caller keeps `endpoint` and closes it. `extra_routes` are matched before the platform's."""
    one_at_a_time = anyio.CapacityLimiter(1)

    async def health(_: Request) -> Response:
        if isinstance(endpoint, _Supervised):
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
            request_rules.require_acceptable(request.headers.get("accept"))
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
    ]
    return Starlette(routes=routes)


class _Call:
    """One request. If its client leaves, it gives up its place in the queue, or is cut short."""

    def __init__(self, endpoint: Backend, request: Request, body: bytes) -> None:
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
            if accept in request_rules.IMAGE_TYPES:
                picture = await anyio.to_thread.run_sync(request_rules.encode_image, reply, accept)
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
        while isinstance(self._endpoint, _Supervised):  # Repeated, since the handler may not have the request yet.
            await anyio.to_thread.run_sync(self._endpoint.abandon)
            await anyio.sleep(ABANDON_EVERY_SECONDS)
