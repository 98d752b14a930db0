"""The file that `call --out` writes."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


@contextmanager
def open_out(path: Path) -> Iterator[TextIO]:
    """A new file grows as replies come. One that holds an earlier run's is replaced only if the block ends well."""
    if not has_content(path):
        with _open(path) as file:
            yield file
        return
    path = path.resolve()  # A link stays a link.
    draft = path.with_name(f".{path.name}.partial")  # The journal's lock keeps other runs off this name.
    try:
        with _open(draft) as file:
            shutil.copymode(path, draft)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _open(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace")
