"""The requests in a text file of any length: JSON, JSON Lines or a table."""

import io
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from .. import output
from ..common.fields import show
from ..errors import Failure, UsageError
from ..workspace.request_file import BLANK, Line, parse_requests
from .fields import Fields
from .header import Naming
from .table import read_table

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, .ods and .numbers are zip files. The other is .xls.
_SAVE_AS_UTF8 = 'Save it as UTF-8: in a spreadsheet, choose "CSV UTF-8".'


def read_text_file(source: str, fields: Fields, keep: Sequence[str]) -> Iterator[Line]:
    """`source` is a path, or `-` for standard input."""
    name = "standard input" if source == "-" else source
    with _open(source, name) as binary, _as_text(binary, name) as file:
        text = _decoded(file, name)
        start = _up_to_content(text)
        text = itertools.chain(start, text)
        opening = "".join(start).lstrip()[:1]
        if opening in ("{", "[", "") or Path(source).suffix.lower() in JSON_SUFFIXES:
            for line in _without_array(_json_lines(text, name), name):
                yield _take_kept(line, keep, name)
        else:
            yield from read_table(text, name, Naming(fields, keep))


def _open(source: str, name: str) -> io.BufferedReader:
    try:
        if source == "-":
            return io.BufferedReader(cast(io.RawIOBase, sys.stdin.buffer))
        return Path(source).open("rb")
    except OSError as error:
        fix = "Give a JSON, JSON Lines, CSV or TSV file, or a folder of images or sounds."
        raise UsageError(f"Cannot read {name}: {error.strerror}.", fix) from None


def _as_text(file: io.BufferedReader, name: str) -> io.TextIOWrapper:
    first_bytes = file.peek(4)[:4]
    if first_bytes in WORKBOOK_STARTS:
        problem = f"{name} is a workbook or an archive, not text."
        raise Failure(problem, 'Save the sheet as "CSV UTF-8", and give that file.', kind="workbook")
    return io.TextIOWrapper(file, json.detect_encoding(first_bytes))


def _decoded(file: io.TextIOWrapper, name: str) -> Iterator[str]:
    try:
        for line in file:
            if "\0" in line:
                raise Failure(f"{name} holds NUL bytes, so it is not UTF-8 text.", _SAVE_AS_UTF8, kind="not-text")
            yield line
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end]
        problem = f"{name} is not UTF-8 text (see {ascii(near)[1:]}). It may be in a legacy encoding, as plain CSV is."
        raise Failure(problem, _SAVE_AS_UTF8, kind="not-text") from None


def _up_to_content(text: Iterator[str]) -> list[str]:
    start = []
    for line in text:
        start.append(line)
        if not BLANK.fullmatch(line):
            break
    return start


def _json_lines(text: Iterator[str], name: str) -> Iterator[Line]:
    """A line at a time, up to one that is not a whole value. From there on the file is read at once."""
    for number, line in enumerate(text, 1):
        if BLANK.fullmatch(line):
            continue
        try:
            body = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            yield from parse_requests("\n" * (number - 1) + line + "".join(text), name)
            return
        yield Line(number, body)


def _without_array(lines: Iterator[Line], name: str) -> Iterator[Line]:
    """A file that is one array of requests stands for those requests."""
    start = list(itertools.islice(lines, 2))
    if len(start) != 1 or not isinstance(start[0].body, list):
        yield from itertools.chain(start, lines)
        return
    for number, body in enumerate(start[0].body, 1):
        if not (isinstance(body, dict) and "inputs" in body):
            problem = f"{name} is one JSON array, and its item {number}, {show(body)}, is not a request."
            fix = 'Write each item as {"inputs": ITEM}, or send them all as one batch: {"inputs": [...]}.'
            raise Failure(problem, fix, kind="json-array")
        yield Line(number, body, label=f"item {number}")
    output.note(f"{name} is one JSON array, so each of its {len(start[0].body):,} items is sent as a request.")


def _take_kept(line: Line, keep: Sequence[str], name: str) -> Line:
    """Move each key of `keep` out of the body: from its top level, else from an `inputs` object."""
    kept = {}
    for key in keep:
        if _has(line.body, key):
            kept[key] = line.body.pop(key)
        elif _has(line.body, "inputs") and _has(line.body["inputs"], key):
            kept[key] = line.body["inputs"].pop(key)
        else:
            fix = 'Put it beside "inputs" or within it, in every request.'
            raise UsageError(f"{name}, {line.place} has no key {key!r} to keep.", fix, kind="missing-column")
    return replace(line, kept=kept)


def _has(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value
