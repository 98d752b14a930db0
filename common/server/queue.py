"""The queue, and the threads that take calls from it into the handler: one, unless the handler is `concurrent`."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

import orjson

from .. import env, machine
from ..endpoint import Endpoint
from ..errors import Busy
from ..hosting import logs, private
from ..hosting.call import Prepared, Runner, stop_after
from ..hosting.child import Picture, Recording
from ..hosting.parser import Parser
from ..hosting.worker import is_image, to_json
from ..media import ImageSettings
from . import raw_image
from .access_log import working_on
from .call import HttpCall
from .metrics import Metrics
from .options import ServerSettings
from .replies import HttpError, client_left, http_error
from .turn import Turn

log = logging.getLogger("handlerkit")


@dataclass(frozen=True)
class Abilities:
    """How a handler's class lets requests be answered. `deploy` asks this too, to know when to add a replica."""

    concurrent: bool
    gathers: bool
    streams: bool
    live: bool = False

    @classmethod
    def of(cls, handler_class: type) -> Self:
        concurrent = getattr(handler_class, "concurrent", False) is True
        if issubclass(handler_class, private.Forwarder):  # The private runtime takes one request at a time.
            concurrent = False
        if not issubclass(handler_class, Endpoint):
            return cls(concurrent, gathers=False, streams=False)
        gathers = not concurrent and _can_gather(handler_class)
        live = _overrides(handler_class, "live") and not issubclass(handler_class, private.Forwarder)
        return cls(concurrent, gathers, _stream_is_current(handler_class), live)


class OpenCall(Protocol):
    """A live call, which has a thread of its own."""

    started: float | None  # When the handler began its present step.

    @property
    def is_over(self) -> bool: ...


