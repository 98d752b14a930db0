"""A file of requests, sent concurrently, with a progress bar and without repeating what a journal holds."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from .. import output
from ..errors import RequestFailed
from ..workspace.request_file import Line
from .attachments import Attachments
from .journal import Journal
from .ordered_map import map_in_order
from .sender import Sender


@dataclass(frozen=True)
class Outcome:
    line: Line
    reply: Any
    failed: bool = False


def send_all(
    sender: Sender, lines: Sequence[Line], attachments: Attachments, journal: Journal | None, concurrency: int
) -> Iterator[Outcome]:
    """An outcome for each line, in order. A refusal is not journalled, so the next run tries that line again."""
    keyed = list(zip(_keys(lines, attachments), lines, strict=True))
    kept = {key for key, _ in keyed if journal is not None and key in journal}
    if kept:
        output.note(f"Kept {len(kept):,} of {len(lines):,} replies from the last run. --restart sends them all again.")

    def send(item: tuple[str, Line]) -> Outcome:
        key, line = item
        try:
            outcome = Outcome(line, sender.post(*attachments.encode(line.body)))
        except RequestFailed as error:
            outcome = Outcome(line, {"error": str(error)}, failed=True)
        if journal is not None and not outcome.failed:
            journal[key] = outcome.reply
        with bar.get_lock():
            bar.update()
        return outcome

    hidden = len(lines) == 1 or not sys.stderr.isatty()
    with tqdm(total=len(lines), initial=len(kept), unit="request", disable=hidden) as bar:
        sent = map_in_order(send, [(key, line) for key, line in keyed if key not in kept], concurrency)
        for key, line in keyed:
            outcome = Outcome(line, journal[key]) if journal is not None and key in kept else next(sent)
            with tqdm.external_write_mode():  # The caller prints, and the bar is drawn again below that.
                yield outcome


def _keys(lines: Sequence[Line], attachments: Attachments) -> Iterator[str]:
    """Equal lines are counted, since each is owed its own sample."""
    seen: Counter[str] = Counter()
    for line in lines:
        fingerprint = attachments.fingerprint(line.body)
        seen[fingerprint] += 1
        yield f"{fingerprint}-{seen[fingerprint]}"
