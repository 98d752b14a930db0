"""Request bodies from a JSON or JSON Lines file."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common.files import read_text
from ..errors import Failure, UsageError

BLANK = re.compile(r"[\s\ufeff\x1a]*")  # Joined files carry a BOM each, and DOS tools end one with Ctrl-Z.


@dataclass(frozen=True)
class Line:
    number: int  # Where the body starts in its file, from 1.
    body: Any
    kept: dict[str, Any] = field(default_factory=dict)  # Not sent, but written beside the reply.
    label: str = ""  # Its name in messages, where that is not its line.
    file: Path | None = None  # An image or a sound that goes into the body.
    key: str = ""  # In the journal.
    is_empty: bool = False  # It is not sent, but has an output line, so that replies and rows stay in step.

    @classmethod
    def empty(cls, number: int) -> "Line":
        return cls(number, None, is_empty=True)

    @property
    def place(self) -> str:
        return self.label or f"line {self.number}"


def read_requests(path: Path) -> list[Line]:
    """Every JSON value in a file."""
    try:
        return parse_requests(read_text(path), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Give a JSON or JSON Lines file.") from None


def parse_requests(text: str, name: str) -> list[Line]:
    decoder = json.JSONDecoder()
    lines = []
    start = _skip_blanks(text, 0)
    number = 1 + text.count("\n", 0, start)
    while start < len(text):
        try:
            body, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise Failure(
                f"{name}, line {error.lineno}, column {error.colno}: {error.msg}.",
                'Write one JSON body, or one on each line, such as {"inputs": "Hello"}.',
            ) from None
        except RecursionError:
            raise Failure(f"{name}, line {number}: the JSON is nested too deeply.", "Flatten it.") from None
        except ValueError:  # Python's limit on an integer's digits.
            raise Failure(f"{name}, line {number}: a number has too many digits.", "Send it as a string.") from None
        lines.append(Line(number, body))
        following = _skip_blanks(text, end)
        number += text.count("\n", start, following)
        start = following
    if not lines:
        raise Failure(f"{name} holds no request.", 'Write a JSON body, such as {"inputs": "Hello"}.')
    return lines


def _skip_blanks(text: str, position: int) -> int:
    blank = BLANK.match(text, position)
    assert blank  # It also matches nothing.
    return blank.end()
