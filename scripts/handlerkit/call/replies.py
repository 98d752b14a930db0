"""Where the replies of `run` and `call` go: one line each, to stdout or to a file that a later run can resume."""

import argparse
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TextIO

from tqdm import tqdm

from .. import output
from ..common.hosting.worker import sound_type
from ..errors import Failure, UsageError
from ..redact import escape_json
from ..workspace import outputs
from ..workspace.expected import why_unfinished
from ..workspace.request_file import Line
from .attachments import content_type, decode_base64
from .batch import Outcome, Poster, send_all
from .journal import Journal
from .numbers import count
from .sender import Unavailable
from .target import Target
from .workload import REPLY_KEY, DiskList, Workload, input_paths

AUDIO_KEYS = ("audio_base64", "audio")
SAVED_KEY = "audio_file"


def add_reply_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", type=Path, help="write the replies here; the command then resumes")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--restart", dest="earlier", action="store_const", const="drop", help="replace --out, sending every line")
    earlier("--resume", dest="earlier", action="store_const", const="keep", help="go on though something changed")
    parser.add_argument("--repeat", metavar="N", type=count, help="a load test: send everything N times")
    parser.add_argument("--save-audio", metavar="PATH", help="write returned audio to this file or folder")


def require_safe_out(args: argparse.Namespace) -> None:
    out = args.out
    if out is None or not out.exists():
        return
    if not out.is_file():
        raise UsageError(f"--out is {out}, which is not a plain file.", "Give a file's name.")
    if any(path.exists() and path.samefile(out) for path in input_paths(args)):
        raise UsageError(f"--out would overwrite the input {out}.", "Choose another name.")


