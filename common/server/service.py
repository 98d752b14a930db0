"""What every route stands on: whether the handler can answer, and a body's way to it and back."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from typing import Any

from starlette.requests import Request

from ..engines.meter import METERS
from .hosted import Hosted
from .job import Job, Stream
from .metrics import Metrics
from .options import MAX_BODY_BYTES, ServerSettings
from .replies import HttpError, read_body, wants_crash
from .workers import Workers

Locate = Callable[[dict[str, Any]], dict[str, Any] | None]


class Service:
    def __init__(
        self, name: str, settings: ServerSettings, *, summary: str = "", max_body_bytes: int = MAX_BODY_BYTES
    ) -> None:
        self.name, self.summary, self.settings = name, summary, settings
        self.metrics = Metrics()
        self.locate: Locate | None = None  # `handlerkit serve` sets it, to tell the playground where a bug is.
        self.stopping = False
        self._max_body_bytes = max_body_bytes
        self._loaded: tuple[Hosted, Workers] | None = None
        self._watchers: set[asyncio.Task[None]] = set()  # The event loop keeps no task alive.

    def open(self, handler: Any) -> None:
        hosted = Hosted(handler)
        self._loaded = hosted, Workers(hosted, self.settings, self.metrics)

    @property
    def hosted(self) -> Hosted:
        return self._require_loaded()[0]

    @property
    def handler(self) -> Any:
        return self.hosted.handler

    def load(self) -> tuple[int, int]:
        """The requests that wait, and those that run."""
        if self._loaded is None:
            return 0, 0
        _, workers = self._loaded
        return len(workers.waiting), len(workers.running)

    def require_health(self) -> None:
        if self.stopping:
            raise HttpError(503, "The server is stopping.", "Try again shortly.", kind="stopping")
        if self._require_working().stuck_threads():
            raise self._stuck()

    async def read(self, request: Request) -> bytes:
        """The body. None is read that could not be queued."""
        self._require_working().require_room()
        return await read_body(request, self._max_body_bytes)

    async def answer(self, request: Request, body: Any) -> Any:
        job = await self.run(request, body)
        return job.reply

    async def run(self, request: Request, body: Any) -> Job:
        """The finished job, for a route that needs more than its reply."""
        job = self._submit(request, body, streamed=False)
        while not job.done:
            await job.wait()
        if job.error:
            raise job.error
        return job

    async def stream(self, request: Request, body: Any) -> Stream:
        """It returns at the first piece, so that a refusal still has its own status."""
        stream = Stream(self._submit(request, body, streamed=True))
        await stream.begin()
        return stream

    def error_body(self, request: Request, error: HttpError) -> dict[str, Any]:
        body: dict[str, Any] = {"error": str(error), "kind": error.kind}
        if self.locate and error.crash and wants_crash(request):
            body["crash"] = self.locate(error.crash)
        return body

    def _submit(self, request: Request, body: Any, *, streamed: bool) -> Job:
        workers = self._require_working()
        job = workers.submit(body, streamed=streamed, credential=_credential(request))
        watcher = asyncio.create_task(_watch_client(request, job, workers))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return job

    def _require_loaded(self) -> tuple[Hosted, Workers]:
        if self._loaded:
            return self._loaded
        raise HttpError(503, "The model is loading.", "Try again shortly.", kind="loading")

    def _require_working(self) -> Workers:
        """One stuck thread of many fails health, but the others go on answering."""
        hosted, workers = self._require_loaded()
        meters = list(METERS)
        for failure in (hosted.failure, *(meter.failure for meter in meters)):
            if failure:
                raise HttpError(503, f"The model has failed for good: {failure}", "Restart the server.", kind="died")
        too_early = time.monotonic() - hosted.patience
        starts = [meter.busy_since for meter in meters]
        if workers.all_stuck() or any(start is not None and start < too_early for start in starts):
            raise self._stuck()
        return workers

    def _stuck(self) -> HttpError:
        problem = f"A request has run for more than {self.hosted.patience:g} s, so the handler seems stuck."
        return HttpError(503, problem, "Restart the server, or raise REQUEST_TIME_LIMIT.", kind="stuck")


def _credential(request: Request) -> str:
    """A digest of the caller's token and key. Empty if it sent neither."""
    sent = [request.headers.getlist(name) for name in ("authorization", "x-api-key")]
    if not any(sent):
        return ""
    return hashlib.sha256(ascii(sent).encode()).hexdigest()


async def _watch_client(request: Request, job: Job, workers: Workers) -> None:
    """After the body, the only message is the disconnect. It also comes once the response is complete."""
    await request.receive()
    workers.withdraw(job)
