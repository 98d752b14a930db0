"""Plans, conflicts and diffs, as the user reads them."""

import difflib
import io
import shlex

from .. import output
from ..redact import redact
from .job import Job
from .receipt import FILENAME

MAX_DIFF_BYTES = 2**20


def show_plan(job: Job, *, diff: bool) -> None:
    plan = job.plan
    state = "stopped" if plan.conflicts else "up to date" if plan.up_to_date else _count(len(plan.touched))
    output.result(f"{job.handler.name} -> {job.repo}: {state}")
    for path in sorted(plan.touched):
        action = "delete" if path in plan.deletes else "update" if path in plan.snapshot.files else "add"
        output.result(f"  {action:<6}  {redact(path)}")
    for note in plan.notes:
        output.note(f"  note: {redact(note)}")
    for path in sorted(plan.touched) if diff else ():
        if path != FILENAME:
            output.result(_diff(job, path))
    show_conflicts(job)


def show_conflicts(job: Job) -> None:
    for conflict in job.plan.conflicts:
        output.note(f"  conflict: {redact(f'{conflict.path} {conflict.problem}')}")
        if conflict.adoptable and conflict.path != FILENAME:
            output.result(_diff(job, conflict.path))
    if flags := [word for each in job.plan.conflicts if each.adoptable for word in ("--adopt", each.path)]:
        output.note(
            f"  Copy what you want to keep into {job.handler.folder}. "
            f"To replace the Hub's version, push {job.handler.name} with: {redact(shlex.join(flags))}"
        )


def _count(files: int) -> str:
    return "1 file" if files == 1 else f"{files} files"


def _diff(job: Job, path: str) -> str:
    snapshot, local = job.plan.snapshot, job.contents.get(path, b"")
    remote = snapshot.files.get(path)
    names = f"hub/{path}" if remote else "/dev/null", f"local/{path}" if path in job.contents else "/dev/null"
    heading = f"--- {names[0]}\n+++ {names[1]}"
    if not isinstance(local, bytes) or max(len(local), remote.size if remote else 0) > MAX_DIFF_BYTES:
        return redact(f"{heading}\n(too large to show)")
    old = job.hub.read(snapshot, path) if remote else b""
    if b"\0" in old + local:
        return redact(f"{heading}\n(not text)")
    lines = [
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
        for line in difflib.unified_diff(_lines(old), _lines(local), *names)
    ]
    return redact("".join(lines).removesuffix("\n") or heading)


def _lines(data: bytes) -> list[str]:
    # Split at "\n" alone, so that a change of line endings shows.
    return [line.decode(errors="backslashreplace") for line in io.BytesIO(data)]
