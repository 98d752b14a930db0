"""Sending a file of requests concurrently and in batches, skipping what a journal holds, and timing the replies."""

import itertools
import math
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, Protocol

from tqdm import tqdm

from .. import output
from ..common.errors import Busy
from ..container.facts import is_returned_error
from ..errors import RequestFailed
from ..redact import redact
from ..workspace.expected import why_unfinished
from ..workspace.request_file import Line
from .journal import Journal
from .sender import Unavailable, asks_for_stream
from .workload import Workload

LEAD = 16  # Results buffered for each thread, behind a slow request or a slow reader.
PERCENTILES = {"median": 50, "p95": 95, "p99": 99}
BUSY_TRIES = 3  # For a handler on this machine. A `Sender` retries by itself.


class Poster(Protocol):
    """A `Sender`, or a `LocalEndpoint`."""

    def post(self, content: bytes, content_type: str, /) -> Any: ...


@dataclass(frozen=True)
class Outcome:
    line: Line
    reply: Any
    resumed: bool = False  # The reply is an earlier run's.

    @cached_property
    def problem(self) -> str:
        """Empty for a finished reply."""
        return why_unfinished(self.reply)


def send_all(
    poster: Poster, workload: Workload, concurrency: int, journal: Journal | None = None, *, show_progress: bool = True
) -> Iterator[Outcome]:
    """An outcome for each line, in order. Only finished replies are journalled, so the next run sends the rest."""

    def is_done(line: Line) -> bool:
        return journal is not None and line.key in journal

    def send(group: list[Line]) -> list[Outcome]:
        outcomes = batcher.deliver(group)
        for outcome in outcomes:
            if journal is not None and not outcome.problem:
                journal.add(outcome.line.key, outcome.reply)
        with bar.get_lock():
            bar.update(len(group))
        return outcomes

    lines = workload.lines
    done = sum(map(is_done, lines))
    if done:
        output.note(f"Kept {done:,} of {len(lines):,} replies from the last run. --restart sends them all again.")
    batcher = _Batcher(_Prober(poster, workload, answered=next(filter(is_done, lines), None)))
    shown = show_progress and len(lines) > 1 and sys.stderr.isatty()
    with tqdm(total=len(lines), initial=done, unit="line", disable=not shown) as bar:
        groups = _groups(itertools.filterfalse(is_done, lines), workload.batch_size)
        sent = itertools.chain.from_iterable(_map_in_order(send, groups, concurrency))
        for line in lines:
            if journal is not None and is_done(line):
                yield Outcome(line, journal[line.key], resumed=True)
            else:
                yield next(sent)


def _map_in_order(
    send: Callable[[list[Line]], list[Outcome]], groups: Iterable[list[Line]], concurrency: int
) -> Iterator[list[Outcome]]:
    """After an exception no more is begun, and what is under way is finished. Ctrl-C waits for nothing."""
    if concurrency == 1:
        yield from map(send, groups)
        return
    errors: list[Exception] = []

    def send_unless_stopped(group: list[Line]) -> list[Outcome]:
        if errors:
            raise errors[0]
        try:
            return send(group)
        except Exception as error:
            errors.append(error)
            raise

    pending: deque[AsyncResult[list[Outcome]]] = deque()
    with ThreadPool(concurrency) as pool:  # Its threads are daemons, unlike those of `concurrent.futures`.
        try:
            for group in groups:
                pending.append(pool.apply_async(send_unless_stopped, [group]))
                if len(pending) >= LEAD * concurrency:
                    yield pending.popleft().get()
            while pending:
                yield pending.popleft().get()
        except Exception:
            for result in pending:
                result.wait()
            raise


def _groups(lines: Iterable[Line], size: int) -> Iterator[list[Line]]:
    for _, alike in itertools.groupby(lines, _batch_key):
        while group := list(itertools.islice(alike, size)):
            yield group


def _batch_key(line: Line) -> object:
    """Equal for lines that may share a request. What stands outside `inputs` applies to the whole batch."""
    body = line.body
    is_one_item = isinstance(body, dict) and "inputs" in body and not isinstance(body["inputs"], list)
    if is_one_item and not asks_for_stream(body):
        return body | {"inputs": None}
    return object()


