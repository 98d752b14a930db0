"""Send a request, or a JSON Lines file of them, to a handler's endpoint or a URL. Replies come one a line, in order."""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from .. import output
from ..call.attachments import Attachments, add_attachment_options
from ..call.batch import Outcome, send_all
from ..call.destination import add_destination_options, find_destination, is_url
from ..call.journal import Journal
from ..call.out_file import has_content, open_out
from ..call.saved_audio import AudioSaver, add_save_option
from ..call.seconds import seconds
from ..call.sender import DEFAULT_TIMEOUT, DEFAULT_WAIT, Sender, Unavailable
from ..errors import Failure, UsageError
from ..redact import escape_json
from ..workspace import find_handler

MAX_CONCURRENCY = 256


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="NAME|URL", help="a deployed handler, or any endpoint's URL")
    add("file", metavar="FILE", nargs="?", help="JSON or JSON Lines; - is stdin (default: first example)")
    add("--out", metavar="FILE", type=Path, help="write the replies here; the same command then resumes")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--restart", dest="earlier", action="store_const", const="drop", help="replace --out, sending every line")
    earlier("--resume", dest="earlier", action="store_const", const="keep", help="go on though the endpoint changed")
    add("--concurrency", metavar="N", type=int, help="requests at once (default: two a replica, and at least 4)")
    add("--wait", metavar="SECONDS", type=seconds, default=DEFAULT_WAIT, help="for it to wake (default: %(default)g)")
    add("--timeout", metavar="SECONDS", type=seconds, default=DEFAULT_TIMEOUT, help="a reply (default: %(default)g)")
    add_attachment_options(parser)
    add_save_option(parser)
    add_destination_options(parser)


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    handler = None if is_url(args.target) else find_handler(args.target)
    attachments = Attachments(args.image, args.audio, handler)
    lines = attachments.requests(args.file)
    save_audio = AudioSaver(args.save_audio, many_lines=len(lines) > 1, keep=args.audio)
    destination = find_destination(handler or args.target, args.namespace, args.endpoint, args.token_env)
    concurrency = args.concurrency or min(max(4, 2 * destination.max_replicas), MAX_CONCURRENCY)

    with Sender(destination.url, token=destination.token, wait=args.wait, timeout=args.timeout) as sender:
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            with Journal(args.out, destination.label, args.earlier) as journal:
                outcomes = send_all(sender, lines, attachments, journal, concurrency)
                failures = _write_file(outcomes, args.out, save_audio, len(lines))
        else:
            outcomes = send_all(sender, lines, attachments, None, concurrency)
            failures = _write(outcomes, sys.stdout, save_audio)
    save_audio.warn_if_unused()
    summary = f"Answered {len(lines) - failures:,} of {len(lines):,}."
    if args.out and failures:
        output.note(f"{summary} Running it again retries the rest.")
    elif args.out or len(lines) > 1:
        output.note(summary)
    return 1 if failures else 0


def _write_file(outcomes: Iterable[Outcome], out: Path, save_audio: AudioSaver, total: int) -> int:
    replaces = has_content(out)
    try:
        with open_out(out) as replies:
            failures = _write(outcomes, replies, save_audio)
            if replaces and failures == total:
                raise Failure(f"Every request failed, so {out} was left as it was.", "Correct the cause first.")
    except (Unavailable, KeyboardInterrupt):
        output.note("The replies so far are kept. To go on, run the command again, without --restart.")
        raise
    return failures


def _write(outcomes: Iterable[Outcome], replies: TextIO, save_audio: AudioSaver) -> int:
    """Returns how many failed. A failure has its line too, so that replies and requests stay in step."""
    failures = 0
    for outcome in outcomes:
        if outcome.failed:
            failures += 1
            output.note(f"error: the request on line {outcome.line.number} failed: {outcome.reply['error']}")
        reply = save_audio(outcome.reply, outcome.line.number)
        print(escape_json(json.dumps(reply, ensure_ascii=False)), file=replies, flush=True)
    return failures


def _check_options(args: argparse.Namespace) -> None:
    if args.concurrency is not None and not 1 <= args.concurrency <= MAX_CONCURRENCY:
        raise UsageError(
            f"--concurrency is {args.concurrency}, but must be from 1 to {MAX_CONCURRENCY}.", "Give such a number."
        )
    if args.earlier and not args.out:
        raise UsageError("--resume and --restart are about an output file.", "Name it with --out FILE.")
    if args.out and args.out.exists():
        if not args.out.is_file():
            raise UsageError(f"--out is {args.out}, which is not a plain file.", "Give a file's name.")
        inputs = [Path(args.file or "-"), *args.image, *args.audio]
        if any(path.exists() and path.samefile(args.out) for path in inputs):
            raise UsageError(f"--out would overwrite the input {args.out}.", "Choose another name.")
