"""Which files `run`, `call` and `compare` wrote: no bundle holds those, and no command replaces any other.

A hidden folder beside each output holds its checksum, as `sha256sum` writes one.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import Failure

RECORDS = ".handlerkit-outputs"
JOURNAL = ".journal"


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


def require_replaceable(path: Path, option: str) -> None:
    """Raises unless the file is absent, empty, or as this tool left it."""
    if not has_content(path):
        return
    fix = f"Move or delete it, or choose another {option}."
    if not is_recorded(path):
        raise Failure(f"{path} exists, and handlerkit has no record of writing it.", fix, kind="not-ours")
    if _record(path).read_bytes().split()[0].decode(errors="replace") != _sha256(path):
        raise Failure(f"{path} has been changed since handlerkit wrote it.", fix, kind="edited")


@contextmanager
def recording(path: Path) -> Iterator[None]:
    """Around the writing of a file, which counts as an output from its first byte."""
    record = _record(path)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_bytes(b"")
    try:
        yield
    finally:
        if path.is_file():
            record.write_bytes(f"{_sha256(path)}  ".encode() + os.fsencode(path.name) + b"\n")


def _record(path: Path) -> Path:
    return path.parent / RECORDS / f"{path.name}.sha256"


def _is_journal(path: Path) -> bool:
    if path.suffix != JOURNAL or not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(11) == b'{"format": '


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
