"""The platform's HTTP routes around a handler (huggingface-inference-toolkit 0.5.6)."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Protocol, runtime_checkable

import anyio
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from ..container import request_rules
from ..errors import RequestFailed
from .endpoint import StartFailed

MAX_BODY_BYTES = 400_000_000  # The largest media item, 256 MB, is 363 MB as line-wrapped base64 in JSON.
ABANDON_EVERY_SECONDS = 0.2


class Backend(Protocol):
    """A `LocalEndpoint`, or something that stands in front of one."""

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any: ...


@runtime_checkable
class _Supervised(Protocol):
    """What a backend may offer beyond `post`."""

    def trouble(self) -> str | None: ...

    def abandon(self) -> None: ...


class _TooLarge(RequestFailed):
    kind = "too-large"

    def __init__(self, most: int) -> None:
        super().__init__(f"The body is over the limit of {most / 1e6:g} MB.", "Send less, or raise --max-body-mb.")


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
            body = await _read_body(request, max_body_bytes)
        except _TooLarge as error:
            return json_response({"error": str(error)}, 413)
        except (ValueError, ClientDisconnect) as error:
            return json_response({"error": str(error)}, 400)
        return await _Call(endpoint, request, body).respond(one_at_a_time)

    routes = [
        *extra_routes,
        *(Route(path, health) for path in ("/", "/health")),
        *(Route(path, predict, methods=["POST"]) for path in ("/", "/predict")),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes)


async def _read_body(request: Request, most: int) -> bytes:
    """Starlette's own limit would answer in plain text that names no fix, and its `body()` holds two copies."""
    if int(request.headers.get("content-length", 0)) > most:
        raise _TooLarge(most)
    body = io.BytesIO()
    async for chunk in request.stream():
        if body.tell() + len(chunk) > most:
            raise _TooLarge(most)
        body.write(chunk)
    return body.getvalue()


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
            return json_response({"error": str(error)}, 400)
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


def json_response(value: Any, status: int = 200) -> Response:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    # A message may quote half a surrogate pair, and its backslash form is also its JSON form.
    return Response(text.encode(errors="backslashreplace"), status, media_type=request_rules.JSON)
