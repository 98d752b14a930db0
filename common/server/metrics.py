"""What /metrics tells Prometheus."""

import collections
import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..engines.meter import METERS, NO_ADAPTER
from ..request import GenerationRequest
from .call import HttpCall
from .replies import HttpError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 300)
SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        # The platform's server has these two names.
        self._queue = Gauge("inf_queue_size", "Requests that wait for the handler.", registry=registry)
        self._running = Gauge("inf_batch_current_size", "Requests in the handler.", registry=registry)
        ours: dict[str, Any] = {"namespace": "handlerkit", "registry": registry}
        self.responses = Counter("responses", "Responses to a POST.", ["status"], **ours)
        self.batch_size = Histogram("batch_size", "Requests in the handler as more enter.", buckets=SIZES, **ours)
        self._requests = Counter("requests", "Requests that were queued, by how they ended.", ["outcome"], **ours)
        self._latency = Histogram("request_seconds", "From arrival to the whole reply.", buckets=SECONDS, **ours)
        self._queued = Histogram("queue_seconds", "From arrival to the handler.", buckets=SECONDS, **ours)
        self._first = Histogram("first_token_seconds", "From arrival to the first piece.", buckets=SECONDS, **ours)
        by_adapter: dict[str, Any] = ours | {"subsystem": "adapter", "labelnames": ["adapter"]}
        self._adapter_latency = Histogram("request_seconds", "To the whole reply.", buckets=SECONDS, **by_adapter)
        self._adapter_first = Histogram("first_token_seconds", "To the first piece.", buckets=SECONDS, **by_adapter)
        self._adapter_requests = Counter("adapter_requests", "By how they ended.", ["adapter", "outcome"], **ours)
        self.calls = Counter("calls", "Live calls, by how they ended.", ["outcome"], **ours)
        self.open_calls = Gauge("calls_open", "Live calls that hold a place.", **ours)
        self.call_seconds = Counter("call_seconds", "How long the calls that have ended lasted.", **ours)
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0}
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, call: HttpCall, reply: Any, error: HttpError | None) -> None:
        outcome = _outcome(call, error)
        if call.entry:
            call.entry.outcome = outcome
        self._requests.labels(outcome).inc()
        if call.started:
            self._queued.observe(call.started - call.arrived)
        if call.first_piece:
            self._first.observe(call.first_piece - call.arrived)
        if outcome == "answered":
            self._latency.observe(time.monotonic() - call.arrived)
        for adapter in _adapters(call):
            self._adapter_requests.labels(adapter, outcome).inc()
            if call.first_piece:
                self._adapter_first.labels(adapter).observe(call.first_piece - call.arrived)
            if outcome == "answered":
                self._adapter_latency.labels(adapter).observe(time.monotonic() - call.arrived)
        for usage in _usages(reply):
            for name in self._usage:
                if isinstance(usage.get(name), int):
                    self._usage[name] += usage[name]

    def text(self, waiting: int, running: int) -> bytes:
        self._queue.set(waiting)
        self._running.set(running)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """A scheduler counts tokens as it goes, those of abandoned requests too. Without one, the replies say."""
        meters = list(METERS)
        yield from self._tokens("prompt_tokens", "Tokens of prompts.", [each.prompt_tokens for each in meters])
        yield from self._tokens("completion_tokens", "Tokens written.", [each.written_tokens for each in meters])
        waiting = sum(meter.waiting for meter in meters)
        running = sum(meter.running for meter in meters)
        preemptions = sum(meter.preemptions for meter in meters)
        yield CounterMetricFamily("handlerkit_preemptions", "Generations set aside, to be rebuilt.", preemptions)
        yield GaugeMetricFamily("handlerkit_generations_waiting", "Generations that do not fit yet.", waiting)
        yield GaugeMetricFamily("handlerkit_generations_running", "Generations decoded together.", running)

    def _tokens(self, name: str, meaning: str, counts: list[collections.Counter[str]]) -> Iterator[Metric]:
        totals = collections.Counter(dict.fromkeys(_known_adapters(), 0))  # `rate` misses a series' first step.
        for count in counts:
            totals.update(dict(count))  # A copy, since the scheduler may be adding a label.
        yield CounterMetricFamily(f"handlerkit_{name}", meaning, totals.total() if counts else self._usage[name])
        by_adapter = CounterMetricFamily(f"handlerkit_adapter_{name}", meaning, labels=["adapter"])
        for adapter, total in totals.items():
            by_adapter.add_metric([adapter], total)
        yield by_adapter


def _known_adapters() -> list[str]:
    return [name for meter in list(METERS) for name in (*meter.adapters, NO_ADAPTER)]


def _adapters(call: HttpCall) -> set[str]:
    """Those that its items ran with. An item that never ran counts for the one it named, if there is such a one."""
    known = _known_adapters()
    adapters: set[str] = set()
    for request in call.requests:
        named = getattr(request, "adapter", "")
        if isinstance(request, GenerationRequest) and request.progress.adapters:
            adapters |= request.progress.adapters
        elif named in known:
            adapters.add(named)
    return adapters


def _outcome(call: HttpCall, error: HttpError | None) -> str:
    if call.given_up:
        return "failed"
    if call.left:
        return "abandoned"
    if error is None:
        return "answered"
    if error.status == 400:
        return "refused"
    return "failed"


def _usages(body: Any) -> Iterator[dict[str, Any]]:
    replies = body if isinstance(body, list) else [body]
    for reply in replies:
        if isinstance(reply, dict) and isinstance(reply.get("usage"), dict):
            yield reply["usage"]
