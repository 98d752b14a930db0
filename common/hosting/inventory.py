"""A list of a folder's files, kept inside it, by which a later start finds one that was lost or damaged.

Only a file whose size or times differ from the list is read, so checking an untouched folder costs one `stat` a file.
"""

import contextlib
import hashlib
import json
import marshal
import os
from pathlib import Path
from typing import Any

FILENAME = ".inventory-1.json"  # The number is the format: a list in another is not found, and the folder is rebuilt.
BYTECODE_HEADER_BYTES = 16

Stamps = dict[str, list[int]]


def write(folder: Path) -> None:
    stamps = _stamps(folder)
    digests = {name: _digest(folder / name) for name in stamps if not _is_bytecode(name)}
    _save(folder, {"stamps": stamps, "digests": digests})


def find_damage(folder: Path) -> str | None:
    """The name of a file that is lost or changed, if there is one. Damaged bytecode is just removed."""
    try:
        listed = json.loads((folder / FILENAME).read_bytes())
        digests, known = dict(listed["digests"]), dict(listed["stamps"])
    except (OSError, ValueError, KeyError, TypeError):
        return FILENAME
    stamps = _stamps(folder)
    lost = digests.keys() - stamps.keys()
    if lost:
        return min(lost)
    touched = [name for name, stamp in stamps.items() if stamp != known.get(name)]
    for name in touched:
        if _is_bytecode(name):
            _remove_unless_loadable(folder / name)
        elif name in digests and _digest(folder / name) != digests[name]:
            return name
    if touched:
        with contextlib.suppress(OSError):  # The next start would only read those files again.
            _save(folder, {"stamps": stamps, "digests": digests})
    return None


def _stamps(folder: Path) -> Stamps:
    stamps = {}
    for parent, _, names in os.walk(folder):
        inside = os.path.relpath(parent, folder)
        for name in names:
            if name.startswith(FILENAME):
                continue
            with contextlib.suppress(OSError):
                status = os.stat(f"{parent}/{name}")
                # A program that writes to a file can put its mtime back, but not its ctime.
                stamps[f"{inside}/{name}"] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return stamps


def _digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def _is_bytecode(name: str) -> bool:
    return "/__pycache__/" in f"/{name}" and name.endswith(".pyc")


def _remove_unless_loadable(path: Path) -> None:
    """Python writes these after the install, and fails for ever on one whose body is damaged."""
    try:
        marshal.loads(path.read_bytes()[BYTECODE_HEADER_BYTES:])
    except Exception:  # marshal raises many kinds.
        path.unlink(missing_ok=True)


def _save(folder: Path, listed: dict[str, Any]) -> None:
    draft = folder / f"{FILENAME}.draft"
    draft.write_text(json.dumps(listed))
    draft.replace(folder / FILENAME)
