"""Reading a body, and sending JSON, server-sent events or an error."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response, StreamingResponse

from .. import machine
from ..errors import Busy, Explained, Fault, Refusal, out_of_gpu_memory
from ..hosting.worker import crash_of
from .rules import JSON

CLIENT_LEFT = 499  # Nobody receives it. The metrics show it, as nginx's logs do.
RETRY_AFTER_SECONDS = 1
STALLED_UPLOAD_SECONDS = 60.0
KEEP_ALIVE = ": keep-alive\n\n"


class HttpError(Explained):
    """What a client is told in place of a reply."""

    def __init__(self, status: int, problem: str, fix: str = "", *, kind: str | None = None) -> None:
        super().__init__(problem, fix, kind=kind)
        self.status = status
        self.crash: dict[str, Any] | None = None  # Where it was raised, unless it is a refusal.

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": str(RETRY_AFTER_SECONDS)}
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {}


def http_error(error: BaseException) -> HttpError:
    """A refusal or a plain ValueError is the client's doing. The result holds no frame, and so no request."""
    if machine.is_out_of_gpu_memory(error):  # In a hand-written handler.
        error = out_of_gpu_memory()
    if isinstance(error, Refusal):
        status = 503 if error.kind == Busy.kind else 400  # By its kind, which alone survives a private runtime.
        return HttpError(status, error.problem, error.fix, kind=error.kind)
    if isinstance(error, Fault):
        result = HttpError(500, error.problem, error.fix, kind=error.kind)
    elif isinstance(error, ValueError):
        result = HttpError(400, str(error) or "ValueError", kind=Refusal.kind)
    else:
        result = HttpError(500, str(error) or type(error).__name__, kind="bug")
    result.crash = crash_of(error)
    return result


def client_left() -> HttpError:
    return HttpError(CLIENT_LEFT, "The client has left.", kind="abandoned")


def wants_crash(request: HTTPConnection) -> bool:
    """The playground asks where a bug is. Only `handlerkit serve` tells."""
    return "x-handlerkit-debug" in request.headers


async def read_body(request: Request, most: int, on_growth: Callable[[int], None] | None = None) -> bytes:
    """Starlette's own limit would answer in plain text that names no fix, and its `body()` holds two copies."""
    if int(request.headers.get("content-length", 0)) > most:
        raise _too_large(most)
    try:
        with io.BytesIO() as body:  # Closed, since an error's traceback may outlive the request.
            async with asyncio.timeout(STALLED_UPLOAD_SECONDS) as patience:
                async for chunk in request.stream():
                    size = body.tell() + len(chunk)
                    if size > most:
                        raise _too_large(most)
                    if on_growth:
                        on_growth(size)
                    body.write(chunk)
                    patience.reschedule(asyncio.get_running_loop().time() + STALLED_UPLOAD_SECONDS)
            return body.getvalue()
    except ClientDisconnect:
        raise client_left() from None
    except TimeoutError:
        problem = f"Nothing more of the body came for {STALLED_UPLOAD_SECONDS:g} s."
        raise HttpError(408, problem, "Send the request again.", kind="stalled") from None


def json_response(value: Any, status: int = 200) -> Response:
    try:
        body = orjson.dumps(value)
    except orjson.JSONEncodeError:
        # A message may quote half a surrogate pair, and its backslash form is also its JSON form.
        body = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    return Response(body, status, media_type=JSON)


def event(data: Any, name: str | None = None) -> str:
    line = f"data: {json.dumps(data)}\n\n"  # In ASCII, since some clients also split lines at U+2028 and U+0085.
    if name:
        return f"event: {name}\n{line}"
    return line


def event_response(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


def _too_large(most: int) -> HttpError:
    problem = f"The body is over the limit of {most / 1e6:g} MB."
    return HttpError(413, problem, "Send less, or raise --max-body-mb.", kind="too-large")
