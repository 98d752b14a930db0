"""A three-way update of a workspace's `common/`: the baseline, the user's files and the tool's."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ..common.files import read_text
from ..errors import Failure
from . import baseline
from .baseline import Baseline, as_bytes, as_text
from .lock import write_if_changed
from .packaged import CHANGELOG, WHEEL_NAME, own_wheel

CONFLICT = "conflict"
DROPPED = "kept, though handlerkit dropped it"
MARKER = re.compile(r"^(<{7} yours|>{7} handlerkit)$", re.MULTILINE)


@dataclass(frozen=True)
class Change:
    name: str
    verb: str
    text: str | None  # What the file is to hold. None: there is to be no file.


def read_baseline(root: Path) -> Baseline:
    recorded = Baseline.read(root)
    if recorded is None:
        raise Failure(
            f"{root / baseline.PATH} is missing, so your edits cannot be told from updates.",
            "Restore it from version control; or move common/ away, run `handlerkit init .` and make your edits again.",
        )
    return recorded


def changelog_since(version: str) -> str:
    """The sections of CHANGELOG.md for the releases after `version`."""
    sections = re.split(r"^(?=## \d)", read_text(CHANGELOG), flags=re.MULTILINE)[1:]
    return "".join(each for each in sections if Version(each.split()[1]) > Version(version))


def plan_refresh(root: Path, old: Baseline, new: Baseline) -> list[Change]:
    old.require_no_newer_than(new.version)
    changes = {}
    for name in sorted({*old.files, *new.files}):
        path = root / "common" / name
        yours = _read(path)
        if yours and MARKER.search(yours):
            problem = f"{path} still has a conflict from the last refresh."
            raise Failure(problem, "Settle it between its <<<<<<< marks.", kind=CONFLICT)
        change = _change(name, old.files.get(name), yours, new.files.get(name))
        if change:
            changes[name] = change
    for dropped in [change for change in changes.values() if change.verb == DROPPED]:
        changes |= _follow_move(dropped, old.files[dropped.name], changes)
    return list(changes.values())


def apply_refresh(root: Path, changes: list[Change], new: Baseline) -> None:
    """The baseline is written after the files, so that an interrupted refresh can be run again."""
    common = root / "common"
    for change in sorted(changes, key=lambda each: each.text is None):  # A moved edit is written before it is removed.
        path = common / change.name
        if change.text is None:
            _remove(path, common)
        elif _read(path) != change.text:
            write_if_changed(path, _with_endings_of(path, change.text))
    write_if_changed(root / baseline.PATH, new.encode())
    wheel = root / baseline.FOLDER / WHEEL_NAME
    write_if_changed(wheel, own_wheel())
    for other in set(wheel.parent.glob("handlerkit-*.whl")) - {wheel}:
        other.unlink()


def _read(path: Path) -> str | None:
    if not path.is_file():
        return None
    return as_text(str(path), path.read_bytes())


def _with_endings_of(path: Path, text: str) -> bytes:
    if path.suffix == ".py" and path.is_file() and b"\r\n" in path.read_bytes():
        text = text.replace("\n", "\r\n")
    return as_bytes(text)


def _remove(path: Path, common: Path) -> None:
    """With the folders that this empties, which Python would still import as packages."""
    path.unlink(missing_ok=True)
    folder = path.parent
    while folder != common and folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()
        folder = folder.parent


def _change(name: str, old: str | None, yours: str | None, new: str | None) -> Change | None:
    if yours == new:
        return None
    if yours == old:
        return Change(name, _update_verb(old, new), new)
    if yours is None:
        return Change(name, "left deleted", None)
    if new == old:
        return Change(name, "kept", yours)
    if new is None:
        return Change(name, DROPPED, yours)
    if "\0" in f"{old}{yours}{new}":  # Not text, so there are no lines to merge.
        return Change(name, "kept, though handlerkit changed it", yours)
    text, clean = _merge(old or "", yours, new)
    return Change(name, "merged" if clean else CONFLICT, text)


def _follow_move(dropped: Change, original: str, changes: dict[str, Change]) -> dict[str, Change]:
    """Carry a dropped file's edits into the new file that has over half of its lines, as git finds a rename."""
    lines = set(original.splitlines())
    added = {name: change.text or "" for name, change in changes.items() if change.verb == "added"}
    shared = {name: len(lines.intersection(text.splitlines())) for name, text in added.items()}
    successor = max(shared, key=shared.__getitem__, default=None)
    if successor is None or shared[successor] <= len(lines) / 2:
        return {}
    merged = _change(successor, original, dropped.text, added[successor])
    if merged is None:  # The release has made the same edits.
        return {dropped.name: Change(dropped.name, "removed", None)}
    return {successor: merged, dropped.name: Change(dropped.name, f"moved to {successor}, with your edits", None)}


def _update_verb(old: str | None, new: str | None) -> str:
    if old is None:
        return "added"
    if new is None:
        return "removed"
    return "updated"


def _merge(old: str, yours: str, new: str) -> tuple[str, bool]:
    if not shutil.which("git"):
        raise Failure("Merging your edits needs git, which is not on PATH.", "Install it. Nothing was changed.")
    versions = {"yours": yours, "baseline": old, "handlerkit": new}  # Their names label the conflict marks.
    with tempfile.TemporaryDirectory() as folder:
        for name, text in versions.items():
            Path(folder, name).write_bytes(as_bytes(text))
        merge = subprocess.run(["git", "merge-file", "-p", *versions], cwd=folder, capture_output=True, check=False)
    if not 0 <= merge.returncode < 128:  # Below that, it is the number of conflicts.
        cause = merge.stderr.decode(errors="replace").strip()
        raise Failure(f"git merge-file failed: {cause}", "Nothing was changed.")
    return merge.stdout.decode(errors="surrogateescape"), merge.returncode == 0
