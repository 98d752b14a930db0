"""How fast requests were answered."""

import math
import threading
import time
from collections import Counter
from typing import Any

from .batch import Poster

PERCENTILES = {"median": 50, "p95": 95, "p99": 99}


class Timed:
    """Stands in front of a `Poster`. Only replies count, since a refusal is quick and would flatter the figures."""

    def __init__(self, poster: Poster) -> None:
        self._poster = poster
        self._lock = threading.Lock()
        self._first_start, self._last_end = math.inf, -math.inf
        self._latencies: Counter[float] = Counter()  # To the three digits shown, so that a long run takes no more room.

    def post(self, content: bytes, content_type: str, /) -> Any:
        start = time.perf_counter()
        reply = self._poster.post(content, content_type)
        end = time.perf_counter()
        with self._lock:
            self._first_start = min(self._first_start, start)
            self._last_end = max(self._last_end, end)
            self._latencies[float(f"{end - start:.3g}")] += 1
        return reply

    @property
    def requests(self) -> int:
        return self._latencies.total()

    @property
    def seconds(self) -> float:
        return self._last_end - self._first_start

    def describe(self, lines: int | None = None) -> str:
        """`lines` is how many those requests held, where they were batches."""
        if not self.requests:
            return "No request was answered."
        speed = f"{_figure(self.requests / self.seconds)} requests a second"
        if lines is not None:
            speed += f" ({_figure(lines / self.seconds)} lines)"
        parts = [f"{name} {_figure(1000 * self._percentile(percent))} ms" for name, percent in PERCENTILES.items()]
        return f"{speed}. Latency: {', '.join(parts)}."

    def _percentile(self, percent: int) -> float:
        """The shortest latency that so many of the requests did not exceed."""
        left = math.ceil(self.requests * percent / 100)
        for latency in sorted(self._latencies):
            left -= self._latencies[latency]
            if left <= 0:
                break
        return latency


def describe_cost(timed: Timed, lines: int | None, price: float, replicas: int) -> str:
    """`price` is one replica's, in dollars an hour."""
    dollars = price * replicas * timed.seconds / 3600
    cost = f"1,000 requests cost ${_figure(1000 * dollars / timed.requests)}"
    if lines:
        cost += f" (1,000 lines ${_figure(1000 * dollars / lines)})"
    return f"At this rate {cost}, on {replicas} x ${price:g} an hour."


def _figure(value: float) -> str:
    """At least three significant digits, and no exponent."""
    if value <= 0:
        return "0"
    decimals = max(0, 2 - math.floor(math.log10(value)))
    return f"{value:,.{decimals}f}"
