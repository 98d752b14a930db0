"""What classifiers and embedders share: how much text the model reads, and which items run together."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from . import env, machine
from .errors import Refusal
from .fields import Spec, specs
from .request import Request

__all__ = ["Turns", "fit_tokenizer", "in_batches", "require_fit", "require_time_for_any", "tokens_per_pass"]

UNSTATED = 10**9  # A tokenizer with no limit reports one far above this.
DEFAULT_LIMIT = 8192  # For a model that states none, since attention's cost still grows with the square.
FREE_PADDING = 16  # Tokens. This much padding costs less than another forward pass.
PASS_TOKENS_A_CORE = 512  # More would keep the cores a little busier, but every other request waits for the pass.
GPU_PASS_TOKENS = 16_384
TRUNCATE = Spec(name="truncate", type=bool, default=False)


class _Batchable(Protocol):
    @property
    def kind(self) -> Hashable: ...

    @property
    def length(self) -> int: ...


class _Requested(_Batchable, Protocol):
    @property
    def request(self) -> Request: ...


T = TypeVar("T", bound=_Batchable)
ItemT = TypeVar("ItemT", bound=_Requested)


def fit_tokenizer(tokenizer: Any, model: Any) -> None:
    """Make the tokenizer cut text to what the model can read, and pad with the token that the model skips."""
    config = model.config.get_text_config()
    limit = min(tokenizer.model_max_length, position_limit(model))
    if limit >= UNSTATED:
        limit = DEFAULT_LIMIT
    tokenizer.model_max_length = limit
    if getattr(config, "pad_token_id", None) is not None:
        tokenizer.pad_token_id = config.pad_token_id
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id


def position_limit(model: Any) -> int:
    """The most tokens that the model has positions for."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return UNSTATED
    embeddings = getattr(model.base_model, "embeddings", None)
    padding_index = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if padding_index is None:
        return positions
    return positions - padding_index - 1  # RoBERTa and its kin number positions from after the padding's.


def require_fit(request: Request, label: str, tokens: int, limit: int, *, truncate: bool) -> None:
    """Refuse a text that the model cannot read whole, unless a cut was asked for.

    That takes `truncate` in the request, or the variable TRUNCATE: a field that merely defaults to true is not enough.
    Where the request has no such field, the argument decides, and a cut is a warning.
    """
    if tokens <= limit:
        return
    declared = next((spec for spec in specs(type(request)) if spec.name == TRUNCATE.name), None)
    if declared and not declared.env and TRUNCATE.name not in request.sent_fields:
        truncate = env.read_setting(TRUNCATE)
    if not truncate:
        problem = f"{label} has {tokens:,} tokens; the model reads {limit:,}."
        fix = "Shorten or split it. To have it cut, set truncate to true in the request, or the variable TRUNCATE."
        raise Refusal(problem, fix, kind="too-long")
    if not declared:
        request.warnings.append(f"Cut {label} from {tokens:,} tokens to the {limit:,} that the model reads.")


def require_time_for_any(requests: Iterable[Request], work: str) -> None:
    """For a batched step: raises only when every request in it has timed out or lost its client."""
    max(requests, key=lambda request: request.deadline).require_time(work)


def tokens_per_pass(model: Any) -> int:
    """The `most_tokens` that suits the model's device."""
    if model.device.type == "cpu":
        return PASS_TOKENS_A_CORE * machine.cpu_threads()
    return GPU_PASS_TOKENS


