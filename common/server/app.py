"""The app, and its native routes: the platform's, and those for health, metrics and discovery."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..endpoint import Endpoint
from ..errors import Refusal
from ..fields import show
from ..hosting.parser import asks_to_stream
from ..hosting.worker import MODULE_NAME
from ..piece import Piece
from . import metrics, openai, rules, sound_reply
from .access import key_refusal
from .bodies import releasing_shares
from .call import HttpCall, sole_reply, text_of
from .openapi import own_document
from .options import HEALTH_ROUTE, LIVE_ROUTE
from .realtime import route as realtime
from .realtime.wire import PATH as REALTIME_PATH
from .replies import KEEP_ALIVE, HttpError, event, event_response, http_error, json_response
from .service import Service, service_of

NO_TOKEN = -1


def create_app(service: Service) -> Starlette:
    routes = [
        Route("/", _root, methods=["GET", "POST"]),
        Route("/predict", _predict, methods=["POST"]),
        Route(HEALTH_ROUTE, _health),
        Route(LIVE_ROUTE, _live),
        Route("/metrics", _metrics),
        Route("/info", _info),
        Route("/openapi.json", _openapi),
        *openai.ROUTES,
        *realtime.ROUTES,
    ]
    # The last is for a bug in a route. Starlette raises that one again, so it is logged.
    handlers = dict.fromkeys((HttpError, Refusal, HTTPException, Exception), _on_error)
    middleware = [Middleware(_Gate, service), Middleware(releasing_shares)]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
    app.state.service = service
    return app


async def _root(request: Request) -> Response:
    if request.method == "POST":
        return await _predict(request)
    return await _health(request)


async def _predict(request: Request) -> Response:
    service = service_of(request)
    body = await _read_payload(request)
    if _take_stream_flag(service, body):
        call = await service.stream(request, body)
        return event_response(_events(request, call))
    reply = await service.answer(request, body)
    accept = request.headers.get("accept", "")
    if accept in rules.IMAGE_TYPES:
        return Response(await asyncio.to_thread(rules.encode_image, reply, accept), media_type=accept)
    return sound_reply.as_file(reply, accept) or json_response(reply)


async def _read_payload(request: Request) -> Any:
    service = service_of(request)
    content_type = rules.usual_spelling(request.headers.get("content-type"))
    raw = await service.read(request, is_json=content_type == rules.JSON)
    query = dict(request.query_params)
    return await rules.off_loop(len(raw), rules.admit, raw, content_type, query, service.queue.read_image)


def _take_stream_flag(service: Service, body: Any) -> bool:
    """Whether the body asks for events. An `Endpoint` would refuse the field, and other handlers still get it."""
    if not isinstance(body, dict):
        return False
    if not isinstance(service.handler, Endpoint):
        layers = [body.get("parameters"), body]
        return any(layer.get("stream") is True for layer in layers if isinstance(layer, dict))
    if "stream" in service.field_names():
        return False
    inputs = body.get("inputs")
    items = inputs if isinstance(inputs, list) else [inputs]
    layers = [body.get("parameters"), *items[: service.queue.max_batch_items], body]
    return asks_to_stream([layer.pop("stream", None) for layer in layers if isinstance(layer, dict)])


async def _events(request: Request, call: HttpCall) -> AsyncIterator[str]:
    """An event for each piece, in the form that `InferenceClient.text_generation` reads, then `reply` or `error`."""
    index = 0
    try:
        async for pieces in call.pieces():
            events = []
            for piece in pieces:
                if isinstance(piece, Piece):
                    events.append(event(_token_event(index, piece)))
                    index += 1
                else:
                    events.append(event(piece, "handler"))
            yield "".join(events) or KEEP_ALIVE
    except HttpError as error:
        error_type = "validation" if error.status == 400 else "generation"  # It picks the client's exception.
        body = service_of(request).error_body(request, error)
        yield event(body | {"status": error.status, "error_type": error_type}, "error")
    else:
        yield event(_last_event(index, call.reply), "reply")


def _token_event(index: int, piece: Piece) -> dict[str, Any]:
    token_id = NO_TOKEN if piece.token is None else piece.token
    token = {"id": token_id, "text": piece.text, "logprob": piece.logprob, "special": piece.special}
    data: dict[str, Any] = {"index": index, "token": token, "generated_text": None, "details": None}
    if piece.reasoning:  # Beside the token, whose texts must join to `generated_text`.
        data["reasoning_content"] = piece.reasoning
    if piece.top_tokens:
        data["top_tokens"] = piece.top_tokens
    return data


def _last_event(index: int, body: Any) -> dict[str, Any]:
    reply = sole_reply(body)
    usage, details = _object(reply, "usage"), _object(reply, "details")
    summary = {
        "finish_reason": details.get("finish_reason", reply.get("finish_reason")),
        "generated_tokens": usage.get("completion_tokens", index),
        "input_length": usage.get("prompt_tokens"),
        "seed": details.get("seed"),
    }
    closing = _token_event(index, Piece("", special=True))
    return closing | {"generated_text": text_of(body), "details": summary, "reply": body}


def _object(reply: dict[str, Any], key: str) -> dict[str, Any]:
    value = reply.get(key)
    if isinstance(value, dict):
        return value
    return {}


async def _health(request: Request) -> Response:
    service_of(request).require_health()
    return PlainTextResponse("Ok")


async def _live(request: Request) -> Response:
    service_of(request).require_life()
    return PlainTextResponse("Ok")


async def _metrics(request: Request) -> Response:
    service = service_of(request)
    return Response(service.metrics.text(*service.load()), media_type=metrics.CONTENT_TYPE)


async def _info(request: Request) -> Response:
    service = service_of(request)
    abilities = service.queue.abilities
    openai_paths, _ = openai.describe(service)
    routes = ["/", "/predict", *openai_paths]
    live = None
    if abilities.live:
        routes.append(REALTIME_PATH)
        live = service.handler.describe()["live"]
    offer = {"streams": abilities.streams, "concurrent": abilities.concurrent, "live": live, "routes": routes}
    return json_response({"server": "handlerkit", "name": service.name} | offer)


async def _openapi(request: Request) -> Response:
    service = service_of(request)
    interface = None
    if isinstance(service.handler, Endpoint):
        interface = service.handler.describe() | {"doc": getattr(sys.modules.get(MODULE_NAME), "__doc__", None) or ""}
    document = own_document(service.name, service.summary, interface, keyed=bool(service.settings.api_key))
    paths, schemas = openai.describe(service)
    document["paths"] |= paths
    document["components"]["schemas"] |= schemas
    return json_response(document)


async def _on_error(request: HTTPConnection, raised: Exception) -> Response:
    error = _as_http_error(request, raised)
    body = openai.error_body_on(request.scope["path"], error) or service_of(request).error_body(request, error)
    response = json_response(body, error.status)
    response.headers.update(error.headers)
    if isinstance(raised, HTTPException):
        response.headers.update(raised.headers or {})
    if isinstance(raised, HttpError):
        raised.__traceback__ = None  # Its frames hold the call, which holds it: only the collector would free them.
    return response


def _as_http_error(request: HTTPConnection, raised: Exception) -> HttpError:
    if isinstance(raised, HttpError):
        return raised
    if isinstance(raised, HTTPException):
        problem = f"{raised.detail}: {request.scope['method']} {show(request.scope['path'])}."
        return HttpError(raised.status_code, problem, "/openapi.json lists the routes.", kind="no-route")
    return http_error(raised)


class _Gate:
    """Asks for the key, and counts the responses."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["method"] == "POST":
                self._service.metrics.responses.labels(message["status"]).inc()
            await send(message)

        app = self._app
        error = key_refusal(scope, self._service.settings.api_key)
        if error:
            app = await _on_error(HTTPConnection(scope), error)
        await app(scope, receive, send_and_count)
