"""Print the end of an endpoint's log, with secrets hidden."""

import argparse
from contextlib import suppress

from .. import output
from ..deploy.logs import follow, hidden, read_log, show_fix
from ..deploy.rollout import FAILED
from ..deploy.target import add_target_arguments, find_target
from ..errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument("--tail", metavar="N", type=int, default=100, help="how many lines (default: %(default)s)")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing new lines, until Ctrl-C")


def run(args: argparse.Namespace) -> int:
    if args.tail < 1:
        raise UsageError(f"--tail is {args.tail}.", "Give a number of lines, 1 or more.")
    target = find_target(args)
    hub, endpoint = target.hub, target.endpoint
    log = read_log(hub, endpoint.namespace, endpoint.name, args.tail)
    if log:
        output.result("\n".join(hidden(log)[-args.tail :]))
    else:
        output.note(f"The log of {target.label} is empty. Its state is {endpoint.status}.")
    if endpoint.status in FAILED:
        show_fix(log)
    if args.follow:
        with suppress(KeyboardInterrupt):
            for lines in follow(hub, endpoint.namespace, endpoint.name, log):
                output.result("\n".join(lines))
    return 0
