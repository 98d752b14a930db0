"""Generate each handler's ENDPOINT.md from its settings, request fields and first example."""

import argparse

from .. import output
from ..common.files import read_text
from ..errors import Failure
from ..workspace import Handler, reference, select_handlers
from ..workspace.shipped import describe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="handlers (default: all)")
    parser.add_argument("--check", action="store_true", help="write nothing; fail if a page is out of date")


def run(args: argparse.Namespace) -> int:
    failed = False
    for handler in select_handlers(args.names):
        try:
            _update_page(handler, write=not args.check)
        except Failure as error:
            output.note(f"error: {error}")
            failed = True
    return int(failed)


def _update_page(handler: Handler, *, write: bool) -> None:
    interface = describe(handler)
    if interface is None:
        output.note(f"{handler.name}: skipped, since it declares no fields")
        return
    path = handler.folder / reference.FILENAME
    page = reference.render(handler, interface)
    current = read_text(path) if path.is_file() else ""
    if reference.content(current) == reference.content(page) and not reference.was_edited(current):
        output.result(f"{handler.name}: up to date")
        return
    if current and reference.MARKER not in current:
        raise Failure(f"{path} was written by hand.", "Move its text into handler.py's docstring, and delete it.")
    if reference.was_edited(current):
        fix = "Move any text of yours into handler.py's docstring, and delete the page."
        raise Failure(f"{path} has been edited or merged since it was generated.", fix, kind="edited")
    if not write:
        raise Failure(f"{path} is out of date.", f"Run `handlerkit docs {handler.name}`.")
    path.write_bytes(page.encode())
    output.result(f"{handler.name}: wrote {reference.FILENAME}")
