"""Where the replies of `run` and `call` go: one line each, to stdout or to a file that a later run can resume."""

import argparse
import json
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Self, TextIO

from tqdm import tqdm

from .. import output
from ..errors import Failure, UsageError
from ..redact import escape_json
from .courier import Outcome
from .journal import Journal
from .numbers import count
from .out_file import has_content, open_out, require_safe_out
from .saved_audio import AudioSaver, add_save_option
from .sender import Unavailable
from .workload import REPLY_KEY, Workload


def add_reply_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", type=Path, help="write the replies here; the command then resumes")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--restart", dest="earlier", action="store_const", const="drop", help="replace --out, sending every line")
    earlier("--resume", dest="earlier", action="store_const", const="keep", help="go on though the handler changed")
    parser.add_argument("--repeat", metavar="N", type=count, help="a load test: send everything N times")
    add_save_option(parser)


class Replies:
    """`target` names what answers, so that the replies of two are not mixed in one file."""

    def __init__(self, args: argparse.Namespace, workload: Workload, target: str) -> None:
        if args.earlier and not args.out:
            raise UsageError("--resume and --restart are about an output file.", "Name it with --out FILE.")
        if args.repeat and args.save_audio:
            raise UsageError("--repeat would overwrite the files of --save-audio in each round.", "Leave one out.")
        inputs = [*map(Path, args.files), *args.image, *args.audio]
        require_safe_out(args.out, inputs)
        self._out: Path | None = args.out
        self._only_count = bool(args.repeat) and sys.stdout.isatty()  # Nobody reads a load test's replies.
        self._save_audio = AudioSaver(args.save_audio, many_lines=len(workload.lines) > 1, keep=inputs)
        self._save_audio.require_spared(line.file for line in workload.lines if line.file)
        self.total = self.failures = self.fresh = 0  # `fresh` were answered in this run.
        self.journal = None
        if self._out:
            self._out.parent.mkdir(parents=True, exist_ok=True)
            self.journal = Journal(self._out, target, args.earlier)

    def write(self, outcomes: Iterable[Outcome]) -> None:
        if self._out:
            self._write_file(outcomes, self._out)
        else:
            self._write(outcomes, None if self._only_count else sys.stdout)
        self._save_audio.warn_if_unused()
        summary = f"Answered {self.total - self.failures:,} of {self.total:,}."
        if self._out and self.failures:
            output.note(f"{summary} Running it again retries the rest.")
        elif self._out or self.total > 1:
            output.note(summary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.journal is not None:
            self.journal.close()

    def _write_file(self, outcomes: Iterable[Outcome], out: Path) -> None:
        replaces = has_content(out)
        try:
            with open_out(out) as file:
                self._write(outcomes, file)
                if replaces and self.failures == self.total:
                    raise Failure(f"Every request failed, so {out} was left as it was.", "Correct the cause first.")
        except (Unavailable, KeyboardInterrupt):
            output.note("The replies so far are kept. To go on, run the command again, without --restart.")
            raise

    def _write(self, outcomes: Iterable[Outcome], file: TextIO | None) -> None:
        """A failure has its line too, so that replies and requests stay in step."""
        below_bar = tqdm.external_write_mode if file and file.isatty() else nullcontext
        for outcome in outcomes:
            self._count(outcome)
            if file:
                with below_bar():
                    print(self._output_line(outcome), file=file, flush=True)

    def _count(self, outcome: Outcome) -> None:
        self.total += 1
        if outcome.failed:
            self.failures += 1
            with tqdm.external_write_mode():
                output.note(f"error: {outcome.line.place} failed: {outcome.reply['error']}")
        elif not outcome.resumed:
            self.fresh += 1

    def _output_line(self, outcome: Outcome) -> str:
        value = self._save_audio(outcome.reply, outcome.line.number)
        if outcome.line.kept:
            value = outcome.line.kept | {REPLY_KEY: value}
        return escape_json(json.dumps(value, ensure_ascii=False))
