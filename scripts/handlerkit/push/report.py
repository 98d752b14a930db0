"""Plans, conflicts and diffs, as the user reads them."""

import difflib
import io
import shlex

from .. import output
from ..hub.receipt import FILENAME
from ..hub.snapshot import megabytes
from ..redact import hide_bare_settings, hide_keys
from ..workspace.bundle import listed
from ..workspace.protected import CARD, protection
from .plan import Plan
from .state import Push

MAX_DIFF_BYTES = 2**20


def show_plan(push: Push, *, diff: bool) -> None:
    plan = push.plan
    output.result(f"{push.handler.name} -> {push.repo}: {_state(plan)}")
    for path in sorted(plan.touched):
        line = f"  {_action(plan, path):<6}  {path}"
        if path in plan.writes and plan.goes_to_lfs(path):
            line += f" ({megabytes(plan.writes[path])}, LFS)"
        output.result(line)
    for note in plan.notes:
        output.note(f"  note: {note}")
    if diff:
        for path in sorted(set(plan.touched) - {FILENAME}):
            is_new_data = protection(path) and path not in plan.snapshot.files
            if not is_new_data:  # A whole vocabulary would bury the code.
                output.result(_diff(push, path))
    show_conflicts(push)


def show_conflicts(push: Push) -> None:
    flags = []
    for conflict in push.plan.conflicts:
        output.note(f"  conflict: {conflict.path} {conflict.problem}")
        if conflict.flag:
            flags += [conflict.flag, conflict.path]
        if conflict.flag == "--adopt" and conflict.path != FILENAME:
            output.result(_diff(push, conflict.path))
    if flags:
        output.note(
            f"  Copy what you want to keep into {push.handler.folder}. "
            f"To replace the Hub's version, push {push.handler.name} with: {shlex.join(flags)}"
        )


def warn_of_unpushed_checks(push: Push) -> None:
    """The checks lay the folder over the repo, so they may have passed on files that the endpoint will not get."""
    unpushed = [path for path in push.plan.left_behind if protection(path) != CARD]
    if unpushed and push.plan.touched:
        output.note(
            f"  warning: The checks saw your {listed(unpushed)}, which this push leaves behind. "
            "The endpoint gets the repo's copy or none, and that was not checked."
        )


def _state(plan: Plan) -> str:
    if plan.conflicts:
        return "stopped"
    if plan.up_to_date:
        return "up to date"
    state = "nothing to commit"
    if plan.touched:
        state = _count(plan.touched)
    if plan.left_behind:
        state += f", {_count(plan.left_behind)} left behind"
    return state


def _count(paths: list[str]) -> str:
    if len(paths) == 1:
        return "1 file"
    return f"{len(paths)} files"


def _action(plan: Plan, path: str) -> str:
    if path in plan.deletes:
        return "delete"
    if path in plan.snapshot.files:
        return "update"
    return "add"


def _diff(push: Push, path: str) -> str:
    remote = push.plan.snapshot.files.get(path)
    old_name = f"hub/{path}" if remote else "/dev/null"
    new_name = f"local/{path}" if path in push.contents else "/dev/null"
    heading = f"--- {old_name}\n+++ {new_name}"
    if path in push.bundle.excluded or path in push.bundle.outputs:
        return f"{heading}\n(excluded, so not shown)"

    new = push.contents.get(path, b"")
    if not isinstance(new, bytes) or len(new) > MAX_DIFF_BYTES or (remote and remote.size > MAX_DIFF_BYTES):
        return f"{heading}\n(too large to show)"
    old = b""
    if remote:
        old = push.hub.read(push.plan.snapshot, path)
    if b"\0" in old + new:
        return f"{heading}\n(not text)"

    lines = difflib.unified_diff(_lines(old), _lines(new), old_name, new_name)
    text = "".join(map(_terminated, lines)).removesuffix("\n")
    if not path.endswith(".py"):
        text = hide_bare_settings(text)
    return text or heading


def _lines(data: bytes) -> list[str]:
    text = hide_keys(data.decode(errors="backslashreplace"))
    return list(io.StringIO(text, newline="\n"))  # Split at "\n" alone, so that a change of line endings shows.


def _terminated(line: str) -> str:
    if line.endswith("\n"):
        return line
    return f"{line}\n\\ No newline at end of file\n"
