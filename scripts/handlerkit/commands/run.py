"""Load a handler's bundle on this machine, send it requests and print the replies, one a line."""

import argparse
import hashlib

from .. import output
from ..call.batch import send_all
from ..call.fields import Fields
from ..call.replies import Replies, add_reply_options
from ..call.timing import Timed
from ..call.workload import add_workload_options, read_workload
from ..checks.packages.drift import announce_drift
from ..local import LocalEndpoint
from ..local.signals import interrupt_on_signals
from ..workspace import Handler, find_handler
from ..workspace.bundle import build_bundle


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument("--demo", action="store_true", help="load the manifest's small stand-in model")
    add_workload_options(parser)
    add_reply_options(parser)


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name)
    workload = read_workload(args, Fields(handler), handler)
    with Replies(args, workload, _label(handler, demo=args.demo)) as replies:
        announce_drift(handler)
        with interrupt_on_signals(), LocalEndpoint(handler, demo=args.demo) as endpoint:
            timed = Timed(endpoint)
            lines, attachments = workload.repeated(args.repeat), workload.attachments
            replies.write(send_all(timed, lines, attachments, replies.journal, 1, batch_size=args.batch_size))
    if replies.fresh > 1:
        output.note(timed.describe(replies.fresh if args.batch_size > 1 else None))
    return int(replies.failures > 0)


def _label(handler: Handler, *, demo: bool) -> str:
    """Changes with the code and the manifest, as an endpoint's revision does."""
    digest = hashlib.sha256()
    for name, path in build_bundle(handler).files.items():
        if name.endswith((".py", ".toml", ".lock")):  # Not every file, since --out may lie in the same folder.
            digest.update(path.read_bytes())
    model = f"{handler.name}'s stand-in" if demo else handler.name
    return f"{model} on this machine, with code {digest.hexdigest()[:12]}"
