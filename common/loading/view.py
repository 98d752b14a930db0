"""Temporary folders of links, through which transformers reads a model's files without any being rewritten."""

import codecs
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..files import read_text

BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@contextmanager
def readable(folder: Path, hide: str = "") -> Iterator[Path]:
    """The folder, or a view of it in which transformers finds no `hide` and no byte order mark to trip over."""
    if not any(map(_is_marked, folder.iterdir())) and not (folder / hide).is_file():
        yield folder
        return
    with view_of(path for path in folder.iterdir() if path.name != hide) as view:
        yield view


@contextmanager
def view_of(paths: Iterable[Path]) -> Iterator[Path]:
    """A folder with these files. Of two with one name, it has the later."""
    by_name = {path.name: path for path in paths}
    with tempfile.TemporaryDirectory() as view:
        for name, path in by_name.items():
            if _is_marked(path):
                Path(view, name).write_text(read_text(path), encoding="utf-8")
            else:
                Path(view, name).symlink_to(path)
        yield Path(view)


def _is_marked(path: Path) -> bool:
    return path.name.endswith("config.json") and path.read_bytes().startswith(BYTE_ORDER_MARKS)
