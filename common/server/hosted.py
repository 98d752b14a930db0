"""A loaded handler: what it offers, and answering jobs with it on the calling thread."""

import logging
import sys
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

import orjson

from .. import env
from ..endpoint import Endpoint, stop_after
from ..fields import Spec, specs
from ..hosting import logs, private
from ..hosting.call import Work
from ..hosting.child import Picture
from ..hosting.worker import MODULE_NAME, is_image, to_json
from .job import Job
from .replies import HttpError, http_error

log = logging.getLogger("handlerkit")

Finish = Callable[[Job, Any, HttpError | None], None]


@dataclass(frozen=True)
class Abilities:
    """How a handler's class lets requests be answered. `deploy` asks this too, to know when to add a replica."""

    concurrent: bool
    gathers: bool
    streams: bool

    @classmethod
    def of(cls, handler_class: type) -> Self:
        concurrent = getattr(handler_class, "concurrent", False) is True
        if issubclass(handler_class, private.Forwarder):  # The private runtime takes one request at a time.
            concurrent = False
        if not issubclass(handler_class, Endpoint):
            return cls(concurrent, gathers=False, streams=False)
        return cls(concurrent, not concurrent and _can_gather(handler_class), _stream_is_current(handler_class))


class Hosted:
    def __init__(self, handler: Any) -> None:
        self.handler = handler
        self.is_endpoint = isinstance(handler, Endpoint)
        cls = type(handler)
        abilities = Abilities.of(cls)
        self.concurrent, self.streams, self._gathers = abilities.concurrent, abilities.streams, abilities.gathers
        self._reads_stream = self.is_endpoint and any("stream" in spec.names for spec in specs(cls.request_type))
        settings = handler._settings if self.is_endpoint else private.read_settings(env.Settings)
        self.patience = stop_after(settings.request_time_limit)
        self.most_items: int = settings.max_batch_items
        self.failure: str | None = None  # Why it can never answer again.

    def interface(self) -> dict[str, Any] | None:
        if not self.is_endpoint:
            return None
        return {**self.handler.describe(), "doc": getattr(sys.modules.get(MODULE_NAME), "__doc__", None) or ""}

    def take_stream_flag(self, body: Any) -> bool:
        """Whether the body asks for events. An `Endpoint` would refuse the field, and other handlers still get it."""
        if not isinstance(body, dict) or self._reads_stream:
            return False
        if not self.is_endpoint:
            layers = [body.get("parameters"), body]
            return any(layer.get("stream") is True for layer in layers if isinstance(layer, dict))
        inputs = body.get("inputs")
        items = inputs if isinstance(inputs, list) else [inputs]
        layers = [body.get("parameters"), *items[: self.most_items], body]
        sent = [layer.pop("stream", None) for layer in layers if isinstance(layer, dict)]
        for value in sent:
            if value is not None:
                return bool(Spec(type=bool).parse(value, "stream"))
        return False

    def gathering_key(self, body: Any) -> Hashable:
        """Bodies with the same key may share a `predict_batch`. One with None shares none."""
        if not self._gathers or not isinstance(body, dict):
            return None
        if self.handler.gathers:
            return True
        # Its `predict_batch` may compare a request's items, or read what they share from the first.
        if count_items(body) != 1:
            return None
        try:
            return orjson.dumps({**body, "inputs": None}, option=orjson.OPT_SORT_KEYS)
        except orjson.JSONEncodeError:
            return None

    def answer(self, job: Job, finish: Finish) -> None:
        job.started = time.monotonic()
        try:
            job.call.require_client()
            with job.call.entered():
                reply = self.handler(job.body)
            self._send(job, reply, finish)
        except BaseException as error:  # Even SystemExit ends only its request.
            if not self.is_endpoint and not isinstance(error, ValueError):
                logs.log_bug(error)
            self._fail(job, error, finish)

    def answer_together(self, jobs: list[Job], finish: Finish) -> None:
        works = self._begin_each(jobs, finish)
        if not works:
            return
        items = [item for work in works.values() for item in work.items]
        try:
            replies = [reply for _, reply in zip(items, self.handler.predict_batch(items), strict=True)]
        except BaseException:
            replies = None
        if replies is None:  # Outside the `except`, whose traceback holds on to the batch's memory.
            self._answer_each_alone(list(works), finish)
            return
        for job, work in works.items():
            own, replies = replies[: len(work.items)], replies[len(work.items) :]
            try:
                with logs.log_failure():
                    reply = self.handler._finish(work, own)
                self._send(job, reply, finish)
            except BaseException as error:
                self._fail(job, error, finish)

    def _begin_each(self, jobs: list[Job], finish: Finish) -> dict[Job, Work]:
        works = {}
        for job in jobs:
            job.started = time.monotonic()
            try:
                with logs.log_failure():
                    works[job] = self.handler._begin(job.body, job.call)
            except BaseException as error:
                self._fail(job, error, finish)
        return works

    def _answer_each_alone(self, jobs: list[Job], finish: Finish) -> None:
        """Nothing says whose item failed the batch."""
        for job in jobs:
            job.company, job.started = (), None
            if job.left:
                job.call.abandon()
        for job in jobs:
            self.answer(job, finish)

    def _send(self, job: Job, reply: Any, finish: Finish) -> None:
        try:
            plain = to_json(reply)
        except TypeError as error:
            log.error("%s", error)
            finish(job, None, HttpError(500, str(error), kind="bad-reply"))
            return
        finish(job, Picture(plain) if is_image(reply) else plain, None)

    def _fail(self, job: Job, error: BaseException, finish: Finish) -> None:
        result = http_error(error)
        if result.status == 500:
            self.failure = self.failure or _device_failure()
        finish(job, None, result)


def count_items(body: Any) -> int:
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


def _device_failure() -> str | None:
    """After some CUDA errors, every later call fails until the process ends."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
