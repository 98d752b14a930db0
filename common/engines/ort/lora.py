"""Attached LoRAs in a graph, where each token of a pass may use different ones.

A projection has two tables, with a row for each rank of each adapter: A's rows, and B's columns times the scale. Short
tables are multiplied whole, and each token masks the ranks that are not its own. From long ones, each group of tokens
gathers its own ranks, so adapters that none uses cost no time. Row 0 is zeros, to pad or to stand for no adapter.
"""

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...errors import Fault
from ...loading.mixing import require_attached
from ...stack import Stack
from ..engine import Unsupported
from .graph import GraphWriter, Value

Ranks = tuple[int, ...]  # The rows of the tables that one token uses.

MOST_MASKED_RANKS = 64  # Up to here, gathering would take longer than the ranks that it leaves out.
LARGEST_GROUP = 16  # With more rows, the matrix kernel adds up in another order.
RANKS_A_ROW = 4  # Gathering this many ranks for a group takes about as long as one more row in the pass.


class Adapters:
    """Which rows of the tables a job's adapters have. It keeps no reference to the model."""

    def __init__(self, stack: Stack) -> None:
        assert stack.switch
        _require_plain_loras(stack)
        rows = _table_rows(stack.model)
        self._ranks = {name: tuple(rows[version.slot]) for name, version in stack.switch.versions.items()}
        self._rank_count = _rank_count(rows)
        self._optional = [adapter.name for adapter in stack.plan.adapters if adapter.merge is False]
        self._switch = weakref.ref(stack.switch)

    def resolve(self, names: tuple[str, ...] | None) -> tuple[str, ...]:
        """In the stack's order. None means those that are on."""
        if names is None:
            return self._switched_on()
        require_attached(names, list(self._ranks))
        return tuple(name for name in self._ranks if name in names)

    def arrange(self, choices: list[tuple[str, ...]], count: int) -> tuple[np.ndarray, np.ndarray]:
        """When sequences with these adapters get `count` tokens each: the tokens by group, and the graph's input."""
        rows = [sum((self._ranks[name] for name in names), ()) for names in choices]
        if self._rank_count > MOST_MASKED_RANKS:
            return _group([ranks for ranks in rows for _ in range(count)])
        mask = np.zeros((len(rows), 1 + self._rank_count), np.float32)
        for row, ranks in zip(mask, rows, strict=True):
            row[list(ranks)] = 1
        return np.arange(len(rows) * count)[None], mask[:, 1:].repeat(count, axis=0)

    def _switched_on(self) -> tuple[str, ...]:
        switch = self._switch()  # It is alive if the handler has kept the stack, and so may be inside `using`.
        if switch and switch.chosen:
            return tuple(switch.on)
        if len(self._optional) > 1:
            problem = f"The adapters {self._optional} have merge = false, and a job did not choose among them."
            raise Fault(problem, "Set `Job.adapters`.", kind="no-adapter-chosen")
        return tuple(self._ranks)


def _group(rows: Sequence[Ranks]) -> tuple[np.ndarray, np.ndarray]:
    """Sort a pass's rows into groups of one size that share their adapters: ([groups, size], [groups, ranks]).

    A group that is not full repeats its last row.
    """
    members: dict[Ranks, list[int]] = {}
    for index, ranks in enumerate(rows):
        members.setdefault(ranks, []).append(index)
    most_ranks = max(1, *map(len, members))
    size = _cheapest_size(Counter(rows), most_ranks)
    groups, tables = [], []
    for ranks, indices in members.items():
        padded = indices + indices[-1:] * (-len(indices) % size)
        groups += padded
        tables += [ranks + (0,) * (most_ranks - len(ranks))] * (len(padded) // size)
    if len(members) == 1:  # They are then gathered once, and broadcast.
        del tables[1:]
    return np.array(groups).reshape(-1, size), np.array(tables)


def _cheapest_size(counts: Counter[Ranks], most_ranks: int) -> int:
    def cost(size: int) -> float:
        groups = sum(math.ceil(count / size) for count in counts.values())
        return groups * (size + most_ranks / RANKS_A_ROW)

    return min(range(1, LARGEST_GROUP + 1), key=cost)


class LoraWriter:
    """Adds the graph's input that `Adapters.arrange` fills."""

    def __init__(self, add: GraphWriter, model: Any) -> None:
        self._add, self._rows = add, _table_rows(model)
        self._is_masked = _rank_count(self._rows) <= MOST_MASKED_RANKS
        if self._is_masked:
            self._choice = add.input("rows", _rank_count(self._rows))
        else:
            self._choice = add.input("groups or 1", "ranks", dtype=np.int64)

    def adapt(self, product: Value, hidden: Value, layer: Any) -> Value:
        """`product` is the base layer's, of `hidden`. Not one bit of a token's result depends on the other tokens."""
        if not is_adapted(layer):
            return product
        update = self._masked if self._is_masked else self._gathered
        return self._add("Add", product, update(hidden, *self._tables(layer)))

    def _masked(self, hidden: Value, down: torch.Tensor, up: torch.Tensor) -> Value:
        add = self._add
        every_rank = add("FusedMatMul", hidden, add.matrix(down[1:]), transB=1)
        return add("FusedMatMul", add("Mul", every_rank, self._choice), add.matrix(up[1:]))

    def _gathered(self, hidden: Value, down: torch.Tensor, up: torch.Tensor) -> Value:
        """The operands' order and the factor of a half keep ONNX Runtime on one kernel, whatever the sizes."""
        add = self._add
        halves = add("FusedMatMul", add("Gather", down, self._choice), hidden, transB=1, alpha=0.5)
        return add("FusedMatMul", halves, add("Gather", 2 * up, self._choice), transA=1)

    def _tables(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
        count = 1 + _rank_count(self._rows)
        down, up = torch.zeros(count, layer.in_features), torch.zeros(count, layer.out_features)
        for slot, rank in layer.r.items():
            rows = self._rows[slot][:rank]
            down[rows] = layer.lora_A[slot].weight.detach().float()
            up[rows] = layer.lora_B[slot].weight.detach().float().T * layer.scaling[slot]
        return down, up


def is_adapted(module: Any) -> bool:
    return hasattr(module, "base_layer")


def table_bytes(model: Any) -> int:
    count = _rank_count(_table_rows(model))
    return 4 * count * sum(layer.in_features + layer.out_features for layer in filter(is_adapted, model.modules()))


def _rank_count(rows: dict[str, range]) -> int:
    return sum(map(len, rows.values()))


def _table_rows(model: Any) -> dict[str, range]:
    """By PEFT's name for the adapter. Each has as many rows as its highest rank in any layer."""
    highest: Counter[str] = Counter()
    for layer in filter(is_adapted, model.modules()):
        highest |= Counter(layer.r)
    rows, start = {}, 1
    for slot, rank in sorted(highest.items()):
        rows[slot] = range(start, start + rank)
        start += rank
    return rows


def _require_plain_loras(stack: Stack) -> None:
    assert stack.switch
    for name, reason in stack.switch.apart.items():
        raise Unsupported(f"its attached adapter {name} needs torch, because {reason}.")
    for name, version in stack.switch.versions.items():
        if version.slot in getattr(stack.model.get_output_embeddings(), "r", ()):
            raise Unsupported(f"its attached adapter {name} needs torch, because it adapts the head.")
