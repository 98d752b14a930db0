"""Results go to stdout; progress and logs go to stderr."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from .redact import redact


def result(text: str) -> None:
    print(text, flush=True)


def json_result(value: Any, *, one_line: bool = False) -> None:
    result(json.dumps(value, ensure_ascii=False, indent=None if one_line else 2))


def table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        result("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def note(text: str) -> None:
    print(redact(text), file=sys.stderr, flush=True)
