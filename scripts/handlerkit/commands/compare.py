"""Send the same requests to two handlers, and print how many replies agree, the differences and both latencies.

A and B are each NAME (the handler on this machine), NAME@STAGE (a stage's endpoint), NAME@ (the endpoint of no stage)
or a URL.
"""

import argparse
import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import output
from ..call.batch import Outcome, Poster, Timed, send_all
from ..call.destination import Destination, add_token_option, find_destination, is_url
from ..call.fields import Fields
from ..call.numbers import add_patience_options, amount, count, fraction
from ..call.replies import require_safe_out
from ..call.sender import Sender
from ..call.workload import DiskList, Workload, add_workload_options, read_workload
from ..errors import Failure, UsageError
from ..local import LocalEndpoint
from ..local.staging import interrupt_on_signals
from ..redact import escape_json
from ..workspace import Handler, find_handler, outputs
from ..workspace.difference import TOLERANCE, Difference, differences, show
from ..workspace.request_file import Line

LINES_SHOWN = 5
DIFFERENCES_SHOWN = 3  # Of each line.
PATHS_SHOWN = 10
_CHARS_BEFORE = 40


@dataclass(frozen=True)
class _Side:
    label: str
    declarer: Handler | Sender  # Who knows the request's fields.
    remote: tuple[Destination, Sender] | None = None  # None for a handler on this machine.


@dataclass
class Comparison:
    """A request that both sides refuse alike is no evidence for either, so it is left out of the agreement."""

    tolerance: float
    ignore: Collection[str]
    agreed: int = 0
    differed: int = 0
    failed_alike: int = 0
    first_error: str = ""  # Of those that failed alike.
    paths: Counter[str] = field(default_factory=Counter)  # In how many replies each one differs.
    shown: list[tuple[Line, list[Difference]]] = field(default_factory=list)
    disputed: Outcome | None = None  # B's first reply that differs from one of A's.

    @property
    def compared(self) -> int:
        return self.agreed + self.differed

    def add(self, a: Outcome, b: Outcome) -> list[Difference]:
        if a.problem and a.reply == b.reply:
            self.failed_alike += 1
            self.first_error = self.first_error or f"{a.line.place}: {show(a.reply)}"
            return []
        if a.problem or b.problem:
            found = [Difference(_who_failed(a, b), a.reply, b.reply)]
        else:
            found = self.between(a.reply, b.reply)
            if found and not self.disputed:
                self.disputed = b
        if not found:
            self.agreed += 1
            return []
        self.differed += 1
        self.paths.update(general_paths(found))
        if len(self.shown) < LINES_SHOWN:
            self.shown.append((a.line, found))
        return found

    def between(self, a: Any, b: Any) -> list[Difference]:
        return list(differences(self._without_ignored(a), self._without_ignored(b), self.tolerance))

    def print_differences(self) -> None:
        for line, found in self.shown:
            kept = [f"{name} {show(value)}" for name, value in line.kept.items() if not line.file]
            output.result(", ".join([line.place, *kept]))
            for difference in found[:DIFFERENCES_SHOWN]:
                a, b = _from_near_the_difference(difference.one, difference.other)
                output.result(f"  {difference.path}\n    A: {show(a)}\n    B: {show(b)}")
            if len(found) > DIFFERENCES_SHOWN:
                output.result(f"  and {len(found) - DIFFERENCES_SHOWN:,} more")
        if self.differed > LINES_SHOWN:
            output.result(f"and {self.differed - LINES_SHOWN:,} more lines, which --out FILE would list")
        if self.differed:
            counts = [(path, f"{replies:,}") for path, replies in self.paths.most_common(PATHS_SHOWN)]
            output.result("")
            output.table([("Difference", "Replies"), *counts])
            output.result("")

    def _without_ignored(self, value: Any) -> Any:
        if not self.ignore:
            return value
        if isinstance(value, dict):
            return {key: self._without_ignored(inner) for key, inner in value.items() if key not in self.ignore}
        if isinstance(value, list):
            return [self._without_ignored(inner) for inner in value]
        return value


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="NAME, NAME@STAGE, NAME@ or a URL")
    add("b", metavar="B", help="another")
    add("--min-agreement", metavar="SHARE", type=fraction, default=1.0, help="exit with 1 below this (default: 1)")
    add("--tolerance", metavar="X", type=amount, default=TOLERANCE, help="between numbers (default: %(default)g)")
    add("--ignore", metavar="KEY", action="append", default=[], help="a key of the replies, at any depth")
    add("--out", metavar="FILE", type=Path, help="write each pair of replies that differ")
    add("--demo", action="store_true", help="a handler on this machine loads its stand-in model")
    add_workload_options(parser, needs_file=True)
    add("--concurrency", metavar="N", type=count, default=1, help="requests at once, to an endpoint (default: 1)")
    add_patience_options(parser)
    add("--namespace", metavar="NS", help="the user or organisation that has the endpoints")
    add_token_option(parser)


