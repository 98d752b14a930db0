"""Which files `run`, `call` and `compare` wrote: no bundle holds those, and no command replaces any other.

A hidden folder beside each output holds its record: a line with the format, and one as `sha256sum` writes it.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ..common.errors import require_format
from ..errors import Failure

FORMAT = 1
RECORDS = ".handlerkit-outputs"
JOURNAL = ".journal"
JOURNAL_START = b'{"format": '


def is_output(path: Path) -> bool:
    """Whether it holds replies, saved audio or a journal, edited since or not."""
    return os.path.isfile(_record(path)) or _is_journal(path) or _is_journal(journal_of(path))


def journal_of(path: Path) -> Path:
    return path.with_name(path.name + JOURNAL)


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def is_recorded(path: Path) -> bool:
    """False too for an output whose writing was killed, or that was moved here."""
    return has_content(_record(path))


def is_unchanged(path: Path) -> bool:
    if not is_recorded(path):
        return False
    match _record(path).read_bytes().split():
        case [b"#", b"format:", version, checksum, *_] if version.isdigit():
            require_format(_record(path), int(version), FORMAT, "Upgrade handlerkit.", error=Failure)
            return checksum == _sha256(path)
    return False


def record(path: Path) -> None:
    _write_record(path, b"# format: %d\n%s  %s\n" % (FORMAT, _sha256(path), os.fsencode(path.name)))


def require_replaceable(path: Path, option: str) -> None:
    """Raises unless the file is absent, empty, or as this tool left it."""
    if not has_content(path) or is_unchanged(path):
        return
    fix = f"Move or delete it, or choose another {option}."
    if is_recorded(path):
        raise Failure(f"{path} has been changed since handlerkit wrote it.", fix, kind="edited")
    raise Failure(f"{path} exists, and handlerkit has no record of writing it.", fix, kind="not-ours")


@contextmanager
def recording(path: Path) -> Iterator[None]:
    """Around the writing of a file, which counts as an output from its first byte."""
    _write_record(path, b"")
    try:
        yield
    finally:
        if path.is_file():
            record(path)


def write_bytes(path: Path, data: bytes, option: str) -> None:
    if not (path.is_file() and path.read_bytes() == data):
        require_replaceable(path, option)
    with recording(path):
        path.write_bytes(data)


@contextmanager
def open_out(path: Path) -> Iterator[TextIO]:
    """A new file grows as it is written. One that holds an earlier run's is replaced only if the block ends well."""
    if not has_content(path):
        with recording(path), _open(path) as file:
            yield file
        return
    real = path.resolve()  # A link stays a link.
    draft = real.with_name(f".{real.name}.partial")
    try:
        with _open(draft) as file:
            shutil.copymode(real, draft)
            yield file
        require_replaceable(path, "--out")  # A run is long enough for someone to edit it meanwhile.
        with recording(path):
            draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def _open(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace")


def _write_record(path: Path, content: bytes) -> None:
    _record(path).parent.mkdir(parents=True, exist_ok=True)
    _record(path).write_bytes(content)


def _record(path: Path) -> Path:
    return path.parent / RECORDS / f"{path.name}.sha256"


def _is_journal(path: Path) -> bool:
    if path.suffix != JOURNAL or not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(len(JOURNAL_START)) == JOURNAL_START


def _sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
