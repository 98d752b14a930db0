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
from .baseline import Baseline
from .packaged import WHEEL_NAME, own_wheel

CONFLICT = "conflict"
MARKER = re.compile(r"^(<{7} yours|>{7} handlerkit)$", re.MULTILINE)


@dataclass(frozen=True)
class Change:
    name: str
    verb: str
    text: str | None  # What the file is to hold. None: there is to be no file.


def plan_refresh(root: Path, new: Baseline) -> list[Change]:
    old = Baseline.read(root)
    if old is None:
        raise Failure(
            f"{root / baseline.PATH} is missing, so your edits cannot be told from updates. Restore it from version "
            "control; or move common/ away, run `handlerkit init .` and make your edits again."
        )
    if Version(old.version) > Version(new.version):
        raise Failure(
            f"common/ is from handlerkit {old.version}, and this is {new.version}. "
            f"Install the workspace's own: pip install {baseline.FOLDER}/*.whl"
        )
    changes = []
    for name in sorted({*old.files, *new.files}):
        path = root / "common" / name
        yours = read_text(path) if path.is_file() else None
        if yours and MARKER.search(yours):
            raise Failure(f"{path} still has a conflict from the last refresh. Settle it between its <<<<<<< marks.")
        if change := _change(name, old.files.get(name), yours, new.files.get(name)):
            changes.append(change)
    return changes


def apply_refresh(root: Path, changes: list[Change], new: Baseline) -> None:
    """The baseline is written after the files, so that an interrupted refresh can be run again."""
    for change in changes:
        path = root / "common" / change.name
        if change.text is None:
            path.unlink(missing_ok=True)
        elif not path.is_file() or read_text(path) != change.text:
            windows = path.is_file() and b"\r\n" in path.read_bytes()
            _replace(path, (change.text.replace("\n", "\r\n") if windows else change.text).encode())
    _replace(root / baseline.PATH, new.encode())
    _replace(wheel := root / baseline.FOLDER / WHEEL_NAME, own_wheel())
    for other in set(wheel.parent.glob("handlerkit-*.whl")) - {wheel}:
        other.unlink()


def _change(name: str, old: str | None, yours: str | None, new: str | None) -> Change | None:
    if yours == new:
        return None
    if yours == old:
        return Change(name, "added" if old is None else "removed" if new is None else "updated", new)
    if yours is None:
        return Change(name, "left deleted", None)
    if new is None or new == old:
        return Change(name, "kept" if new == old else "kept, though handlerkit dropped it", yours)
    text, clean = _merge(old or "", yours, new)
    return Change(name, "merged" if clean else CONFLICT, text)


def _merge(old: str, yours: str, new: str) -> tuple[str, bool]:
    if not shutil.which("git"):
        raise Failure("Merging your edits needs git, which is not on PATH. Install it. Nothing was changed.")
    versions = {"yours": yours, "baseline": old, "handlerkit": new}  # Their names label the conflict marks.
    with tempfile.TemporaryDirectory() as folder:
        for name, text in versions.items():
            Path(folder, name).write_bytes(text.encode())
        merge = subprocess.run(["git", "merge-file", "-p", *versions], cwd=folder, capture_output=True, check=False)
    if not 0 <= merge.returncode < 128:  # Below that, it is the number of conflicts.
        raise Failure(f"git merge-file failed: {merge.stderr.decode(errors='replace').strip()} Nothing was changed.")
    return merge.stdout.decode(), merge.returncode == 0


def _replace(path: Path, data: bytes) -> None:
    path = path.resolve()  # A link stays a link.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(data)
    draft.replace(path)
