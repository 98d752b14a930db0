"""Results go to stdout; progress and logs go to stderr. All but JSON is redacted on its way."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from .redact import escape_json, redact


def result(text: str) -> None:
    print(redact(text), flush=True)


def json_result(value: Any, *, one_line: bool = False) -> None:
    """A reply is data, so it keeps its value even where that looks like a secret."""
    document = json.dumps(value, ensure_ascii=False, indent=None if one_line else 2)
    print(escape_json(document), flush=True)


def table(rows: Sequence[Sequence[str]]) -> None:
    shown = [list(map(redact, row)) for row in rows]  # First, since it changes the widths.
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    for row in shown:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        result("  ".join(cells).rstrip())


def piece(text: str) -> None:
    """Part of a text that is still being written."""
    print(redact(text), end="", file=sys.stderr, flush=True)


def note(text: str) -> None:
    print(redact(text), file=sys.stderr, flush=True)
