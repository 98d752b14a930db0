"""How far two sets of replies to the same requests agree."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from .. import output
from ..workspace.difference import Difference, differences, show
from ..workspace.request_file import Line
from .batch import Outcome

LINES_SHOWN = 5
DIFFERENCES_SHOWN = 3  # Of each line.
PATHS_SHOWN = 10
_CHARS_BEFORE = 40


@dataclass
class Comparison:
    """A request that both sides refuse alike is no evidence for either, so it is left out of the agreement."""

    tolerance: float
    ignore: Collection[str]
    agreed: int = 0
    differed: int = 0
    failed_alike: int = 0
    first_error: str = ""  # Of those that failed alike.
    paths: Counter[str] = field(default_factory=Counter)  # In how many replies each one differs.
    shown: list[tuple[Line, list[Difference]]] = field(default_factory=list)
    disputed: Outcome | None = None  # B's first reply that differs from one of A's.

    @property
    def compared(self) -> int:
        return self.agreed + self.differed

    def add(self, a: Outcome, b: Outcome) -> list[Difference]:
        if a.problem and a.reply == b.reply:
            self.failed_alike += 1
            self.first_error = self.first_error or f"{a.line.place}: {show(a.reply)}"
            return []
        if a.problem or b.problem:
            found = [Difference(_who_failed(a, b), a.reply, b.reply)]
        else:
            found = self.between(a.reply, b.reply)
            if found and not self.disputed:
                self.disputed = b
        if not found:
            self.agreed += 1
            return []
        self.differed += 1
        self.paths.update(general_paths(found))
        if len(self.shown) < LINES_SHOWN:
            self.shown.append((a.line, found))
        return found

    def between(self, a: Any, b: Any) -> list[Difference]:
        return list(differences(self._heeded(a), self._heeded(b), self.tolerance))

    def print_differences(self) -> None:
        for line, found in self.shown:
            kept = [f"{name} {show(value)}" for name, value in line.kept.items() if not line.file]
            output.result(", ".join([line.place, *kept]))
            for difference in found[:DIFFERENCES_SHOWN]:
                a, b = _from_near_the_difference(difference.one, difference.other)
                output.result(f"  {difference.path}\n    A: {show(a)}\n    B: {show(b)}")
            if len(found) > DIFFERENCES_SHOWN:
                output.result(f"  and {len(found) - DIFFERENCES_SHOWN:,} more")
        if self.differed > LINES_SHOWN:
            output.result(f"and {self.differed - LINES_SHOWN:,} more lines, which --out FILE would list")
        if self.differed:
            counts = [(path, f"{replies:,}") for path, replies in self.paths.most_common(PATHS_SHOWN)]
            output.result("")
            output.table([("Difference", "Replies"), *counts])
            output.result("")

    def _heeded(self, value: Any) -> Any:
        if not self.ignore:
            return value
        if isinstance(value, dict):
            return {key: self._heeded(inner) for key, inner in value.items() if key not in self.ignore}
        if isinstance(value, list):
            return [self._heeded(inner) for inner in value]
        return value


def general_paths(found: list[Difference]) -> list[str]:
    """Each once, and without positions, so that a vector's thousand numbers are one path."""
    return list(dict.fromkeys(re.sub(r"\[\d+\]", "[]", difference.path) for difference in found))


def _who_failed(a: Outcome, b: Outcome) -> str:
    if not b.problem:
        return "only A failed"
    if not a.problem:
        return "only B failed"
    return "both failed, differently"


def _from_near_the_difference(a: Any, b: Any) -> tuple[Any, Any]:
    """Two long texts that start alike would look the same once they are cut short."""
    if not (isinstance(a, str) and isinstance(b, str)):
        return a, b
    start = len(os.path.commonprefix([a, b])) - _CHARS_BEFORE  # noqa: RUF071
    if start <= 0:
        return a, b
    return f"...{a[start:]}", f"...{b[start:]}"