class Queue:
    def __init__(self, handler: Any, settings: ServerSettings, metrics: Metrics) -> None:
        self.handler, self._settings, self._metrics = handler, settings, metrics
        self.abilities = Abilities.of(type(handler))
        self._runner: Any = handler.__handlerkit__ if isinstance(handler, Endpoint) else None
        limits = self._runner.settings if self._runner else private.read_settings(env.Settings)
        self.operations: dict[str, Runner] = {}  # By path.
        if isinstance(self._runner, Runner):  # Else the model is in another process.
            self.operations = {path: Runner(handler, limits, each) for path, each in handler.api_operations().items()}
        self.session_parser = Parser(handler.session_type, limits) if self.abilities.live else None
        self._time_limit: float = limits.request_time_limit
        self.stuck_after = stop_after(limits.request_time_limit)
        self.max_batch_items: int = limits.max_batch_items
        self.failure: str | None = None  # Why the handler can never answer again.
        self.waiting: dict[HttpCall, Hashable] = {}  # In order of arrival, each with its batch key.
        self.running: set[HttpCall] = set()
        self._arrival = threading.Condition()  # It guards both.
        self.calls: set[OpenCall] = set()
        self.turn = Turn(shared=self.abilities.concurrent)
        self.threads = settings.max_concurrent_requests if self.abilities.concurrent else 1
        # A hand-written handler may be slow by design, and the private runtime ends an overdue call by itself.
        self.awaits_late_replies = self.threads == 1 and not isinstance(self._runner, Runner)
        self.read_image: Callable[[bytes], Any] = bytes  # What a raw image is queued as.
        if not private.declares_inputs(type(handler)):
            self.read_image = raw_image.RawImage
        self._image_limits = env.load_settings(ImageSettings)
        for _ in range(self.threads):
            threading.Thread(target=self._work, name="handler", daemon=True).start()

    def require_room(self) -> None:
        idle = max(0, self.threads - len(self.running))
        most = self._settings.max_queued_requests
        if len(self.waiting) >= most + idle:
            problem = f"The server is busy, and its queue holds {most:,} requests (MAX_QUEUED_REQUESTS)."
            raise HttpError(429, problem, "Try again shortly.", kind="queue-full")

    def submit(self, body: Any, *, streamed: bool, credential: str, path: str = "") -> HttpCall:
        """It goes to the handler's operation for `path`, if there is one, and else to the handler."""
        runner = self.operations.get(path)
        if runner and runner.operation:
            streamed = streamed and runner.operation.stream is not None
        else:
            streamed = streamed and self.abilities.streams
        key = None if streamed or runner else self._batch_key(body)
        with self._arrival:
            self.require_room()
            call = HttpCall(body, streamed=streamed, credential=credential, runner=runner)
            self.waiting[call] = key
            self._arrival.notify()
        return call

    def withdraw(self, call: HttpCall, error: HttpError | None = None) -> None:
        """Its client has left, or else gets `error`."""
        with self._arrival:
            call.given_up = error
            call.leave()
            if call in self.waiting:
                del self.waiting[call]
                self._finish(call, error=error or client_left())

    def stuck_threads(self) -> int:
        """How many have been on one call for longer than any should take."""
        with self._arrival:
            working: list[HttpCall | OpenCall] = [*self.running, *self.calls]
        return sum(self.is_overdue(call.started) for call in working)

    def is_overdue(self, started: float | None) -> bool:
        return started is not None and time.monotonic() - started > self.stuck_after

    def _batch_key(self, body: Any) -> Hashable:
        """Bodies with the same key may share a `predict_batch`. One with None shares none."""
        if not self.abilities.gathers or not isinstance(body, dict) or raw_image.has_raw_image(body):
            return None
        if self.handler.gathers:
            return True
        # Its `predict_batch` may compare a request's items, or read what they share from the first.
        if _count_items(body) != 1:
            return None
        try:
            return orjson.dumps({**body, "inputs": None}, option=orjson.OPT_SORT_KEYS)
        except orjson.JSONEncodeError:
            return None

    def _work(self) -> None:
        while True:
            self._answer(self._take())  # In a frame of its own, so that an idle thread holds on to no call.

    def _take(self) -> list[HttpCall]:
        """The oldest call, and those already waiting that may share its batch. It never waits for more."""
        with self._arrival:
            self._arrival.wait_for(lambda: self.waiting)
            batch = self._next_batch()
            for call in batch:
                del self.waiting[call]
                call.batch = batch
                self.running.add(call)
            self._metrics.batch_size.observe(len(self.running))
        return batch

    def _next_batch(self) -> list[HttpCall]:
        oldest, key = next(iter(self.waiting.items()))
        if key is None:
            return [oldest]
        batch: list[HttpCall] = []
        items = 0
        for call, its_key in self.waiting.items():
            if its_key != key:
                continue
            items += _count_items(call.body)
            is_full = len(batch) == self._settings.max_concurrent_requests or items > self.max_batch_items
            if batch and is_full:
                break
            batch.append(call)
        return batch

    def _answer(self, batch: list[HttpCall]) -> None:
        self.turn.take()
        try:
            if len(batch) == 1:
                self._answer_alone(batch[0])
            else:
                self._answer_together(batch)
        finally:
            self.turn.give_up()

    def _answer_alone(self, call: HttpCall) -> None:
        call.started = time.monotonic()
        with self._failing_alone(call), call.entered():
            call.require_client()
            answer = call.runner.answer if call.runner else self.handler
            with raw_image.decoded(call.body, self._image_limits, lambda: self._require_time(call)) as body:
                self._send(call, answer(body))

    def _require_time(self, call: HttpCall) -> None:
        call.require_client()
        if time.monotonic() - (call.started or 0) > self._time_limit:
            raise Busy("other requests' images held the memory until REQUEST_TIME_LIMIT had passed.")

    def _answer_together(self, batch: list[HttpCall]) -> None:
        bodies: dict[HttpCall, Prepared] = {}
        for call in batch:
            call.started = time.monotonic()
            with self._failing_alone(call), logs.log_failure():
                bodies[call] = self._runner.prepare(call.body, call)
        if not bodies:
            return
        items = [item for prepared in bodies.values() for item in prepared.items]
        try:
            replies = [reply for _, reply in zip(items, self.handler.predict_batch(items), strict=True)]
        except BaseException:
            replies = None
        if replies is None:  # Outside the `except`, whose traceback holds on to the batch's memory.
            self._retry_each_alone(list(bodies))
            return
        for call, prepared in bodies.items():
            own, replies = replies[: len(prepared.items)], replies[len(prepared.items) :]
            with self._failing_alone(call), logs.log_failure():
                self._send(call, self._runner.finish(prepared, own))

    def _retry_each_alone(self, batch: list[HttpCall]) -> None:
        """Nothing says whose item failed the batch."""
        for call in batch:
            call.batch, call.started = (), None
            if call.left:
                call.abandon()
        for call in batch:
            self._answer_alone(call)

    @contextlib.contextmanager
    def _failing_alone(self, call: HttpCall) -> Iterator[None]:
        with working_on(call.entry):
            try:
                yield
            except BaseException as raised:  # Even SystemExit ends only its request.
                if not self._runner and not isinstance(raised, ValueError):  # An `Endpoint` logs its own.
                    logs.log_bug(raised)
                error = http_error(raised)
                if error.status == 500:
                    self.failure = self.failure or machine.gpu_failure()
                self._finish(call, error=error)

    def _send(self, call: HttpCall, reply: Any) -> None:
        try:
            plain = to_json(reply, Recording.of)
        except TypeError as error:
            log.error("%s", error)
            self._finish(call, error=HttpError(500, str(error), kind="bad-reply"))
            return
        self._finish(call, Picture(plain) if is_image(reply) else plain)

    def _finish(self, call: HttpCall, reply: Any = None, error: HttpError | None = None) -> None:
        with self._arrival:
            self.running.discard(call)
        self._metrics.record(call, reply, error)
        call.finish(reply, error)


def _count_items(body: Any) -> int:
    inputs = body.get("inputs")
    if isinstance(inputs, list):
        return len(inputs)
    return 1


def _definer(cls: type, name: str) -> int:
    """How far up the bases a method is defined."""
    return next(depth for depth, base in enumerate(cls.__mro__) if name in vars(base))


def _overrides(cls: type, name: str) -> bool:
    return getattr(cls, name) is not getattr(Endpoint, name)


def _stream_is_current(cls: type) -> bool:
    """An inherited `stream` would bypass what a subclass does to the reply, such as a filter."""
    if not _overrides(cls, "stream"):
        return False
    return all(_definer(cls, "stream") <= _definer(cls, name) for name in ("__call__", "predict", "predict_batch"))


def _can_gather(cls: Any) -> bool:
    return cls.gathers is not False and _overrides(cls, "predict_batch") and not _overrides(cls, "__call__")
