"""The command-line options that `deploy` and `rollback` share."""

import argparse

from ..call.numbers import positive_seconds
from ..hub.endpoints import add_endpoint_options
from .run import Options

DEFAULT_TIMEOUT = 1800.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    add_endpoint_options(parser)
    add_start_options(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and change nothing")


def add_start_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--yes", action="store_true", help="do not ask before billing starts")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive_seconds,
        default=DEFAULT_TIMEOUT,
        help="how long the endpoint may take to start (default: %(default)g)",
    )


def options_from(args: argparse.Namespace) -> Options:
    return Options(
        namespace=args.namespace, endpoint=args.endpoint, timeout=args.timeout, yes=args.yes, dry_run=args.dry_run
    )
