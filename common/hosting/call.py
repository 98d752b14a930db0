"""One call of an `Endpoint`, from its body to its reply, and the `Runner` that takes it through the handler's methods.

A server reaches the runner as `handler.__handlerkit__`, a name that no handler's own can collide with.
"""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..env import Settings
from ..errors import Busy, Refusal
from ..manifest import Access, Manifest
from ..piece import Piece
from ..request import GenerationRequest, Request
from . import logs
from .child import Child
from .parser import Parser, blame

# Generation stops itself at the time limit and replies with what it has. Code that cannot is stopped this much later.
GRACE_SECONDS = 5

Emit = Callable[[Any], None]


class Call:
    """By this, a server follows a call from another thread: to read its pieces, or to end it.

    It travels in a context variable, so that it passes through a `__call__` that a handler has overridden.
    """

    def __init__(self, emit: Emit | None = None, credential: str = "") -> None:
        self.credential = credential  # A digest of the caller's key or token, where the server passes one on.
        self._emit = emit
        self._requests: list[Request] = []  # Of more than one body, if a handler calls itself or another `Endpoint`.
        self._abandoned = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def take_emit(self) -> Emit | None:
        """Where pieces go, if the client wants any. Only the first to ask gets it, since a stream has one text."""
        emit, self._emit = self._emit, None
        return emit

    def add(self, requests: list[Request]) -> None:
        self._requests += requests
        if self._abandoned:
            self.abandon()

    def abandon(self) -> None:
        """Whatever heeds a request's deadline stops."""
        self._abandoned = True
        for request in self._requests:
            request.deadline = -math.inf

    def require_client(self) -> None:
        if self._abandoned:
            raise Refusal("The client has left.", "Send the request again.", kind="abandoned")


_CURRENT: ContextVar[Call] = ContextVar("call")


def current_call() -> Call:
    """The one that this thread is in, or else a new one."""
    return _CURRENT.get(None) or Call()


@dataclass
class Prepared:
    """One body between `Runner.prepare` and `Runner.finish`."""

    requests: list[Request]
    batch: bool  # `inputs` was a list.
    deadline: float
    items: list[Any] = field(default_factory=list)  # What the handler's `prepare` made of each request.


@dataclass(frozen=True)
class Operation:
    """What answers one route with a request class of its own, in place of the handler's methods of the same names.

    A handler's `api_operations` returns these by path. No native body can reach one.
    """

    request_type: type[Request]
    prepare: Callable[[Any], Any]
    predict_batch: Callable[[list[Any]], list[Any]] = list  # By default, what `prepare` returns is the reply.
    stream: Callable[[Any], Iterable[Any]] | None = None

    adds_warnings: ClassVar[bool] = True

    def shape_body(self, replies: list[Any], batch: bool) -> Any:
        return replies if batch else replies[0]


