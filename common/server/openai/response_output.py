"""A reply of /v1/responses: its items, and the events that build them. A whole reply is the last event's response."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..replies import KEEP_ALIVE, HttpError, event
from .forms import error_body
from .parts import Part, Usage

Event = dict[str, Any]


@dataclass
class _Text:
    """The message or the reasoning that is being written. Each is an item with one part."""

    kind: str  # Of the part: `output_text` or `reasoning_text`.
    id: str
    texts: list[str] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)

    def part(self) -> dict[str, Any]:
        part = {"type": self.kind, "text": "".join(self.texts)}
        if self.kind == "output_text":
            return part | {"annotations": [], "logprobs": list(self.logprobs)}
        return dict(part)

    def item(self, status: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        item = {"id": self.id, "status": status, "content": content}
        if self.kind == "output_text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}


class Output:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._head = settings | {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        self._items: list[dict[str, Any]] = []  # Those that are done.
        self._open: _Text | None = None
        self._logprobs: list[dict[str, Any]] = []  # Of the tokens that wait for the message.

    def whole(self, part: Part) -> dict[str, Any]:
        *_, last = self._events(part)
        return dict(last["response"])

    async def stream(self, parts: AsyncIterator[Part]) -> AsyncIterator[str]:
        numbers = itertools.count()

        def written(*events: Event) -> str:
            return "".join(event(each | {"sequence_number": next(numbers)}, each["type"]) for each in events)

        begun = self._response("in_progress")
        yield written(_event("created", response=begun), _event("in_progress", response=begun))
        try:
            async for part in parts:
                yield written(*self._events(part)) or KEEP_ALIVE
        except HttpError as raised:
            error = error_body(raised)["error"]
            failed = self._response("failed") | {"error": {"code": "server_error", "message": error["message"]}}
            # OpenAI documents the fields at the top, but its clients raise only for those under `error`.
            yield written(error | {"type": "error", "error": error}, _event("failed", response=failed))

    def _events(self, part: Part) -> Iterator[Event]:
        self._logprobs += [token.entry() for token in part.tokens]
        if part.reasoning:
            yield from self._write("reasoning_text", part.reasoning)
        if part.text:
            yield from self._write("output_text", part.text)
        for call in part.calls:
            yield from self._close("completed")
            yield from self._call(call)
        if part.finish_reason:
            yield from self._finish(part)
        elif part.others:
            yield _event("in_progress", response=part.others | self._response("in_progress"))

    def _write(self, kind: str, text: str) -> Iterator[Event]:
        if not self._open or self._open.kind != kind:
            yield from self._close("completed")
            self._open = _Text(kind, _new_id("msg" if kind == "output_text" else "rs"))
            yield _event("output_item.added", output_index=len(self._items), item=self._open.item("in_progress", []))
            yield _event("content_part.added", **self._place(self._open), part=self._open.part())
        self._open.texts.append(text)
        yield _event(f"{kind}.delta", **self._place(self._open), delta=text, logprobs=self._take_logprobs(self._open))

    def _close(self, status: str) -> Iterator[Event]:
        written, self._open = self._open, None
        if not written:
            return
        self._take_logprobs(written)
        part = written.part()
        yield _event(f"{written.kind}.done", **self._place(written), text=part["text"], logprobs=written.logprobs)
        yield _event("content_part.done", **self._place(written), part=part)
        yield self._done(written.item(status, [part]))

    def _call(self, call: dict[str, Any]) -> Iterator[Event]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        item = {"type": "function_call", "id": _new_id("fc"), "call_id": call["id"], "name": name}
        place = {"item_id": item["id"], "output_index": len(self._items)}
        opened = item | {"status": "in_progress", "arguments": ""}
        yield _event("output_item.added", output_index=len(self._items), item=opened)
        yield _event("function_call_arguments.delta", **place, delta=arguments)
        yield _event("function_call_arguments.done", **place, name=name, arguments=arguments)
        yield self._done(item | {"status": "completed", "arguments": arguments})

    def _finish(self, part: Part) -> Iterator[Event]:
        status = "incomplete" if part.finish_reason == "length" else "completed"
        if not self._items and not self._open:  # Clients expect a message, even if it is empty.
            yield from self._write("output_text", "")
        yield from self._close(status)
        response = part.others | self._response(status) | {"usage": _counts(part.usage)}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield _event(status, response=response)

    def _take_logprobs(self, written: _Text) -> list[dict[str, Any]]:
        """Only a message has a place for them, so it also lists the tokens of the reasoning and the calls."""
        if written.kind != "output_text":
            return []
        taken, self._logprobs = self._logprobs, []
        written.logprobs += taken
        return taken

    def _place(self, written: _Text) -> dict[str, Any]:
        return {"item_id": written.id, "output_index": len(self._items), "content_index": 0}

    def _done(self, item: dict[str, Any]) -> Event:
        self._items.append(item)
        return _event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _response(self, status: str) -> dict[str, Any]:
        unknown = {"error": None, "incomplete_details": None, "usage": None}
        return self._head | unknown | {"status": status, "output": list(self._items)}


def _event(name: str, /, **fields: Any) -> Event:
    return {"type": f"response.{name}", **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _counts(usage: Usage | None) -> dict[str, Any] | None:
    if usage is None:
        return None
    return {
        "input_tokens": usage.prompt,
        "output_tokens": usage.completion,
        "total_tokens": sum(usage),
        # The form requires these, which a handler does not count.
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