def run(args: argparse.Namespace) -> int:
    require_safe_out(args)
    if args.out:
        if outputs.has_content(outputs.journal_of(args.out)):
            problem = f"{args.out} is where `call` or `run` keeps its replies."
            raise Failure(problem, "Choose another --out.", kind="not-ours")
        outputs.require_replaceable(args.out, "--out")
    if args.token_env and not (is_url(args.a) or is_url(args.b)):
        raise UsageError("--token-env is for a side that is a URL.", "Leave it out. An endpoint gets your Hub token.")
    comparison = Comparison(args.tolerance, args.ignore)
    with interrupt_on_signals(), ExitStack() as cleanup:
        a, b = _find_side(args.a, args, cleanup), _find_side(args.b, args, cleanup)
        workload = read_workload(args, Fields(a.declarer, b.declarer, keep=args.keep))
        # One after the other, so that they share neither this machine's memory nor its cores.
        with _start(a, workload, args) as poster:
            timed_a = Timed(poster)
            outcomes_a = DiskList(_send(timed_a, a, workload, args))
        with _start(b, workload, args) as poster:
            timed_b = Timed(poster)
            _compare(comparison, zip(outcomes_a, _send(timed_b, b, workload, args), strict=True), args.out)
            comparison.print_differences()
            _explain_noise(comparison, poster, workload)
    output.result(f"A is {a.label}\n   {timed_a.describe()}")
    output.result(f"B is {b.label}\n   {timed_b.describe()}")
    _judge(comparison, args.min_agreement)
    return 0


def _find_side(text: str, args: argparse.Namespace, cleanup: ExitStack) -> _Side:
    handler = None
    if is_url(text):
        destination = find_destination(text, token_variable=args.token_env)
    elif "@" in text and not Path(text).is_dir():
        name, _, stage = text.rpartition("@")
        handler = find_handler(name).at_stage(stage or None)
        destination = find_destination(handler, args.namespace)
    else:
        handler = find_handler(text)
        return _Side(f"{text} on this machine", handler)
    sender = cleanup.enter_context(destination.connect(args.wait, args.timeout))
    return _Side(destination.label, handler or sender, (destination, sender))


def _start(side: _Side, workload: Workload, args: argparse.Namespace) -> AbstractContextManager[Poster]:
    output.note(f"Sending to {side.label}")
    if side.remote:
        destination, sender = side.remote
        destination.wake(sender, workload)
        return nullcontext(sender)
    assert isinstance(side.declarer, Handler)
    return LocalEndpoint(side.declarer, demo=args.demo)


def _send(poster: Poster, side: _Side, workload: Workload, args: argparse.Namespace) -> Iterator[Outcome]:
    concurrency = args.concurrency if side.remote else 1
    return send_all(poster, workload, concurrency)


def _compare(comparison: Comparison, pairs: Iterator[tuple[Outcome, Outcome]], out: Path | None) -> None:
    with outputs.open_out(out) if out else nullcontext() as file:
        for a, b in pairs:
            found = comparison.add(a, b)
            if found and file:
                record: dict[str, Any] = {"line": a.line.number, "kept": a.line.kept, "paths": general_paths(found)}
                record |= {"a": a.reply, "b": b.reply}
                print(escape_json(json.dumps(record, ensure_ascii=False)), file=file)


def _explain_noise(comparison: Comparison, poster: Poster, workload: Workload) -> None:
    """Send B one request again. Whatever differs between its two replies is noise, and says nothing about A."""
    first = comparison.disputed
    if first is None:
        return
    try:
        again = poster.post(*workload.attachments.encode(first.line))
    except Failure:
        return  # The comparison stands without this advice.
    paths = general_paths(comparison.between(first.reply, again))
    if paths:
        output.note(
            f"warning: B does not agree with itself: {first.line.place}, sent again, changed {', '.join(paths)}. "
            "If it samples, add --set temperature=0 or --set seed=1. Leave out a time or an id with --ignore KEY."
        )


def _judge(comparison: Comparison, least: float) -> None:
    if comparison.failed_alike:
        output.result(f"Left out {comparison.failed_alike:,} that failed alike, such as {comparison.first_error}")
    if not comparison.compared:
        raise Failure("Every request failed on both sides.", "Correct the requests.", kind="nothing-compared")
    percent = math.floor(1000 * comparison.agreed / comparison.compared) / 10  # So that only all are 100%.
    output.result(f"{comparison.agreed:,} of {comparison.compared:,} replies agree ({percent:g}%).")
    if comparison.agreed / comparison.compared < least:
        fix = "If the differences are wanted, lower --min-agreement."
        raise Failure(f"The agreement is below {100 * least:g}%.", fix, kind="disagreement")


def general_paths(found: list[Difference]) -> list[str]:
    """Each once, and without positions, so that a vector's thousand numbers are one path."""
    return list(dict.fromkeys(re.sub(r"\[\d+\]", "[]", difference.path) for difference in found))


def _who_failed(a: Outcome, b: Outcome) -> str:
    if not b.problem:
        return "only A failed"
    if not a.problem:
        return "only B failed"
    return "both failed, differently"


def _from_near_the_difference(a: Any, b: Any) -> tuple[Any, Any]:
    """Two long texts that start alike would look the same once they are cut short."""
    if not (isinstance(a, str) and isinstance(b, str)):
        return a, b
    start = len(os.path.commonprefix([a, b])) - _CHARS_BEFORE  # noqa: RUF071
    if start <= 0:
        return a, b
    return f"...{a[start:]}", f"...{b[start:]}"
