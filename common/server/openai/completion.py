"""A handler's reply as a chat completion, whole or in chunks."""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from ...piece import Piece
from ..call import HttpCall, sole_reply, text_of
from ..replies import KEEP_ALIVE, HttpError, event
from .errors import bad_reply, error_body

DONE = "data: [DONE]\n\n"
_TRANSLATED = ("generated_text", "finish_reason", "usage")
_CUT_BY_TIME = "The reply was cut at REQUEST_TIME_LIMIT."


class Completion:
    def __init__(self, model: str) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, body: Any) -> dict[str, Any]:
        reply = _checked(body)
        message = {"role": "assistant", "content": reply["generated_text"], "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        completion = self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        return _other_keys(reply) | completion

    async def events(self, stream: HttpCall, *, with_usage: bool) -> AsyncIterator[str]:
        yield event(self._delta({"role": "assistant", "content": ""}))
        try:
            async for pieces in stream.pieces():
                text = "".join(piece.text for piece in pieces if isinstance(piece, Piece))
                if text:
                    yield event(self._delta({"content": text}))
                elif not pieces:
                    yield KEEP_ALIVE
            reply = _checked(stream.reply)
        except HttpError as error:
            yield event(error_body(error))
            return
        yield event(_other_keys(reply) | self._delta({}, _finish_reason(reply)))
        if with_usage:
            yield event(self._chunk([]) | {"usage": _usage(reply)})
        yield DONE

    def _delta(self, delta: dict[str, str], finish_reason: str | None = None) -> dict[str, Any]:
        return self._chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}])

    def _chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}


def _checked(body: Any) -> dict[str, Any]:
    if text_of(body) is None:
        raise bad_reply("a chat completion", "generated_text")
    return sole_reply(body)


def _finish_reason(reply: dict[str, Any]) -> str:
    if reply.get("finish_reason") in ("length", "time_limit"):
        return "length"
    return "stop"


def _usage(reply: dict[str, Any]) -> dict[str, int] | None:
    match reply.get("usage"):
        case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
            return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return None


def _other_keys(reply: dict[str, Any]) -> dict[str, Any]:
    others = {key: value for key, value in reply.items() if key not in _TRANSLATED}
    if reply.get("finish_reason") == "time_limit":
        others["warnings"] = [*others.get("warnings", []), _CUT_BY_TIME]
    return others
