"""Bounds the memory of request bodies: as they arrive, before they are parsed, and for as long as they wait."""

import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from . import rules
from .options import ServerSettings
from .replies import HttpError, read_body

SMALL_BYTES = 1_000_000  # Such a body needs no share, so large ones never keep it out. The queue's length bounds these.
VALUE_BYTES = 100  # The most that Python takes for a parsed value, beside its text.
SHARE = "handlerkit.share"  # Its key in a request's scope.
_WIDE_ESCAPE = re.compile(rb"\\u0?[^0]")


@dataclass(eq=False)
class Share:
    """A body's bytes. They count while anything refers to this: the request until its response, or a call."""

    size: int


class Bodies:
    def __init__(self, settings: ServerSettings, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._max_values = settings.max_json_values
        self._total = round(settings.max_bodies_mb * 1e6)
        self._shares: weakref.WeakSet[Share] = weakref.WeakSet()

    async def read(self, request: Request, *, is_json: bool) -> bytes:
        """A share grows with the bytes that arrive, so a client cannot hold one by a Content-Length alone."""
        declared = int(request.headers.get("content-length", 0))
        if declared <= self._max_body_bytes:
            self._require_room(declared)
        raw = await read_body(request, self._max_body_bytes, lambda size: self._hold(request, size))
        if is_json:
            parsed_size = await rules.off_loop(len(raw), self._parsed_size, raw)
            self._hold(request, parsed_size)
        return raw

    def _parsed_size(self, raw: bytes) -> int:
        """A parser holds the GIL from start to end, which stalls every stream. So it gets only what passes this."""
        values, size = measure_json(raw, self._max_values)
        if values > self._max_values:
            problem = f"The body has over {self._max_values:,} JSON values (MAX_JSON_VALUES)."
            raise HttpError(413, problem, "Split it, or send an array of numbers as base64.", kind="too-large")
        most = max(self._total, self._max_body_bytes)
        if size > most:
            problem = f"The body would take {size / 1e6:,.0f} MB once parsed; the limit is {most / 1e6:g} MB."
            raise HttpError(413, problem, "Send less text, or raise MAX_BODIES_MB.", kind="too-large")
        return size

    def _hold(self, request: Request, size: int) -> None:
        request.scope.pop(SHARE, None)
        self._require_room(size)
        if size > SMALL_BYTES:
            request.scope[SHARE] = Share(size)
            self._shares.add(request.scope[SHARE])

    def _require_room(self, size: int) -> None:
        if size <= SMALL_BYTES:
            return
        held = sum(share.size for share in self._shares)
        if held and held + size > self._total:
            problem = f"The server is busy, and holds {held / 1e6:,.0f} MB of other requests' bodies (MAX_BODIES_MB)."
            raise HttpError(429, problem, "Try again shortly.", kind="queue-full")


def releasing_shares(app: ASGIApp) -> ASGIApp:
    """uvicorn keeps a request's scope for as long as its connection is idle."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        finally:
            scope.pop(SHARE, None)

    return respond


def measure_json(raw: bytes, most_values: int) -> tuple[int, int]:
    """The values in it, keys included, and at most how many bytes they take once parsed. It stops past `most_values`.

    One character beyond Latin-1 makes Python widen its whole string, which may be many blocks long.
    """
    values, text_bytes = 1, 0
    in_string = False
    open_length, open_width = 0, 1  # Of what has come since the last quotation mark.
    for block in _blocks_without_escaped_quotes(raw):
        pieces = block.split(b'"')
        outside_strings = b"".join(pieces[in_string::2])
        values += sum(map(outside_strings.count, b",:[{"))  # Each value but the first follows one of these.
        if values > most_values:
            break
        if len(pieces) % 2 == 0:
            in_string = not in_string

        open_length += len(pieces[0])
        open_width = max(open_width, _width(pieces[0]))
        if len(pieces) > 1:
            between = b"".join(pieces[1:-1])
            text_bytes += open_length * open_width + len(between) * _width(between)
            open_length, open_width = len(pieces[-1]), _width(pieces[-1])
    return values, values * VALUE_BYTES + text_bytes + open_length * open_width


def _blocks_without_escaped_quotes(raw: bytes) -> Iterator[bytes]:
    unfinished = b""  # A backslash that ended the block before.
    for block in rules.blocks(raw):
        block, unfinished = unfinished + block, b""
        if b"\\" in block:
            block = block.replace(b"\\\\", b"_").replace(b'\\"', b"_")
        if block.endswith(b"\\"):
            block, unfinished = block[:-1], b"\\"
        yield block


def _width(text: bytes) -> int:
    """The most bytes that Python takes for each of these."""
    if not text.isascii() or (b"\\" in text and _WIDE_ESCAPE.search(text)):
        return 4
    return 1
