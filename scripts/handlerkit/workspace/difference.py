"""Where two JSON values differ: two replies, or a reply and what it must contain."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

TOLERANCE = 0.001
CONTAINS, STARTS = "$contains", "$starts"
CHARS_SHOWN = 120
ABSENT: Any = object()


@dataclass(frozen=True)
class Difference:
    path: str  # Such as `reply[0].score`.
    one: Any
    other: Any


def differences(one: Any, other: Any, tolerance: float = TOLERANCE, *, pattern: bool = False) -> Iterator[Difference]:
    """Numbers agree if they are at most `tolerance` apart.

    With `pattern`, `other` may have more keys than `one`, and `one` may hold `$contains` and `$starts`.
    """
    return _Comparison(tolerance, pattern).between(one, other, "reply")


def show(value: Any) -> str:
    if value is ABSENT:
        return "absent"
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= CHARS_SHOWN:
        return text
    if isinstance(value, list):
        return f"{text[:CHARS_SHOWN]}... ({len(value)} items)"
    return f"{text[:CHARS_SHOWN]}..."


def is_condition(value: Any) -> bool:
    return isinstance(value, dict) and (CONTAINS in value or STARTS in value)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class _Comparison:
    tolerance: float
    pattern: bool

    def between(self, one: Any, other: Any, path: str) -> Iterator[Difference]:
        if self.pattern and is_condition(one):
            yield from self._conditions(one, other, path)
        elif isinstance(one, dict) and isinstance(other, dict):
            yield from self._objects(one, other, path)
        elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            for index, item in enumerate(one):
                yield from self.between(item, other[index], f"{path}[{index}]")
        elif not self._same(one, other):
            yield Difference(path, one, other)

    def _objects(self, one: dict[str, Any], other: dict[str, Any], path: str) -> Iterator[Difference]:
        keys = one if self.pattern else one | other
        for key in keys:
            step = f".{key}" if key.isidentifier() else f"[{show(key)}]"
            yield from self.between(one.get(key, ABSENT), other.get(key, ABSENT), path + step)

    def _conditions(self, conditions: dict[str, Any], value: Any, path: str) -> Iterator[Difference]:
        if CONTAINS in conditions and not self._contains(value, conditions[CONTAINS]):
            yield Difference(path, {CONTAINS: conditions[CONTAINS]}, value)
        if STARTS not in conditions:
            return
        start = conditions[STARTS]
        if isinstance(start, list) and isinstance(value, list) and len(value) >= len(start):
            yield from self.between(start, value[: len(start)], path)
        elif not (isinstance(start, str) and isinstance(value, str) and value.startswith(start)):
            yield Difference(path, {STARTS: start}, value)

    def _contains(self, value: Any, part: Any) -> bool:
        if isinstance(value, list):
            return any(not any(self.between(part, item, "")) for item in value)
        return isinstance(value, str) and isinstance(part, str) and part in value

    def _same(self, one: Any, other: Any) -> bool:
        if not (is_number(one) and is_number(other)):
            return type(one) is type(other) and one == other  # To Python, True is 1.
        if one == other:
            return True
        first, second = Decimal(str(one)), Decimal(str(other))  # As written: in floats, 0.501 - 0.5 exceeds 0.001.
        if first.is_nan() or second.is_nan():
            return first.is_nan() and second.is_nan()
        return abs(first - second) <= Decimal(str(self.tolerance))