def in_batches(items: Sequence[T], run: Callable[[list[T]], Sequence[Any]], size: int) -> list[Any]:
    """`run`'s results, in the items' order. It gets up to `size` items of one `kind`, and of like `length`."""
    results: dict[int, Any] = {}
    for batch in _Capacity(math.inf, size).split(items):
        results.update(zip(batch, run([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


@dataclass(frozen=True)
class _Capacity:
    """What one pass takes. An item that is over it goes alone."""

    tokens: float
    items: float

    def holds(self, count: int, shortest: int, longest: int) -> bool:
        """A batch is padded to its longest item, so a long text must not join many short ones."""
        are_alike = longest <= 2 * shortest + FREE_PADDING
        return are_alike and count <= self.items and count * longest <= self.tokens

    def split(self, items: Sequence[_Batchable]) -> list[list[int]]:
        """The items' indices, in batches of one kind, each sorted by length."""
        kinds: dict[Hashable, list[int]] = {}
        for index, item in sorted(enumerate(items), key=lambda each: each[1].length):
            kinds.setdefault(item.kind, []).append(index)
        batches = []
        for first, *later in kinds.values():
            batches.append([first])
            for index in later:
                batch = batches[-1]
                if self.holds(len(batch) + 1, items[batch[0]].length, items[index].length):
                    batch.append(index)
                else:
                    batches.append([index])
        return batches


@dataclass(eq=False)
class _Caller(Generic[ItemT]):
    """One call of `Turns.answer`. It is over when it has no batches left."""

    items: Sequence[ItemT]
    batches: deque[list[int]]
    results: dict[int, Any] = field(default_factory=dict)
    error: Exception | None = None

    def next_batch(self) -> list[ItemT]:
        return [self.items[index] for index in self.batches[0]]


class Turns(Generic[ItemT]):
    """Shares a model among threads. They take turns pass by pass, and their small batches share a pass.

    `run` gets items of one `kind` and like `length`, up to `most_tokens` with padding, and gives a result for each.
    It is never called twice at once. The callers themselves run the passes, so a lone one waits for no other thread.
    """

    def __init__(
        self, run: Callable[[list[ItemT]], Sequence[Any]], most_tokens: float, most_items: float = math.inf
    ) -> None:
        self._run = run
        self._capacity = _Capacity(most_tokens, most_items)
        self._line: list[_Caller[ItemT]] = []  # The first is next.
        self._runner: _Caller[ItemT] | None = None  # Its thread runs everyone's passes, until its own are done.
        self._changed = threading.Condition()  # It guards both.

    def answer(self, items: Sequence[ItemT]) -> list[Any]:
        """`run`'s results, in the items' order. It stops at the deadline of each item's `request`."""
        if not items:
            return []
        caller = _Caller(items, deque(self._capacity.split(items)))
        try:
            self._wait(caller)
            while caller.batches:
                self._next_pass()
            if caller.error:
                raise caller.error
            return [caller.results[index] for index in range(len(items))]
        finally:
            self._leave(caller)

    def _wait(self, caller: _Caller[ItemT]) -> None:
        """Until another thread has answered the caller, or this one may run the model."""
        with self._changed:
            self._line.append(caller)
            self._changed.wait_for(lambda: not caller.batches or not self._runner)
            if caller.batches:
                self._runner = caller

    def _leave(self, caller: _Caller[ItemT]) -> None:
        caller.error = None  # Its traceback holds the caller, and the pass's tensors.
        if self._runner is caller:
            machine.dismiss_torch_threads()
        with self._changed:
            self._line.remove(caller)
            if self._runner is caller:
                self._runner = None
                self._changed.notify_all()

    def _next_pass(self) -> None:
        with self._changed:
            sharers = self._sharers()
        self._serve(sharers)
        with self._changed:
            self._line.sort(key=set(sharers).__contains__)  # They go behind those that came meanwhile.
            if not all(caller.batches for caller in sharers):
                self._changed.notify_all()

    def _sharers(self) -> list[_Caller[ItemT]]:
        """The first in line, and those whose next batch fits beside its."""
        first, *others = [caller for caller in self._line if caller.batches]
        sharers, batch = [first], first.next_batch()
        count, shortest, longest = len(batch), batch[0].length, batch[-1].length
        for caller in others:
            more = caller.next_batch()
            together = (count + len(more), min(shortest, more[0].length), max(longest, more[-1].length))
            if more[0].kind == batch[0].kind and self._capacity.holds(*together):
                sharers.append(caller)
                count, shortest, longest = together
        return sharers

    def _serve(self, sharers: list[_Caller[ItemT]]) -> None:
        """Nothing says whose item failed a shared pass, so each then has one alone."""
        if len(sharers) > 1:
            with contextlib.suppress(Exception):
                self._run_together(sharers)
                return
        for caller in sharers:
            try:
                self._run_together([caller])
            except Exception as error:
                caller.error = error
                caller.batches.clear()

    def _run_together(self, sharers: list[_Caller[ItemT]]) -> None:
        items = []
        for caller in sharers:
            batch = caller.next_batch()
            require_time_for_any((item.request for item in batch), "Running the model")
            items += batch
        places = [(caller, index) for caller in sharers for index in caller.batches[0]]
        for (caller, index), result in zip(places, self._run(items), strict=True):
            caller.results[index] = result
        for caller in sharers:
            caller.batches.popleft()
