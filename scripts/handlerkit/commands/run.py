"""Load a handler's bundle on this machine, send it requests and print the replies."""

import argparse

from .. import output
from ..errors import UsageError
from ..local import LocalEndpoint, RequestFailed
from ..request_file import read_requests
from ..workspace import find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", help="JSON or JSON Lines; - is stdin (default: first example)"
    )
    parser.add_argument("--demo", action="store_true", help="load the manifest's small stand-in model")


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name)
    if args.file is None and not handler.examples:
        raise UsageError(f"{handler.name} has no examples/*.json. Give a request file, or - for standard input.")
    lines = read_requests(args.file or handler.examples[0])
    failed = False
    with LocalEndpoint(handler, demo=args.demo) as endpoint:
        for line in lines:
            try:
                reply = endpoint(line.body)
            except RequestFailed as error:
                output.note(f"error: the request on line {line.number} failed: {error}")
                reply, failed = {"error": str(error)}, True
            output.json_result(reply, one_line=True)
    return int(failed)
