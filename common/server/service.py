"""What every route stands on: whether the handler can answer, and a body's way to it and back."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import Any

from starlette.requests import HTTPConnection, Request

from ..engines.meter import METERS
from ..fields import specs
from ..hosting.call import Runner
from ..hosting.parser import Parser
from .bodies import SHARE, Bodies
from .call import HttpCall
from .metrics import Metrics
from .options import MAX_BODY_BYTES, ServerSettings
from .queue import Queue
from .replies import HttpError, wants_crash

WATCH_SECONDS = 1.0  # How often a call is checked for a hang.

Locate = Callable[[dict[str, Any]], dict[str, Any] | None]


class Service:
    def __init__(
        self, name: str, settings: ServerSettings, *, summary: str = "", max_body_bytes: int = MAX_BODY_BYTES
    ) -> None:
        self.name, self.summary, self.settings = name, summary, settings
        self.metrics = Metrics()
        self.locate: Locate | None = None  # `handlerkit serve` sets it, to tell the playground where a bug is.
        self.stopping = False
        self.open_sockets = 0  # Those of live calls, until each is closed.
        self._bodies = Bodies(settings, max_body_bytes)
        self._queue: Queue | None = None
        self._watchers: set[asyncio.Task[None]] = set()  # The event loop keeps no task alive.

    def open(self, handler: Any) -> None:
        self._queue = queue = Queue(handler, self.settings, self.metrics)
        self.metrics.open_calls.set_function(lambda: len(queue.calls))

    @property
    def queue(self) -> Queue:
        if self._queue is None:
            raise HttpError(503, "The model is loading.", "Try again shortly.", kind="loading")
        return self._queue

    @property
    def handler(self) -> Any:
        return self.queue.handler

    def parser(self, path: str) -> Parser:
        """The one that reads a route's bodies, for an `Endpoint` whose model is in this process."""
        runner: Runner = self.queue.operations.get(path) or self.handler.__handlerkit__
        return runner.parser

    def field_names(self, path: str = "") -> set[str]:
        """Those of an `Endpoint`'s request, or of its operation for `path`, with their aliases."""
        request_type = self.parser(path).cls if path else self.handler.request_type
        return {name for spec in specs(request_type) for name in spec.names}

    def load(self) -> tuple[int, int]:
        """The requests that wait, and those that run."""
        if self._queue is None:
            return 0, 0
        return len(self._queue.waiting), len(self._queue.running)

    def require_health(self) -> None:
        if self.stopping:
            raise HttpError(503, "The server is stopping.", "Try again shortly.", kind="stopping")
        if self._require_working().stuck_threads():
            raise self._stuck()

    def require_life(self) -> None:
        """A restart mends whatever fails health, except a load or a drain, which it would only cut short."""
        if self._queue is not None and not self.stopping:
            self.require_health()

    def require_step(self, started: float | None) -> None:
        """For a live call, whose handler began its present step at `started`, or waits."""
        if self._require_working().is_overdue(started):
            raise self._stuck()

    async def read(self, request: Request, *, is_json: bool = True) -> bytes:
        """The body, which is safe to parse. None is read that could not be queued."""
        self._require_working().require_room()
        return await self._bodies.read(request, is_json=is_json)

    async def answer(self, request: Request, body: Any) -> Any:
        return await self.submit(request, body, streamed=False).result()

    async def stream(self, request: Request, body: Any) -> HttpCall:
        """It returns at the first piece, so that a refusal still has its own status."""
        call = self.submit(request, body, streamed=True)
        await call.begin_stream()
        return call

    def error_body(self, request: HTTPConnection, error: HttpError) -> dict[str, Any]:
        body: dict[str, Any] = {"error": str(error), "kind": error.kind}
        if self.locate and error.crash and wants_crash(request):
            body["crash"] = self.locate(error.crash)
        return body

    def submit(self, request: Request, body: Any, *, streamed: bool) -> HttpCall:
        """The call is withdrawn once the client has left, or has had its response."""
        path = request.scope["path"]
        call = self._require_working().submit(body, streamed=streamed, credential=_credential(request), path=path)
        call.share = request.scope.get(SHARE)
        watcher = asyncio.create_task(self._watch(request, call))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return call

    async def _watch(self, request: Request, call: HttpCall) -> None:
        """After the body, the only message is the disconnect. It also comes once the response is complete."""
        disconnect = asyncio.ensure_future(request.receive())
        try:
            while not disconnect.done():
                self._require_progress(call)
                await asyncio.wait([disconnect], timeout=WATCH_SECONDS)
        except HttpError as error:
            disconnect.cancel()
            self.queue.withdraw(call, error.with_traceback(None))
        else:
            self.queue.withdraw(call)

    def _require_progress(self, call: HttpCall) -> None:
        """A call that has started may be behind a hang too: of an engine, a lock, or another item of its batch."""
        if call.done:
            return
        if call.started is None:
            self._require_working()
        elif self.queue.is_overdue(call.started) and not self.queue.awaits_late_replies:
            raise self._stuck()

    def _require_working(self) -> Queue:
        """One stuck thread of many fails health, but the others go on answering."""
        queue, meters = self.queue, list(METERS)
        for failure in (queue.failure, *(meter.failure for meter in meters)):
            if failure:
                raise HttpError(503, f"The model has failed for good: {failure}", "Restart the server.", kind="died")
        if queue.stuck_threads() >= queue.threads or any(queue.is_overdue(meter.busy_since) for meter in meters):
            raise self._stuck()
        return queue

    def _stuck(self) -> HttpError:
        problem = f"A request has run for more than {self.queue.stuck_after:g} s, so the handler seems stuck."
        return HttpError(503, problem, "Restart the server, or raise REQUEST_TIME_LIMIT.", kind="stuck")


def _credential(request: Request) -> str:
    """A digest of the caller's token and key. Empty if it sent neither."""
    sent = [request.headers.getlist(name) for name in ("authorization", "x-api-key")]
    if not any(sent):
        return ""
    return hashlib.sha256(ascii(sent).encode()).hexdigest()


def service_of(request: HTTPConnection) -> Service:
    service: Service = request.app.state.service
    return service
