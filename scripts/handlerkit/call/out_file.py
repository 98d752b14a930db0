"""The file that `--out` writes."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ..errors import UsageError


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def require_safe_out(out: Path | None, inputs: Sequence[Path]) -> None:
    if out is None or not out.exists():
        return
    if not out.is_file():
        raise UsageError(f"--out is {out}, which is not a plain file.", "Give a file's name.")
    if any(path.exists() and path.samefile(out) for path in inputs):
        raise UsageError(f"--out would overwrite the input {out}.", "Choose another name.")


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