class Runner:
    """A server that batches many calls uses `prepare` and `finish` itself, around one `predict_batch`."""

    child = None  # The model is in this process.

    def __init__(self, endpoint: Any, settings: Settings, operation: Operation | None = None) -> None:
        self.settings, self.operation = settings, operation
        # In a cycle, a dropped model would wait for the garbage collector.
        self._endpoint: Any = operation or weakref.proxy(endpoint)
        self.parser = Parser(self._endpoint.request_type, settings, strict=not self._endpoint.adds_warnings)
        self._access = _least_trusting_access(endpoint.manifest)
        self._calls: set[Call] = set()  # Those under way.

    def answer(self, body: Any) -> Any:
        call = current_call()
        emit = call.take_emit()
        self._calls.add(call)
        try:
            with call.entered(), logs.log_failure():
                prepared = self.prepare(body, call)
                if emit and len(prepared.items) == 1:
                    return self.finish(prepared, [self._stream(prepared, call, emit)])
                return self.finish(prepared, self._endpoint.predict_batch(prepared.items))
        finally:
            self._calls.discard(call)

    def abandon(self) -> None:
        """End the calls under way, from another thread."""
        for call in list(self._calls):
            call.abandon()

    def prepare(self, body: Any, call: Call) -> Prepared:
        deadline = time.monotonic() + self.settings.request_time_limit
        requests, batch = self.parser.parse(body, deadline=deadline)
        for request in requests:
            request.deadline = deadline
            if isinstance(request, GenerationRequest):
                request.cache_scope = self._cache_scope(call.credential, tenant=request.cache_scope)
        call.add(requests)
        prepared = Prepared(requests, batch, deadline)
        for index, request in enumerate(requests):
            call.require_client()
            if time.monotonic() > deadline + GRACE_SECONDS / 2:
                problem = f"Reading {index} items took all of REQUEST_TIME_LIMIT."
                raise Refusal(problem, "Split the batch.", kind="time-limit")
            with blame(index if batch else None):
                prepared.items.append(self._endpoint.prepare(request))
        return prepared

    def finish(self, prepared: Prepared, predicted: list[Any]) -> Any:
        replies = []
        for index, (request, reply) in enumerate(zip(prepared.requests, predicted, strict=True)):
            with blame(index if prepared.batch else None):
                self._require_a_token(request)
                replies.append(self._with_warnings(request, reply))
        return self._endpoint.shape_body(replies, prepared.batch)

    def _cache_scope(self, credential: str, tenant: str | None) -> str | None:
        """Who shares the prefix cache, where a quick first token reveals that another sent the same prompt."""
        if self._access != "private" and not tenant:
            return None
        if self._access == "authenticated" and not credential:  # Callers' tokens differ, but were not passed on.
            return None
        return f"{credential}/{tenant or ''}"

    def _stream(self, prepared: Prepared, call: Call, emit: Emit) -> Any:
        """The item's reply. Where `stream` returns none, it is the text that was yielded."""
        texts: list[str] = []
        with contextlib.closing(_as_generator(self._endpoint.stream(prepared.items[0]))) as pieces:
            while True:
                call.require_client()
                if time.monotonic() > prepared.deadline + GRACE_SECONDS:
                    raise Refusal("The stream outlasted REQUEST_TIME_LIMIT.", "Ask for less.", kind="time-limit")
                try:
                    piece = next(pieces)
                except StopIteration as end:
                    if end.value is None:
                        return {"generated_text": "".join(texts)}
                    return end.value
                if isinstance(piece, str):
                    piece = Piece(piece)
                if isinstance(piece, Piece):
                    texts.append(piece.text)
                emit(piece)

    def _require_a_token(self, request: Request) -> None:
        """A reply that the time limit cut is sent, and says so. One that never began is no reply."""
        if not isinstance(request, GenerationRequest) or request.progress.has_begun or not request.progress.timed_out:
            return
        if request.progress.queued_seconds > self.settings.request_time_limit / 2:
            problem = "the request waited behind other work until REQUEST_TIME_LIMIT had passed."
            raise Busy(problem, "Try again shortly, or with fewer items.")
        problem = "Reading the prompt took all of REQUEST_TIME_LIMIT."
        raise Refusal(problem, "Send less, or raise that limit.", kind="time-limit")

    def _with_warnings(self, request: Request, reply: Any) -> Any:
        """What was ignored or cut must not pass unseen, as it would in a reply with no place to say so."""
        if isinstance(reply, Mapping):
            if self._endpoint.adds_warnings:
                return {**reply, "warnings": [*request.warnings, *reply.get("warnings", [])]}
            if "warnings" in reply:  # The handler sends them itself.
                return reply
        if request.warnings:
            problem = f"Refused, since this reply cannot carry the warning: {request.warnings[0]}"
            raise Refusal(problem, "Change the request so that it draws none.", kind="unsent-warning")
        return reply


@dataclass
class Forwarded:
    """Stands in for the `Runner` of a handler whose model is in the private runtime."""

    settings: Settings
    child: Child

    def abandon(self) -> None:
        self.child.cancel()


def stop_after(time_limit: float) -> float:
    """Seconds after which a request that has not ended by itself counts as stuck."""
    return time_limit + max(GRACE_SECONDS, time_limit / 10)


def _least_trusting_access(manifest: Manifest) -> Access:
    """Of the endpoint and its stages, since a bundle does not know which of them it runs on."""
    accesses = {deploy.access for deploy in manifest.deploys}
    if "authenticated" in accesses:  # Before `public`: of the two, it allows less sharing.
        return "authenticated"
    if "public" in accesses:
        return "public"
    return "private"


def _as_generator(pieces: Iterable[Any]) -> Generator[Any, None, Any]:
    """`stream` may also give a plain iterable, which cannot be closed."""
    return (yield from pieces)
