"""What chat completions and completions share: a reply with `choices`, whole or in chunks."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from pydantic import Field, SkipValidation
from starlette.responses import Response

from ..call import HttpCall
from ..replies import KEEP_ALIVE, HttpError, event, event_response, json_response
from .forms import Form, error_body
from .generation import MAX_CALLS, GenerationForm
from .parts import Part, Reader, Usage, merged

DONE = "data: [DONE]\n\n"


class StreamOptions(Form):
    include_usage: bool = Field(default=False, description="true or false")
    continuous_usage_stats: bool = Field(default=False, description="true or false")

    ignored: ClassVar = ("include_obfuscation",)


class ChoicesForm(GenerationForm):
    n: int = Field(1, ge=1, le=MAX_CALLS, description=f"a whole number from 1 to {MAX_CALLS}")
    stream_options: StreamOptions = Field(StreamOptions(), description='an object, such as {"include_usage": true}')
    max_tokens: SkipValidation[int | None] = None  # The handler checks it.


class Choices:
    """One reply. A subclass says how a part is written as a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opening: ClassVar[dict[str, Any] | None] = None  # The first chunk of each choice.

    def __init__(self, model: str, form: ChoicesForm, reader: Reader) -> None:
        form.stream_options.handler_fields(declared=set())  # It refuses an unknown option.
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._samples, self._options, self.reader = form.n, form.stream_options, reader

    def choice(self, index: int, part: Part) -> dict[str, Any]:
        """Its keys but for `index` and `finish_reason`."""
        raise NotImplementedError

    def delta(self, index: int, part: Part) -> dict[str, Any]:
        return self.choice(index, part)

    async def whole(self, replies: list[Any]) -> Response:
        """`replies` has the samples of the first prompt, then those of the next."""
        if self.reader.logprobs:  # A batch may list a million tokens, and other streams must go on.
            return await asyncio.to_thread(self._whole, replies)
        return self._whole(replies)

    async def stream(self, calls: list[HttpCall]) -> Response:
        await calls[0].begin_stream()  # The others may be queued behind it.
        return event_response(self._events(calls))

    def _whole(self, replies: list[Any]) -> Response:
        parts = [self.reader.whole(reply) for reply in replies]
        choices = []
        for index, part in enumerate(parts):
            own_keys = part.others if len(parts) > 1 else {}
            choices.append(own_keys | _numbered(index, self.choice(index, part), part.finish_reason))
        others = dict(parts[0].others)
        if isinstance(others.get("warnings"), list):
            for part in parts[1:]:
                others["warnings"] = _union(others["warnings"], part.others.get("warnings", []))
        body = {"object": self.whole_object, "choices": choices, "usage": self._total(parts)}
        return json_response(others | self._head | body)

    def _chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": self.chunk_object, "choices": choices}

    async def _events(self, calls: list[HttpCall]) -> AsyncIterator[str]:
        if self.opening:
            for index in range(len(calls)):
                yield event(self._chunk([_numbered(index, self.opening, None)]))
        last_parts = [Part()] * len(calls)
        try:
            async for index, part in merged([self.reader.stream(call) for call in calls]):
                last_parts[index] = part
                yield self._event(index, part)
        except HttpError as error:
            yield event(error_body(error))
            return
        if self._options.include_usage:
            yield event(self._chunk([]) | {"usage": self._total(last_parts)})
        yield DONE

    def _event(self, index: int, part: Part) -> str:
        if not (part.has_content or part.others or part.finish_reason):
            return KEEP_ALIVE
        chunk = part.others | self._chunk([_numbered(index, self.delta(index, part), part.finish_reason)])
        if self._options.continuous_usage_stats and part.usage:
            chunk["usage"] = _counts(part.usage)
        return event(chunk)

    def _total(self, parts: list[Part]) -> dict[str, int] | None:
        """A prompt counts once, however many samples it has."""
        usages = [part.usage for part in parts if part.usage]
        if len(usages) < len(parts):
            return None
        read = sum(usage.prompt for usage in usages[:: self._samples])
        return _counts(Usage(read, sum(usage.completion for usage in usages)))


def _numbered(index: int, choice: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **choice, "finish_reason": finish_reason}


def _counts(usage: Usage) -> dict[str, int]:
    return {"prompt_tokens": usage.prompt, "completion_tokens": usage.completion, "total_tokens": sum(usage)}


def _union(known: list[Any], more: list[Any]) -> list[Any]:
    return known + [each for each in more if each not in known]
