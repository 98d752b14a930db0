"""The platform's HTTP routes around a handler (huggingface-inference-toolkit 0.5.6)."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import anyio
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from ..container import request_rules
from ..errors import RequestFailed
from .endpoint import StartFailed


class Backend(Protocol):
    """A `LocalEndpoint`, or something that stands in front of one."""

    def post(self, body: bytes, content_type: str | None, query: Mapping[str, str] | None = None) -> Any: ...


def create_app(endpoint: Backend, extra_routes: Sequence[BaseRoute] = ()) -> Starlette:
    """The caller keeps `endpoint` and closes it. `extra_routes` are matched before the platform's."""
    one_at_a_time = anyio.CapacityLimiter(1)

    async def health(_: Request) -> Response:
        return PlainTextResponse("Ok")

    async def metrics(_: Request) -> Response:
        load = one_at_a_time.statistics()
        sizes = {"inf_batch_current_size": load.borrowed_tokens, "inf_queue_size": load.tasks_waiting}
        return PlainTextResponse("".join(f"{name} {size}\n" for name, size in sizes.items()))

    async def predict(request: Request) -> Response:
        content_type, query = request.headers.get("content-type"), dict(request.query_params)
        try:
            request_rules.require_acceptable(request.headers.get("accept"))
            body = await request.body()
            # Abandoned if the server must stop, since a thread cannot be cancelled.
            reply = await anyio.to_thread.run_sync(
                endpoint.post, body, content_type, query, limiter=one_at_a_time, abandon_on_cancel=True
            )
        except (RequestFailed, ValueError, ClientDisconnect) as error:
            return json_response({"error": str(error)}, 400)
        except StartFailed as error:
            return json_response({"error": str(error)}, 503)
        return json_response(reply)

    routes = [
        *extra_routes,
        *(Route(path, health) for path in ("/", "/health")),
        *(Route(path, predict, methods=["POST"]) for path in ("/", "/predict")),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes)


def json_response(value: Any, status: int = 200) -> Response:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    # A message may quote half a surrogate pair, and its backslash form is also its JSON form.
    return Response(text.encode(errors="backslashreplace"), status, media_type=request_rules.JSON)
