"""How fast requests were answered."""

import math
import threading
import time
from array import array
from typing import Any

from .courier import Poster

PERCENTILES = {"median": 50, "p95": 95, "p99": 99}


class Timed:
    """Stands in front of a `Poster`. Only replies count, since a refusal is quick and would flatter the figures."""

    def __init__(self, poster: Poster) -> None:
        self._poster = poster
        self._lock = threading.Lock()
        self._first_start, self._last_end = math.inf, -math.inf
        self.latencies = array("f")

    def post(self, content: bytes, content_type: str, /) -> Any:
        start = time.perf_counter()
        reply = self._poster.post(content, content_type)
        end = time.perf_counter()
        with self._lock:
            self._first_start = min(self._first_start, start)
            self._last_end = max(self._last_end, end)
            self.latencies.append(end - start)
        return reply

    @property
    def seconds(self) -> float:
        return self._last_end - self._first_start

    def describe(self, lines: int | None = None) -> str:
        """`lines` is how many those requests held, where they were batches."""
        if not self.latencies:
            return "No request was answered."
        speed = f"{_figure(len(self.latencies) / self.seconds)} requests a second"
        if lines is not None:
            speed += f" ({_figure(lines / self.seconds)} lines)"
        ordered = sorted(self.latencies)
        parts = []
        for name, percent in PERCENTILES.items():
            rank = math.ceil(len(ordered) * percent / 100)
            parts.append(f"{name} {_figure(1000 * ordered[rank - 1])} ms")
        return f"{speed}. Latency: {', '.join(parts)}."


def describe_cost(timed: Timed, lines: int | None, price: float, replicas: int) -> str:
    """`price` is one replica's, in dollars an hour."""
    dollars = price * replicas * timed.seconds / 3600
    cost = f"1,000 requests cost ${_figure(1000 * dollars / len(timed.latencies))}"
    if lines:
        cost += f" (1,000 lines ${_figure(1000 * dollars / lines)})"
    return f"At this rate {cost}, on {replicas} x ${price:g} an hour."


def _figure(value: float) -> str:
    """At least three significant digits, and no exponent."""
    if value <= 0:
        return "0"
    decimals = max(0, 2 - math.floor(math.log10(value)))
    return f"{value:,.{decimals}f}"
