"""One call of a handler, by which a server follows it from another thread: to read its pieces, or to end it.

It travels in a context variable, so that it passes through a `__call__` that a handler has overridden.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ..errors import Refusal
from ..request import Request


@dataclass
class Work:
    """One body, parsed."""

    requests: list[Request]
    batch: bool  # `inputs` was a list.
    deadline: float
    items: list[Any] = field(default_factory=list)  # What `prepare` made of each request.


class Call:
    def __init__(self, emit: Callable[[Any], None] | None = None, credential: str = "") -> None:
        self.credential = credential  # A digest of the caller's key or token, where the server passes one on.
        self._emit = emit
        self._works: list[Work] = []  # A handler may call itself again, or another `Endpoint`.
        self._abandoned = False

    @property
    def items(self) -> list[Any]:
        """The prepared items of the client's body."""
        if not self._works:
            return []
        return self._works[0].items

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def take_emit(self) -> Callable[[Any], None] | None:
        """Where pieces go, if the client wants any. Only the first to ask gets it, since a stream has one text."""
        emit, self._emit = self._emit, None
        return emit

    def add(self, work: Work) -> None:
        self._works.append(work)
        if self._abandoned:
            self.abandon()

    def abandon(self) -> None:
        self._abandoned = True
        for work in self._works:
            for request in work.requests:
                request.deadline = -math.inf

    def require_client(self) -> None:
        if self._abandoned:
            raise Refusal("The client has left.", "Send the request again.", kind="abandoned")


_CURRENT: ContextVar[Call] = ContextVar("call")


def current_call() -> Call:
    """The one that this thread is in, or else a new one."""
    return _CURRENT.get(None) or Call()
