"""Generate each handler's ENDPOINT.md from its settings, request fields and first example."""

import argparse

from .. import output
from ..common.files import read_text
from ..errors import Failure
from ..workspace import reference, select_handlers
from ..workspace.interface import describe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="handlers (default: all)")
    parser.add_argument("--check", action="store_true", help="write nothing; fail if a page is out of date")


def run(args: argparse.Namespace) -> int:
    problems = []
    for handler in select_handlers(args.names):
        if (interface := describe(handler)) is None:
            output.note(f"{handler.name}: skipped, since it declares no fields")
            continue
        path, page = handler.folder / reference.FILENAME, reference.render(handler, interface)
        current = read_text(path) if path.is_file() else None
        if current == page:
            output.result(f"{handler.name}: up to date")
        elif current and reference.MARKER not in current:
            problems.append(f"{path} was written by hand. Move its text into handler.py's docstring, and delete it.")
        elif args.check:
            problems.append(f"{path} is out of date. Run `handlerkit docs {handler.name}`.")
        else:
            path.write_bytes(page.encode())
            output.result(f"{handler.name}: wrote {reference.FILENAME}")
    if problems:
        raise Failure("\n".join(problems))
    return 0
