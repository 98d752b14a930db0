"""Send requests to a handler's endpoint or a URL. Replies come one a line, in order, and then how fast they came."""

import argparse
import sys

from .. import output
from ..call.batch import Timed, describe_cost
from ..call.destination import Destination, add_token_option, find_destination, is_url
from ..call.fields import Fields
from ..call.numbers import add_patience_options
from ..call.replies import Replies, add_reply_options
from ..call.sender import asks_for_stream
from ..call.target import endpoint_target
from ..call.workload import add_workload_options, read_workload
from ..errors import UsageError
from ..hub.endpoints import add_endpoint_options
from ..workspace import Handler, find_handler

MAX_CONCURRENCY = 256


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="NAME|URL", help="a deployed handler, or any endpoint's URL")
    add_workload_options(parser)
    add_reply_options(parser)
    add("--concurrency", metavar="N", type=int, help="requests at once (default: two a replica, and at least 4)")
    add_patience_options(parser)
    add_endpoint_options(parser)
    add_token_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.concurrency is not None and not 1 <= args.concurrency <= MAX_CONCURRENCY:
        problem = f"--concurrency is {args.concurrency}, but must be from 1 to {MAX_CONCURRENCY}."
        raise UsageError(problem, "Give such a number.")
    handler = _handler(args)
    destination = find_destination(handler or args.target, args.namespace, args.endpoint, args.token_env)
    with destination.connect(args.wait, args.timeout) as sender:
        workload = read_workload(args, Fields(handler or sender, keep=args.keep), handler)
        streams = asks_for_stream(workload.first.body) and not args.repeat
        concurrency = _concurrency(args, destination, streams=streams)
        shows_text = streams and 1 in (concurrency, len(workload.lines))  # Several at once would be interleaved.
        if shows_text:
            sender.on_text = output.piece
        timed = Timed(sender)
        with Replies(args, workload, lambda: endpoint_target(destination.label, destination.endpoint)) as replies:
            if args.repeat:
                destination.wake(sender, workload)
            replies.collect(timed, concurrency, show_progress=not shows_text)
    if replies.fresh:
        lines = replies.fresh if args.batch_size > 1 else None
        output.note(timed.describe(lines))
        bill = args.repeat and destination.bill()
        if bill:
            output.note(describe_cost(timed, lines, *bill))
    return int(replies.failures > 0)


def _handler(args: argparse.Namespace) -> Handler | None:
    if not is_url(args.target):
        return find_handler(args.target).at_stage(args.stage)
    if args.stage:
        raise UsageError("--stage finds a handler's endpoint.", "Leave it out when you give a URL.")
    return None


def _concurrency(args: argparse.Namespace, destination: Destination, *, streams: bool) -> int:
    if args.concurrency:
        return args.concurrency
    if streams and sys.stderr.isatty() and not args.out:
        return 1  # Someone is reading along.
    return min(max(4, 2 * destination.max_replicas), MAX_CONCURRENCY)
