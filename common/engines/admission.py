"""Which sequences hold a KV cache, and which wait. Requests take turns, and the budget counts the tokens in use."""

from collections import Counter, deque
from collections.abc import Callable

from .engine import AppendingEngine, Engine
from .prefixes import BLOCK
from .sequence import Sequence

HEADROOM = 64  # Tokens that every sequence can still grow by when one joins, so that it is not preempted at once.
MOST_PER_REQUEST = 32  # Sequences of one request in a step, which bounds what a batch adds to a neighbour's tokens.


class Admission:
    """`running` is in order of admission. It asks the engine about room, and changes nothing there."""

    def __init__(self, engine: Engine, max_batch_tokens: int) -> None:
        self.running: list[Sequence] = []
        self._engine, self._max_tokens = engine, max_batch_tokens
        self._appender = engine if isinstance(engine, AppendingEngine) else None
        self._most_per_request = max(MOST_PER_REQUEST, max_batch_tokens // 512)  # A larger budget means a GPU.
        self._queues: dict[object, deque[Sequence]] = {}  # By request. The one served longest ago is first.

    def waiting_count(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.turn, deque()).append(sequence)

    def drop_waiting(self, unwanted: Callable[[Sequence], bool]) -> list[Sequence]:
        waiting = [sequence for queue in self._queues.values() for sequence in queue]
        self._queues, dropped = {}, []
        for sequence in waiting:
            if unwanted(sequence):
                dropped.append(sequence)
            else:
                self.add(sequence)
        return dropped

    def next_in_turn(self) -> Sequence | None:
        """The first job of the request that has fewest running. None passes it, or a long prompt would never fit."""
        shares = self._shares()
        most = self._most_per_request
        if len(shares) > 1:  # Else a batch's prefill would come between all of its neighbour's steps.
            most //= 4
        heads = [queue[0] for turn, queue in self._queues.items() if shares[turn] < most]
        reading = [sequence for sequence in self.running if sequence.unread]
        ready = [head for head in heads if not any(_follows(head, other) for other in reading)]
        return min(ready, key=lambda head: shares[head.turn], default=None)

    def fits(self, sequence: Sequence) -> bool:
        if not self.running:
            return True
        together = [*self.running, sequence]
        if any(each.runs_alone for each in together) or not self._engine.has_room():
            return False
        return self._footprint(together, HEADROOM) <= self._max_tokens

    def start(self, sequence: Sequence) -> None:
        queue = self._queues.pop(sequence.turn)
        queue.popleft()
        if queue:
            self._queues[sequence.turn] = queue
        self.running.append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """A preempted job is the first of the queue."""
        self.running.remove(sequence)
        queue = self._queues.pop(sequence.turn, deque())
        queue.appendleft(sequence)
        self._queues = {sequence.turn: queue} | self._queues

    def over_its_share(self, newcomer: Sequence) -> Sequence | None:
        """The newest job of a request that would still run as many as the newcomer's after giving it up."""
        shares = self._shares()
        ((greediest, share),) = shares.most_common(1)
        if share < shares[newcomer.turn] + 2 or newcomer.runs_alone:
            return None
        return next(sequence for sequence in reversed(self.running) if sequence.turn is greediest)

    def over_the_budget(self) -> Sequence | None:
        """The newest job, if the next step would pass the budget. One that passes it alone runs on."""
        if len(self.running) > 1 and self._footprint(self.running, 1) > self._max_tokens:
            return self.running[-1]
        return None

    def _shares(self) -> Counter[object]:
        return Counter(sequence.turn for sequence in self.running)

    def _footprint(self, sequences: list[Sequence], growth: int) -> int:
        if self._appender is None:  # Such an engine may pad, and reserve all that a job could need.
            return len(sequences) * max(each.most_tokens for each in sequences)
        lengths = [min(len(each.ids) + len(each.output) + growth, each.most_tokens) for each in sequences]
        return self._appender.footprint(lengths)


def _follows(sequence: Sequence, reading: Sequence) -> bool:
    """A request has one prompt read at a time, and a prefix that is being read is left to the prefix cache."""
    if sequence.turn is reading.turn:
        return True
    if sequence.cache_scope is None or sequence.media:
        return False
    if (sequence.cache_scope, sequence.adapters) != (reading.cache_scope, reading.adapters):
        return False
    end = (reading.cached // BLOCK + 1) * BLOCK
    return end <= len(sequence.ids) and sequence.ids[:end] == reading.ids[:end]
