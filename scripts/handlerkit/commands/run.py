"""Load a handler's bundle on this machine, send it requests and print the replies."""

import argparse

from .. import output
from ..call.attachments import Attachments, add_attachment_options
from ..call.saved_audio import AudioSaver, add_save_option
from ..checks.packages.drift import announce_drift
from ..errors import RequestFailed
from ..local import LocalEndpoint
from ..local.signals import interrupt_on_signals
from ..workspace import find_handler


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a handler, or the path of its folder")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", help="JSON or JSON Lines; - is stdin (default: first example)"
    )
    parser.add_argument("--demo", action="store_true", help="load the manifest's small stand-in model")
    add_attachment_options(parser)
    add_save_option(parser)


def run(args: argparse.Namespace) -> int:
    handler = find_handler(args.name)
    attachments = Attachments(args.image, args.audio, handler)
    lines = attachments.requests(args.file)
    save_audio = AudioSaver(args.save_audio, many_lines=len(lines) > 1, keep=args.audio)
    announce_drift(handler)
    failed = False
    with interrupt_on_signals(), LocalEndpoint(handler, demo=args.demo) as endpoint:
        for line in lines:
            try:
                reply = endpoint.post(*attachments.encode(line.body))
            except RequestFailed as error:
                output.note(f"error: the request on line {line.number} failed: {error}")
                reply, failed = {"error": str(error)}, True
            output.json_result(save_audio(reply, line.number), one_line=True)
    save_audio.warn_if_unused()
    return int(failed)
