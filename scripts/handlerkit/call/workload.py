"""What `run`, `call` and `compare` send: their input options, and the requests read from those inputs."""

import argparse
import io
import itertools
import json
import pickle
import re
import sqlite3
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from .. import output
from ..common.fields import show
from ..errors import Failure, UsageError
from ..workspace import Handler
from ..workspace.request_file import BLANK, Line, parse_requests, read_requests
from .attachments import NO_BODY, Attachments, is_media, media_files
from .fields import Fields
from .numbers import count
from .sheets import read_delimited, read_workbook
from .table import Header, Row

T = TypeVar("T")

FILE_KEY = "file"
REPLY_KEY = "reply"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods are zip files. The other is .xls.
_JSON_START = re.compile(r'\[?\s*(\{\s*(".*)?)?')  # Unlike a text that starts "[1] See" or "{name} is".
_SAVE_AS_UTF8 = 'Save it as UTF-8: in a spreadsheet, choose "CSV UTF-8", or give the .xlsx.'


class DiskList(Generic[T]):
    """A list that is filled once, in a temporary file, so that a run of any length needs the same memory."""

    def __init__(self, items: Iterable[T]) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # The empty name asks for a temporary file.
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE items (item BLOB)")
        rows = ([pickle.dumps(item)] for item in items)
        self._length = self._database.executemany("INSERT INTO items VALUES (?)", rows).rowcount

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        for (item,) in self._database.execute("SELECT item FROM items ORDER BY rowid"):
            yield pickle.loads(item)


@dataclass(frozen=True)
class Workload:
    lines: DiskList[Line]
    attachments: Attachments
    first: Line  # The first that is not empty.
    batch_size: int


def add_workload_options(parser: argparse.ArgumentParser, *, needs_file: bool = False) -> None:
    add = parser.add_argument
    files = "JSON, JSON Lines, CSV, TSV, a workbook or a .txt (- is stdin); or images and sounds, or folders of them"
    if needs_file:
        add("files", metavar="FILE", nargs="+", help=files)
    else:
        add("files", metavar="FILE", nargs="*", default=[], help=f"{files} (default: the first example)")
    add("--keep", metavar="COLUMN", action="append", default=[], help="copy it to each output line, and do not send it")
    add("--set", metavar="NAME=VALUE", type=_parameter, action="append", default=[], help="a parameter of each request")
    add("--batch-size", metavar="N", type=count, default=1, help="send so many lines in one request")
    add("--sheet", metavar="NAME", help="which of a workbook's sheets holds the requests")
    add("--quoting", choices=["csv", "none"], help="whether quotation marks enclose a table's cells, or are text")
    add(
        "--image", metavar="FILE", type=Path, action="append", default=[], help="send it with every request; may repeat"
    )
    add("--audio", metavar="FILE", type=Path, action="append", default=[], help="send it with every request")


def input_paths(args: argparse.Namespace) -> list[Path]:
    return [*map(Path, args.files), *(path.expanduser() for path in args.image + args.audio)]


def read_workload(args: argparse.Namespace, fields: Fields, handler: Handler | None = None) -> Workload:
    """Reads everything, so that a broken line costs no request. `handler` lends its example if no file is given."""
    if REPLY_KEY in args.keep:
        raise UsageError(f"--keep {REPLY_KEY} would clash with each line's own reply.", "Rename that column.")
    attachments = Attachments.read(fields, args.image, args.audio)
    try:
        lines = DiskList(_with_parameters(line, dict(args.set)) for line in _lines(args, attachments, fields, handler))
    except RecursionError:
        raise Failure("A request is nested too deeply.", "Flatten it.") from None
    for line in lines:
        if not line.is_empty:
            return Workload(lines, attachments, line, args.batch_size)
    fix = 'Write a JSON body, such as {"inputs": "Hello"}, or rows below a header.'
    raise Failure(f"{_name(args.files[0])} holds no request.", fix, kind="no-request")


def read_file(source: str, fields: Fields, *, sheet: str | None = None, quoting: str | None = None) -> Iterator[Line]:
    """`source` is a path, or `-` for standard input."""
    name = _name(source)
    with _open(source) as file:
        if file.peek(4)[:4] in WORKBOOK_STARTS:
            yield from read_workbook(file.read(), name, fields, sheet)
            return
        text, ahead = itertools.tee(_decoded(file, name))
        first_line = next(itertools.filterfalse(BLANK.fullmatch, ahead), "")
        del ahead  # Or `tee` would hold every line for it.
        if _is_json(first_line.strip(), Path(source).suffix.lower()):
            yield from _requests(_without_array(_json_lines(text, name), name), fields, name)
        else:
            yield from read_delimited(text, name, fields, quoting)


