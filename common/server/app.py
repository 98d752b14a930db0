"""The routes, and the key that guards them."""

import asyncio
import functools
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import Refusal
from ..fields import show
from . import metrics, openai, rules
from .events import event_response, generation_events
from .hosts import key_refusal
from .openapi import own_document
from .options import HEALTH_ROUTE
from .replies import HttpError, http_error, json_response
from .service import Service


def create_app(service: Service) -> Starlette:
    routes = [
        Route("/", _root, methods=["GET", "POST"]),
        Route("/predict", _predict, methods=["POST"]),
        Route(HEALTH_ROUTE, _health),
        Route("/metrics", _metrics),
        Route("/info", _info),
        Route("/openapi.json", _openapi),
        *openai.ROUTES,
    ]
    # The last is for a bug in a route. Starlette raises that one again, so it is logged.
    handlers = dict.fromkeys((HttpError, Refusal, HTTPException, Exception), _on_error)
    app = Starlette(routes=routes, middleware=[Middleware(_Gate, service)], exception_handlers=handlers)
    app.state.service = service
    return app


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _root(request: Request) -> Response:
    if request.method == "POST":
        return await _predict(request)
    return await _health(request)


async def _predict(request: Request) -> Response:
    service = _service(request)
    body = await _read_payload(request)
    if service.hosted.take_stream_flag(body):
        stream = await service.stream(request, body)
        return event_response(generation_events(stream, functools.partial(service.error_body, request)))
    reply = await service.answer(request, body)
    accept = request.headers.get("accept", "")
    if accept in rules.IMAGE_TYPES:
        return Response(await asyncio.to_thread(rules.encode_image, reply, accept), media_type=accept)
    return json_response(reply)


async def _read_payload(request: Request) -> Any:
    raw = await _service(request).read(request)
    content_type = rules.usual_spelling(request.headers.get("content-type"))
    admit = functools.partial(rules.admit, raw, content_type, dict(request.query_params))
    if content_type in rules.IMAGE_TYPES:  # A small file may hold many pixels.
        return await asyncio.to_thread(admit)
    return await rules.off_loop(len(raw), admit)


async def _health(request: Request) -> Response:
    _service(request).require_health()
    return PlainTextResponse("Ok")


async def _metrics(request: Request) -> Response:
    service = _service(request)
    return Response(service.metrics.text(*service.load()), media_type=metrics.CONTENT_TYPE)


async def _info(request: Request) -> Response:
    service = _service(request)
    hosted = service.hosted
    routes = ["/", "/predict", *openai.openapi_paths(hosted.handler)]
    offer = {"streams": hosted.streams, "concurrent": hosted.concurrent, "routes": routes}
    return json_response({"server": "handlerkit", "name": service.name} | offer)


async def _openapi(request: Request) -> Response:
    service = _service(request)
    more_paths = openai.openapi_paths(service.handler)
    keyed = bool(service.settings.api_key)
    return json_response(
        own_document(service.name, service.summary, service.hosted.interface(), more_paths, keyed=keyed)
    )


async def _on_error(request: Request, raised: Exception) -> Response:
    error = _as_http_error(request, raised)
    if request.scope["path"].startswith("/v1/"):
        response = json_response(openai.error_body(error), error.status)
    else:
        response = json_response(_service(request).error_body(request, error), error.status)
    response.headers.update(error.headers)
    if isinstance(raised, HTTPException):
        response.headers.update(raised.headers or {})
    if isinstance(raised, HttpError):
        raised.__traceback__ = None  # Its frames hold the job, which holds it: only the collector would free them.
    return response


def _as_http_error(request: Request, raised: Exception) -> HttpError:
    if isinstance(raised, HttpError):
        return raised
    if isinstance(raised, HTTPException):
        problem = f"{raised.detail}: {request.method} {show(request.scope['path'])}."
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
            app = await _on_error(Request(scope), error)
        await app(scope, receive, send_and_count)