class Replies:
    """Refuses at once whatever would lose a file or mix two targets' replies. Only `--out` asks for the `target`."""

    def __init__(self, args: argparse.Namespace, workload: Workload, target: Callable[[], Target]) -> None:
        if args.earlier and not args.out:
            raise UsageError("--resume and --restart are about an output file.", "Name it with --out FILE.")
        if args.repeat and args.save_audio:
            raise UsageError("--repeat would overwrite the files of --save-audio in each round.", "Leave one out.")
        require_safe_out(args)
        self._out: Path | None = args.out
        self._only_count = bool(args.repeat) and sys.stdout.isatty()  # Nobody reads a load test's replies.
        self.total = self.failures = self.fresh = 0  # `fresh` were answered in this run.
        self._audio = _AudioSaver(args.save_audio, many_lines=len(workload.lines) > 1)
        self._audio.require_spared(itertools.chain(input_paths(args), (line.file for line in workload.lines)))
        lines: Iterable[Line] = itertools.chain.from_iterable(itertools.repeat(workload.lines, args.repeat or 1))
        self._journal = None
        answering = target() if self._out else None
        with ExitStack() as cleanup:
            if self._out:
                self._journal = journal = _open_journal(self._out, restart=args.earlier == "drop")
                cleanup.callback(journal.close)
                lines = (replace(line, key=journal.want(workload.attachments.fingerprint(line))) for line in lines)
            self._workload = replace(workload, lines=DiskList(lines))
            has_replies = self._journal is not None and len(self._journal) > 0
            if not has_replies:  # Else the files may be theirs, which is found as each is written.
                self._audio.require_free(replaces_own=not self._out)
            if self._journal is not None and answering:
                _begin(self._journal, args, answering)
            self._cleanup = cleanup.pop_all()

    def collect(self, poster: Poster, concurrency: int, *, show_progress: bool = True) -> None:
        outcomes = send_all(poster, self._workload, concurrency, self._journal, show_progress=show_progress)
        if self._out:
            self._write_file(outcomes, self._out)
        else:
            self._write(outcomes, None if self._only_count else sys.stdout)
        self._audio.warn_if_unused()
        summary = f"Answered {self.total - self.failures:,} of {self.total:,}."
        if self._out and self.failures:
            output.note(f"{summary} Running it again retries the rest.")
        elif self._out or self.total > 1:
            output.note(summary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _write_file(self, outcomes: Iterable[Outcome], out: Path) -> None:
        replaces = outputs.has_content(out)
        try:
            with outputs.open_out(out) as file:
                self._write(outcomes, file)
                if replaces and self.failures == self.total:
                    raise Failure(f"Every request failed, so {out} was left as it was.", "Correct the cause first.")
        except (Unavailable, KeyboardInterrupt):
            output.note("The replies so far are kept. To go on, run the command again, without --restart.")
            raise
        assert self._journal is not None
        self._journal.finish()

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
        if outcome.problem:
            self.failures += 1
            with tqdm.external_write_mode():
                output.note(f"error: {outcome.line.place} failed: {outcome.problem}")
        elif not outcome.resumed:
            self.fresh += 1

    def _output_line(self, outcome: Outcome) -> str:
        value = self._audio.save(outcome.reply, outcome.line.number)
        if outcome.line.kept:
            value = outcome.line.kept | {REPLY_KEY: value}
        return escape_json(json.dumps(value, ensure_ascii=False))


def _open_journal(out: Path, *, restart: bool) -> Journal:
    """Only if `out` may be replaced."""
    if outputs.has_content(out) and not outputs.has_content(outputs.journal_of(out)):
        outputs.require_replaceable(out, "--out")
        if not restart:
            raise Failure(f"{out} exists, and has no journal to go on from.", "Choose another --out, or add --restart.")
    out.parent.mkdir(parents=True, exist_ok=True)
    journal = Journal(out)
    if outputs.has_content(out) and not (outputs.is_unchanged(out) or _adopt(out, journal)):
        journal.close()
        fix = "Choose another --out. Or move it away and add --resume, which writes it anew from the journal."
        raise Failure(f"{out} has been changed since handlerkit wrote it.", fix, kind="edited")
    return journal


def _adopt(out: Path, journal: Journal) -> bool:
    """A killed run leaves no checksum. Its output is unedited if every finished reply in it is the journal's."""
    if outputs.is_recorded(out):
        return False
    known = {hash(_without_audio(reply)) for reply in journal.replies()}
    with out.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                if text.endswith(b"\n"):
                    return False
                break  # It was killed in mid-write.
            forms = [line, line.get(REPLY_KEY, line)] if isinstance(line, dict) else [line]
            if not any(why_unfinished(reply) or hash(_without_audio(reply)) in known for reply in forms):
                return False
    outputs.record(out)
    return True


def _without_audio(reply: Any) -> str:
    """The same before and after `--save-audio`."""
    if isinstance(reply, list):
        return json.dumps([_without_audio(item) for item in reply])
    reply = _keyed(reply)
    if isinstance(reply, dict):
        reply = {key: value for key, value in reply.items() if key not in (*AUDIO_KEYS, SAVED_KEY)}
    return json.dumps(reply)


def _keyed(reply: Any) -> Any:
    """A reply that is nothing but a sound, in the form of one that holds it."""
    if isinstance(reply, str) and sound_type(decode_base64(reply)):
        return {AUDIO_KEYS[0]: reply}
    return reply


def _begin(journal: Journal, args: argparse.Namespace, target: Target) -> None:
    source = None
    if args.files != ["-"]:
        shared = os.path.commonpath(map(os.path.abspath, args.files or [args.out]))
        source = os.path.relpath(shared, args.out.parent)
    if args.earlier == "drop" or not (args.earlier or args.out.exists()):  # Deleting it is a way to start again.
        journal.clear()
    elif not args.earlier:
        journal.require_same_target(target)
        journal.require_same_input(source)
    journal.begin(target, source)


class _AudioSaver:
    """`--save-audio`. Names each file after its request's line and its place in the batch, where there are several."""

    def __init__(self, path: str | None, *, many_lines: bool) -> None:
        self._path, self._many_lines, self._saved = None, many_lines, False
        self._taken: list[Path] = []  # Files that have a name which a reply may get.
        if path is None:
            return
        self._path = Path(path).expanduser()
        if path.endswith(("/", os.sep)) or self._path.is_dir():
            self._path /= "reply"
        self._path.parent.mkdir(parents=True, exist_ok=True)  # Now, so that a bad path costs no request.
        suffix = re.escape(self._path.suffix) or r"\.(wav|flac|ogg|mp3|webm|m4a|bin)"
        names = re.compile(rf"{re.escape(self._path.stem)}(-\d+)*{suffix}", re.IGNORECASE)
        self._taken = [each for each in sorted(self._path.parent.iterdir()) if names.fullmatch(each.name)]

    def require_spared(self, inputs: Iterable[Path | None]) -> None:
        taken = {path.resolve() for path in self._taken}
        for path in inputs if taken else ():
            if path and path.resolve() in taken:
                raise UsageError(f"--save-audio would overwrite the input {path}.", "Choose another name or folder.")

    def require_free(self, *, replaces_own: bool) -> None:
        for path in self._taken:
            outputs.require_replaceable(path, "--save-audio")
            if not replaces_own:
                problem = f"{path} is the audio of an earlier run, whose output may name it."
                raise Failure(problem, "Move or delete it, or choose another --save-audio.", kind="other-input")

    def save(self, reply: Any, line_number: int) -> Any:
        """The reply, with `audio_file` in place of its audio."""
        tag = f"-{line_number}" if self._many_lines else ""
        if not isinstance(reply, list):
            return self._save(reply, tag)
        if len(reply) == 1:
            return [self._save(reply[0], tag)]
        return [self._save(item, f"{tag}-{index}") for index, item in enumerate(reply)]

    def warn_if_unused(self) -> None:
        if self._path and not self._saved:
            output.note(f"warning: no reply was a sound or had base64 in {' or '.join(AUDIO_KEYS)}, so none was saved.")

    def _save(self, reply: Any, tag: str) -> Any:
        if self._path is None:
            return reply
        item = _keyed(reply)
        if not isinstance(item, dict):
            return reply
        for key in AUDIO_KEYS:
            data = isinstance(item.get(key), str) and decode_base64(item[key])
            if not data:
                continue
            suffix = self._path.suffix or _suffix_for(data)
            path = self._path.with_name(f"{self._path.stem}{tag}{suffix}")
            outputs.write_bytes(path, data, "--save-audio")
            self._saved = True
            rest = {name: value for name, value in item.items() if name != key}
            return rest | {SAVED_KEY: str(path)}
        return item


def _suffix_for(data: bytes) -> str:
    found = content_type(data)
    if found is None:
        return ".bin"
    if found == "audio/mpeg":
        return ".mp3"
    return "." + found.partition("/")[2]