class _Batcher:
    """Halves a batch that fails until the bad lines stand alone, so that each gets its own error."""

    def __init__(self, prober: "_Prober") -> None:
        self._prober = prober
        self._learning = threading.Lock()
        self._always_list: bool | None = None  # Unknown until a batch has been answered.
        self._takes_batches = True

    def deliver(self, lines: Sequence[Line]) -> list[Outcome]:
        if len(lines) == 1 or not self._takes_batches:
            return [self._prober.deliver(line) for line in lines]
        replies = self._replies_together(lines)
        if replies is not None:
            return [Outcome(line, reply) for line, reply in zip(lines, replies, strict=True)]
        middle = len(lines) // 2
        outcomes = self.deliver(lines[:middle]) + self.deliver(lines[middle:])
        if all(map(_is_good, outcomes)):
            self._give_up_batching()
        return outcomes

    def _replies_together(self, lines: Sequence[Line]) -> list[Any] | None:
        replies = self._prober.deliver(*lines).reply
        if not isinstance(replies, list) or len(replies) != len(lines):
            return None
        with self._learning:
            if self._always_list is None:
                self._always_list = self._learn_form(lines[0], replies[0])
        if self._always_list is None:
            return None
        if self._always_list:
            return [[reply] for reply in replies]
        return replies

    def _learn_form(self, line: Line, in_batch: Any) -> bool | None:
        """Whether a lone line's reply comes in a list of its own. None if the batch's item is no such reply at all."""
        alone = self._prober.deliver(line)
        if not _is_good(alone):
            return None
        if _form(alone.reply) == _form(in_batch):
            return False
        if _form(alone.reply) == _form([in_batch]) and len(alone.reply) == 1:
            return True
        return None

    def _give_up_batching(self) -> None:
        """Good lines failed together. Unless some batch has worked, the handler takes none."""
        with self._learning:
            if self._always_list is None and self._takes_batches:
                self._takes_batches = False
                output.note("warning: the handler does not answer a list in inputs item by item, so lines go singly.")


def _is_good(outcome: Outcome) -> bool:
    return not is_returned_error(outcome.reply)


def _form(reply: Any) -> tuple[int, bool]:
    """How many lists deep its first value lies, and whether that is an object. Sampling changes neither."""
    depth = 0
    while isinstance(reply, list):
        depth += 1
        reply = reply[0] if reply else None
    return depth, isinstance(reply, dict)


class _Prober:
    """Sends requests. When one gets no reply, it probes with another line to learn whether the server is down.

    `answered` is a line that got a reply in an earlier run.
    """

    def __init__(self, poster: Poster, workload: Workload, answered: Line | None) -> None:
        self._poster, self._attachments = poster, workload.attachments
        [last] = deque((line for line in workload.lines if not line.is_empty), maxlen=1)
        self._ends = [last, workload.first]
        self._answered = answered
        self._one_at_a_time = threading.Lock()
        self._outage: Unavailable | None = None

    def deliver(self, *lines: Line) -> Outcome:
        """Send them as one request. Raises Unavailable if the fault is the server's."""
        if lines[0].is_empty:
            return _failure(lines[0], f"{_subject(lines[0])} is empty, and was not sent.")
        try:
            return self._send(*lines)
        except Unavailable as error:
            if error.kind == Busy.kind and len(lines) > 1:  # Its items may wait for each other, so it is halved.
                return _failure(lines[0], str(error))
            with self._one_at_a_time:
                self._require_server(lines[0], error)
                return self._send_again(*lines)

    def _send(self, *lines: Line, tries: int = BUSY_TRIES) -> Outcome:
        try:
            outcome = Outcome(lines[0], self._poster.post(*self._attachments.encode(*lines)))
        except RequestFailed as error:
            if str(error).startswith(Busy.OPENING) and len(lines) == 1 and tries > 1:
                return self._send(*lines, tries=tries - 1)
            return _failure(lines[0], str(error))
        self._answered = lines[0]
        return outcome

    def _send_again(self, *lines: Line) -> Outcome:
        """It may only have been queued behind a slow line, or have gone down with one that crashed the server."""
        try:
            return self._send(*lines)
        except Unavailable as error:
            return _failure(lines[0], f"{_subject(lines[0])} got no reply, though another line did. {error}")

    def _require_server(self, line: Line, error: Unavailable) -> None:
        if self._outage:
            raise self._outage
        control = self._control(line, error)
        if control is None:
            raise error
        try:
            self._send(control)
        except Unavailable as again:
            problem = f"{_subject(line)} got no reply, and then nor did {control.place}. {again.problem}"
            self._outage = Unavailable(problem, again.fix, kind=again.kind)
            raise self._outage from None

    def _control(self, line: Line, error: Unavailable) -> Line | None:
        """A line that a working server should answer."""
        if self._answered:
            return self._answered
        # With no reply so far, probe only after a failure that the line itself could have caused.
        if error.kind not in ("no-answer", "paused"):
            return None
        for end in self._ends:
            if end.number != line.number:
                return end
        return None


def _subject(line: Line) -> str:
    return line.label or f"Line {line.number}"


def _failure(line: Line, message: str) -> Outcome:
    return Outcome(line, {"error": redact(message)})


class Timed:
    """Times a `Poster`. Only replies count, since a refusal is quick and would lower the latency."""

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
        latencies = sorted(self._latencies.elements())
        parts = []
        for name, percent in PERCENTILES.items():
            rank = math.ceil(len(latencies) * percent / 100)
            parts.append(f"{name} {_figure(1000 * latencies[rank - 1])} ms")
        return f"{speed}. Latency: {', '.join(parts)}."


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