def _lines(
    args: argparse.Namespace, attachments: Attachments, fields: Fields, handler: Handler | None
) -> Iterator[Line]:
    paths = [Path(file) for file in args.files]
    if len(paths) == 1 and not is_media(paths[0]):
        yield from read_file(args.files[0], fields, sheet=args.sheet, quoting=args.quoting)
        return
    if args.keep and not (paths and args.keep == [FILE_KEY]):
        raise UsageError("--keep needs a table or a file of requests.", "Leave it out. A media file's name is kept.")
    if not paths:
        yield from _default_requests(attachments, handler)
    for number, path in enumerate(media_files(paths), 1):
        yield Line(number, attachments.body_for(path), {FILE_KEY: str(path)}, label=str(path), file=path)


def _default_requests(attachments: Attachments, handler: Handler | None) -> list[Line]:
    """With no input: the handler's first example, or else the attached files alone."""
    if handler and handler.examples:
        if attachments.files:
            output.note(f"The rest of the request is {handler.examples[0].name}. Give a FILE to change it.")
        return read_requests(handler.examples[0])
    if attachments.files:
        return [Line(1, attachments.empty_body(sum(map(len, attachments.files.values()))))]
    problem = f"{handler.name} has no examples/*.json." if handler else "There is nothing to send."
    raise UsageError(problem, "Give a request file, or - for standard input.")


def _name(source: str) -> str:
    return "standard input" if source == "-" else source


def _open(source: str) -> io.BufferedReader:
    try:
        if source == "-":
            return io.BufferedReader(cast(io.RawIOBase, sys.stdin.buffer))
        return Path(source).open("rb")
    except OSError as error:
        fix = "Give a file of requests, such as JSON Lines, CSV or .xlsx, or a folder of images or sounds."
        raise UsageError(f"Cannot read {_name(source)}: {error.strerror}.", fix) from None


def _decoded(file: io.BufferedReader, name: str) -> Iterator[str]:
    try:
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])) as text:
            for line in text:
                if "\0" in line:
                    raise Failure(f"{name} holds NUL bytes, so it is not UTF-8 text.", _SAVE_AS_UTF8, kind="not-text")
                yield line
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end]
        problem = f"{name} is not UTF-8 text (see {ascii(near)[1:]}). It may be in a legacy encoding, as plain CSV is."
        raise Failure(problem, _SAVE_AS_UTF8, kind="not-text") from None


def _is_json(first_line: str, suffix: str) -> bool:
    if suffix in TABLE_SUFFIXES:
        return bool(_JSON_START.fullmatch(first_line))
    return suffix in JSON_SUFFIXES or first_line[:1] in ("{", "[", "")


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
        if not isinstance(body, dict):
            problem = f"{name} is one JSON array, and its item {number}, {show(body)}, is not a request."
            fix = 'Write each item as {"inputs": ITEM}, or send them all as one batch: {"inputs": [...]}.'
            raise Failure(problem, fix, kind="json-array")
        yield Line(number, body, label=f"item {number}")
    output.note(f"{name} is one JSON array, so each of its {len(start[0].body):,} items is sent as a request.")


def _requests(lines: Iterator[Line], fields: Fields, name: str) -> Iterator[Line]:
    """A flat record is a table's row, with its keys for a header."""
    for line in lines:
        if _is_record(line.body) and fields.needs_inputs:
            header = Header(Row(line.number, list(line.body)), fields, name)
            row = Row(line.number, list(line.body.values()))
            header.require_fit(row)
            yield replace(header.line(row), label=line.label)
        else:
            yield _take_kept(line, fields.keep.values(), name)


def _is_record(body: Any) -> bool:
    return isinstance(body, dict) and bool(body) and body.keys().isdisjoint(["inputs", "instances", "parameters"])


def _take_kept(line: Line, keep: Iterable[str], name: str) -> Line:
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


def _with_parameters(line: Line, parameters: dict[str, Any]) -> Line:
    if not parameters:
        return line
    body = {"inputs": {}} if line.body is NO_BODY else line.body
    if not isinstance(body, dict) or not isinstance(body.get("parameters"), dict | None):
        return line  # The server refuses it, and says why.
    own = body.get("parameters") or {}
    return replace(line, body=body | {"parameters": own | parameters})


def _parameter(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value
