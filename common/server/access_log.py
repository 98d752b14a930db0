"""A request's id and its line in the log. The boot server uses this too, so it needs no package."""

import contextlib
import logging
import re
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPMethod
from typing import Any

from .options import PROBES

log = logging.getLogger("handlerkit")

ID_HEADER = "X-Request-Id"
SAFE_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")  # Nothing in it can end a header, or a log's line or field.
UNKNOWN = "-"
POLLED = (*PROBES, "/metrics")


def request_id(offered: str | None) -> str:
    if offered and SAFE_ID.fullmatch(offered):
        return offered
    return f"req_{uuid.uuid4().hex}"


@dataclass
class Entry:
    """What is logged of one request. A path is the client's text, so only the route that it matched is kept."""

    id: str
    client: str
    method: str
    route: str = UNKNOWN
    status: int = 0
    outcome: str = UNKNOWN  # Of a request that was queued. A stream's status is sent before this is known.
    arrived: float = field(default_factory=time.monotonic)


class AccessLog:
    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._last_status: dict[str, int] = {}

    def write(self, entry: Entry) -> None:
        if not self._enabled or self._repeats_a_poll(entry):
            return
        method = entry.method if entry.method in HTTPMethod.__members__ else UNKNOWN
        milliseconds = (time.monotonic() - entry.arrived) * 1000
        line = "[%s] %s %s %s %d %s %.0f ms"
        log.info(line, entry.id, entry.client, method, entry.route, entry.status, entry.outcome, milliseconds)

    def _repeats_a_poll(self, entry: Entry) -> bool:
        if entry.method not in ("GET", "HEAD") or entry.route not in POLLED:
            return False
        previous = self._last_status.get(entry.route)
        self._last_status[entry.route] = entry.status
        return entry.status == previous


CURRENT: ContextVar[Entry | None] = ContextVar("entry", default=None)


@contextlib.contextmanager
def working_on(entry: Entry | None) -> Iterator[None]:
    token = CURRENT.set(entry)
    try:
        yield
    finally:
        CURRENT.reset(token)


def put_ids_in_errors() -> None:
    """From now on, any logger's warning or error begins with the id of the request that its thread is working on."""
    make_record = logging.getLogRecordFactory()

    def with_id(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        entry = CURRENT.get()
        if entry and record.levelno >= logging.WARNING and isinstance(record.msg, str | BaseException):
            record.msg = f"[{entry.id}] {record.msg}"
        return record

    logging.setLogRecordFactory(with_id)
