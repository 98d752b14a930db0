"""A file of requests, sent concurrently, with a progress bar and without repeating what a journal holds."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tqdm import tqdm

from .. import output
from ..workspace.request_file import Line
from .attachments import Attachments
from .courier import Courier, Outcome, Poster
from .grouping import Grouper, may_share_request
from .journal import Journal
from .on_disk import DiskIndex, DiskList
from .ordered_map import map_in_order

__all__ = ["Outcome", "send_all"]


class _Task(NamedTuple):
    line: Line
    key: str = ""  # In the journal.
    done: bool = False  # By an earlier run.


def send_all(
    sender: Poster,
    lines: Iterable[Line],
    attachments: Attachments,
    journal: Journal | None,
    concurrency: int,
    *,
    batch_size: int = 1,
    show_progress: bool = True,
) -> Iterator[Outcome]:
    """An outcome for each line, in order. A failure is not journalled, so the next run tries that line again."""
    tasks = DiskList(_tasks(lines, attachments, journal))
    done, answered, ends = _survey(tasks)
    if done:
        output.note(f"Kept {done:,} of {len(tasks):,} replies from the last run. --restart sends them all again.")
    grouper = Grouper(Courier(sender, attachments, ends, answered))

    def send(group: list[_Task]) -> list[Outcome]:
        outcomes = grouper.deliver([task.line for task in group])
        for task, outcome in zip(group, outcomes, strict=True):
            if journal is not None and not outcome.failed:
                journal[task.key] = outcome.reply
        with bar.get_lock():
            bar.update(len(group))
        return outcomes

    def outcome_of(task: _Task) -> Outcome:
        if journal is not None and task.done:
            return Outcome(task.line, journal[task.key], resumed=True)
        return next(sent)

    shown = show_progress and len(tasks) > 1 and sys.stderr.isatty()
    with tqdm(total=len(tasks), initial=done, unit="line", disable=not shown) as bar:
        groups = _groups((task for task in tasks if not task.done), batch_size)
        sent = itertools.chain.from_iterable(map_in_order(send, groups, concurrency))
        yield from map(outcome_of, tasks)


def _tasks(lines: Iterable[Line], attachments: Attachments, journal: Journal | None) -> Iterator[_Task]:
    """Equal lines are counted, since each is owed its own sample."""
    if journal is None:
        yield from map(_Task, lines)
        return
    seen = DiskIndex()
    for line in lines:
        fingerprint = attachments.fingerprint(line.body, line.file)
        occurrence = (seen.get(fingerprint) or 0) + 1
        seen[fingerprint] = occurrence
        key = f"{fingerprint}-{occurrence}"
        yield _Task(line, key, key in journal)


def _survey(tasks: Iterable[_Task]) -> tuple[int, Line | None, list[Line]]:
    """How many lines are done, the first of those, and the first and last of all."""
    done, answered = 0, None
    ends: list[Line] = []
    for task in tasks:
        ends = [*ends[:1], task.line]
        if task.done:
            done += 1
            answered = answered or task.line
    return done, answered, ends


def _groups(tasks: Iterable[_Task], size: int) -> Iterator[list[_Task]]:
    group: list[_Task] = []
    for task in tasks:
        if group and (len(group) == size or not may_share_request(group[0].line, task.line)):
            yield group
            group = []
        group.append(task)
    if group:
        yield group
