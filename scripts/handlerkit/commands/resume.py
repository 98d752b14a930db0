"""Start a paused endpoint as it was, and wait until it runs. Billing starts again."""

import argparse

from .. import output
from ..call.seconds import positive_seconds
from ..deploy.arguments import DEFAULT_TIMEOUT
from ..deploy.power import resume
from ..deploy.target import add_target_arguments, find_target


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument("--yes", action="store_true", help="do not ask before billing starts")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive_seconds,
        default=DEFAULT_TIMEOUT,
        help="how long the endpoint may take to start (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    output.result(resume(find_target(args), yes=args.yes, timeout=args.timeout))
    return 0
