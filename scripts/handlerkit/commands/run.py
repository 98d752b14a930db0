"""Load a handler's bundle on this machine, send it requests and print the replies, one a line."""

import argparse

from .. import output
from ..call.batch import Timed
from ..call.fields import Fields
from ..call.replies import Replies, add_reply_options
from ..call.target import local_target
from ..call.workload import add_workload_options, input_paths, read_workload
from ..checks.packages.drift import announce_drift
from ..local import LocalEndpoint
from ..local.staging import interrupt_on_signals
from ..workspace import find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument("--demo", action="store_true", help="load the manifest's small stand-in model")
    add_workload_options(parser)
    add_reply_options(parser)


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name)
    workload = read_workload(args, Fields(handler, keep=args.keep), handler)
    with Replies(args, workload, lambda: local_target(handler, demo=args.demo, inputs=input_paths(args))) as replies:
        announce_drift(handler)
        with interrupt_on_signals(), LocalEndpoint(handler, demo=args.demo) as endpoint:
            timed = Timed(endpoint)
            replies.collect(timed, concurrency=1)
    if replies.fresh > 1:
        output.note(timed.describe(replies.fresh if args.batch_size > 1 else None))
    return int(replies.failures > 0)
