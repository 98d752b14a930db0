"""The text of the function channel, read as tool calls. No text makes it raise."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from common.errors import Fault
from common.fields import show

# Strings come first, so that a bracket or a tag inside one is not taken for structure.
STRUCTURE = re.compile(r'"(?:[^"\\]|\\.)*+"?|</?TOOLCALL>|[\[\]{},]', re.DOTALL)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # A JSON object, compact.


@dataclass(frozen=True)
class BadCall:
    error: str


def parse_calls(text: str, declared: Collection[str]) -> list[Call | BadCall]:
    """Each entry stands or falls alone, so a bad one costs none of the good ones beside it."""
    calls = [_parse_entry(entry, declared) for entry in _entries(text) if entry.strip()]
    return calls or [BadCall("The model's tool call is empty.")]


def _entries(text: str) -> Iterator[str]:
    """Cut at the tags, at the outer list's brackets and at its commas."""
    start, depth, in_list = 0, 0, False
    for match in STRUCTURE.finditer(text):
        mark = match.group()
        if mark.startswith("<"):
            depth, in_list = 0, False
        elif depth == 0 and mark == "[" and not in_list:
            in_list = True
        elif depth == 0 and mark == "]" and in_list:
            in_list = False
        elif depth > 0 or mark != ",":  # It is part of an entry.
            if mark in ("[", "{"):
                depth += 1
            elif mark in ("]", "}"):
                depth = max(0, depth - 1)
            continue
        yield text[start : match.start()]
        start = match.end()
    yield text[start:]


def _parse_entry(entry: str, declared: Collection[str]) -> Call | BadCall:
    try:
        return _call(json.loads(entry), declared)
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg})"
    except RecursionError:
        problem = "is nested too deeply"
    except ValueError as error:
        problem = f"cannot be used: {error}"
    return BadCall(f"The model's tool call {show(entry.strip())} {problem}.")


def _call(entry: object, declared: Collection[str]) -> Call:
    if not isinstance(entry, dict):
        raise Fault("it is not an object")
    name, arguments = entry.get("name"), entry.get("arguments")
    if not isinstance(name, str) or not name.strip():
        raise Fault("it has no name")
    if name.strip() not in declared:
        raise Fault(f"{show(name)} is not among the request's tools")
    if isinstance(arguments, str):
        arguments = json.loads(arguments) if arguments.strip() else None
    if not isinstance(arguments, dict | None):
        raise Fault("its arguments are not an object")
    try:
        return Call(name.strip(), json.dumps(arguments or {}, separators=(",", ":"), allow_nan=False))
    except ValueError:
        raise Fault("its arguments hold NaN or infinity") from None
