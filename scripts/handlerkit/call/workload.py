"""What `run`, `call` and `compare` send: the options that say so, and the requests that those come to."""

import argparse
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import Failure, UsageError
from ..workspace import Handler
from ..workspace.request_file import Line
from .attachments import NO_BODY, Attachments, add_attachment_options
from .fields import Fields
from .media_files import is_media, media_files
from .numbers import count
from .on_disk import DiskList
from .text_file import read_text_file

FILE_KEY = "file"
REPLY_KEY = "reply"


@dataclass(frozen=True)
class Workload:
    lines: DiskList[Line]
    attachments: Attachments

    @property
    def first(self) -> Line:
        return next(iter(self.lines))

    def repeated(self, times: int | None) -> Iterator[Line]:
        return itertools.chain.from_iterable(itertools.repeat(self.lines, times or 1))


def add_workload_options(parser: argparse.ArgumentParser, *, needs_file: bool = False) -> None:
    add = parser.add_argument
    files = "JSON, JSON Lines, CSV or TSV (- is stdin); or images and sounds, or folders of them"
    if needs_file:
        add("files", metavar="FILE", nargs="+", help=files)
    else:
        add("files", metavar="FILE", nargs="*", default=[], help=f"{files} (default: the first example)")
    add("--keep", metavar="COLUMN", action="append", default=[], help="copy it to each output line, and do not send it")
    add("--set", metavar="NAME=VALUE", type=_parameter, action="append", default=[], help="a parameter of each request")
    add("--batch-size", metavar="N", type=count, default=1, help="send so many lines in one request")
    add_attachment_options(parser)


def read_workload(args: argparse.Namespace, fields: Fields, handler: Handler | None = None) -> Workload:
    """Reads everything, so that a broken line costs no request. `handler` lends its example if no file is given."""
    if REPLY_KEY in args.keep:
        raise UsageError(f"--keep {REPLY_KEY} would clash with each line's own reply.", "Rename that column.")
    attachments = Attachments(args.image, args.audio, handler, fields=fields)
    lines = _lines(args.files, args.keep, attachments, fields)
    try:
        stored = DiskList(_with_parameters(line, dict(args.set)) for line in lines)
    except RecursionError:
        raise Failure("A request is nested too deeply.", "Flatten it.") from None
    if not stored:
        fix = 'Write a JSON body, such as {"inputs": "Hello"}, or rows below a header.'
        name = "standard input" if args.files == ["-"] else args.files[0]
        raise Failure(f"{name} holds no request.", fix, kind="no-request")
    return Workload(stored, attachments)


def _lines(files: Sequence[str], keep: Sequence[str], attachments: Attachments, fields: Fields) -> Iterable[Line]:
    paths = [Path(file) for file in files]
    if len(files) == 1 and not is_media(paths[0]):
        return read_text_file(files[0], fields, keep)
    if keep and not (files and keep == [FILE_KEY]):
        raise UsageError("--keep needs a table or a file of requests.", "Leave it out. A media file's name is kept.")
    if files:
        return _media_lines(paths, attachments)
    return attachments.requests(None)


def _media_lines(paths: Sequence[Path], attachments: Attachments) -> Iterator[Line]:
    for number, path in enumerate(media_files(paths), 1):
        yield Line(number, attachments.body_for(path), {FILE_KEY: str(path)}, label=str(path), file=path)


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
