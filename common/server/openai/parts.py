"""The way out of the routes that generate: a handler's reply as one `Part`, and its stream as several."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from ...piece import Piece
from ..call import HttpCall, sole_reply, text_of
from .forms import bad_reply

_CUT_BY_TIME = "The reply was cut at REQUEST_TIME_LIMIT."


class Token(NamedTuple):
    utf8: bytes
    logprob: float | None  # A prompt's first token has none.
    likeliest: tuple["Token", ...] = ()

    @property
    def text(self) -> str:
        """Part of a character is spelt as OpenAI does, so that different tokens never share a name."""
        try:
            return self.utf8.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.utf8)

    def entry(self) -> dict[str, Any]:
        """As chat completions and responses list it."""
        return self._alone() | {"top_logprobs": [each._alone() for each in self.likeliest]}

    def _alone(self) -> dict[str, Any]:
        return {"token": self.text, "logprob": self.logprob, "bytes": list(self.utf8)}


class Usage(NamedTuple):
    prompt: int
    completion: int


@dataclass(frozen=True)
class Part:
    """A stream's parts add up to the one part of the same reply sent whole."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # In the form of chat completions.
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None  # `stop`, `length` or `tool_calls`, in the last part.
    usage: Usage | None = None  # So far.
    others: dict[str, Any] = field(default_factory=dict)  # The handler's own keys, which pass through.

    @property
    def has_content(self) -> bool:
        return bool(self.text or self.reasoning or self.calls or self.tokens)


@dataclass(frozen=True)
class Reader:
    logprobs: bool
    raw: bool = False  # List the tokens of an echoed prompt, and the end-of-sequence token, as vLLM does.

    def whole(self, body: Any) -> Part:
        text = text_of(body)
        if text is None:
            raise bad_reply("OpenAI's form", "generated_text")
        others = dict(sole_reply(body))
        del others["generated_text"]
        usage = _usage(others.pop("usage", None))
        reasoning = others.pop("reasoning_content") if isinstance(others.get("reasoning_content"), str) else ""
        calls = others.pop("tool_calls") if _are_calls(others.get("tool_calls")) else []
        tokens = self._tokens(others.pop("details", None), usage) if self.logprobs else []

        ending = others.pop("finish_reason", None)
        if ending == "time_limit":
            others["warnings"] = [*others.get("warnings", []), _CUT_BY_TIME]
        finish_reason = "tool_calls" if calls else "stop"
        if ending in ("length", "time_limit"):
            finish_reason = "length"
        return Part(text, reasoning, calls, tokens, finish_reason, usage, others)

    async def stream(self, call: HttpCall) -> AsyncIterator[Part]:
        """An empty part says that the call is alive. The last has `finish_reason` and no content."""
        sent = _Sent(self.logprobs)
        async for arrived in call.pieces():
            if not arrived or not call.first_piece:  # A handler that cannot stream has more in its reply.
                yield Part()
                continue
            for are_events, run in itertools.groupby(arrived, lambda each: isinstance(each, dict)):
                if are_events:
                    for event in run:
                        yield Part(others=cast(dict[str, Any], event))
                else:
                    yield sent.add(cast(list[Piece], list(run)))
        whole = self.whole(call.reply)
        rest = sent.rest_of(whole)
        if rest.has_content:
            yield rest
        yield Part(finish_reason=whole.finish_reason, usage=whole.usage, others=whole.others)

    def _tokens(self, details: Any, usage: Usage | None) -> list[Token]:
        try:
            written = _listed(details["tokens"], details.get("top_tokens"))
            if self.raw:
                return _listed(details["prefill"], details.get("prefill_top_tokens")) + written
        except (KeyError, TypeError):
            raise bad_reply("logprobs", "details of its tokens") from None
        return written[: usage.completion if usage else None]


class _Sent:
    """What one stream has sent so far."""

    def __init__(self, logprobs: bool) -> None:
        self._logprobs = logprobs
        self._has_text = self._has_reasoning = False
        self._tokens = 0
        self._held: list[Piece] = []  # Tokens wait for text, since the last may be the end-of-sequence token.
        self._usage: Usage | None = None

    def add(self, pieces: list[Piece]) -> Part:
        chosen = []
        for piece in pieces:
            if piece.token is not None:
                self._held.append(piece)
                if piece.text or piece.reasoning:
                    chosen += self._held
                    self._held = []
        self._tokens += len(chosen)
        if chosen and chosen[0].prompt_tokens is not None:
            self._usage = Usage(chosen[0].prompt_tokens, self._tokens)
        text = "".join(piece.text for piece in pieces)
        reasoning = "".join(piece.reasoning for piece in pieces)
        self._has_text |= bool(text)
        self._has_reasoning |= bool(reasoning)
        tokens = [_chosen(piece) for piece in chosen] if self._logprobs else []
        return Part(text, reasoning, tokens=tokens, usage=self._usage)

    def rest_of(self, whole: Part) -> Part:
        text = "" if self._has_text else whole.text
        reasoning = "" if self._has_reasoning else whole.reasoning
        return Part(text, reasoning, whole.calls, whole.tokens[self._tokens :], usage=whole.usage)


async def merged(streams: list[AsyncIterator[Part]]) -> AsyncIterator[tuple[int, Part]]:
    """The parts as they come, each with its stream's index."""
    if len(streams) == 1:  # The usual case needs no tasks.
        async for part in streams[0]:
            yield 0, part
        return
    waiting = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
    try:
        while waiting:
            ready, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for task in ready:
                index, part = waiting.pop(task), task.result()
                if not part.finish_reason:
                    waiting[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, part
    finally:
        for task in waiting:
            task.cancel()


def _chosen(piece: Piece) -> Token:
    return Token(piece.token_bytes, piece.logprob, tuple(_listed(piece.top_tokens)))


def _listed(entries: Any, likeliest: Any = None) -> list[Token]:
    rows = zip(entries, likeliest or itertools.repeat(()), strict=False)
    return [Token(bytes(entry["bytes"]), entry["logprob"], tuple(_listed(row))) for entry, row in rows]


def _usage(usage: Any) -> Usage | None:
    match usage:
        case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
            return Usage(read, written)
    return None


def _are_calls(calls: Any) -> bool:
    """A handler may have a key of its own by that name."""
    return isinstance(calls, list) and all(map(_is_call, calls))


def _is_call(call: Any) -> bool:
    match call:
        case {"id": str(), "function": {"name": str(), "arguments": str()}}:
            return True
    return False
