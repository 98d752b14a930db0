"""Server-sent events, and the form that `InferenceClient.text_generation` reads in them."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import Response, StreamingResponse

from ..piece import Piece
from .job import Stream, sole_reply, text_of
from .replies import HttpError

KEEP_ALIVE = ": keep-alive\n\n"
NO_TOKEN = -1


def event(data: Any, name: str | None = None) -> str:
    line = f"data: {json.dumps(data)}\n\n"  # In ASCII, since some clients also split lines at U+2028 and U+0085.
    if name:
        return f"event: {name}\n{line}"
    return line


def event_response(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


async def generation_events(stream: Stream, error_body: Callable[[HttpError], dict[str, Any]]) -> AsyncIterator[str]:
    """An event for each piece, and then `reply` or `error`."""
    index = 0
    try:
        async for pieces in stream:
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
        yield event(error_body(error) | {"status": error.status, "error_type": error_type}, "error")
    else:
        yield event(_last_event(index, stream.reply), "reply")


def _token_event(index: int, piece: Piece) -> dict[str, Any]:
    token_id = NO_TOKEN if piece.token is None else piece.token
    token = {"id": token_id, "text": piece.text, "logprob": piece.logprob, "special": piece.special}
    return {"index": index, "token": token, "generated_text": None, "details": None}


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
