"""`.handlerkit/common.json`: a workspace's `common/` as the tool last wrote it, against which edits are found."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .. import __version__
from ..common.errors import require_format
from ..common.files import decode_text, read_text
from ..errors import Failure
from .handlers import PACKAGED_COMMON
from .packaged import files_under

FOLDER = ".handlerkit"
PATH = f"{FOLDER}/common.json"
FORMAT = 1


def as_text(name: str, data: bytes) -> str:
    """A module is read as editors save it. A data file may be anything, so it keeps every byte."""
    if name.endswith(".py"):
        return decode_text(data, name)
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@dataclass(frozen=True)
class Baseline:
    version: str  # Of the tool that wrote it.
    files: dict[str, str]

    @classmethod
    def packaged(cls) -> Self:
        return cls(__version__, {name: as_text(name, data) for name, data in files_under(PACKAGED_COMMON)})

    @classmethod
    def read(cls, root: Path) -> Self | None:
        path = root / PATH
        if not path.is_file():
            return None
        try:
            record = json.loads(read_text(path))
            require_format(path, record["format"], FORMAT, "Upgrade handlerkit.", error=Failure)
            if not isinstance(record["format"], int):
                raise ValueError("its format is not a number")
            files = {name: "".join(lines) for name, lines in record["files"].items()}
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
                raise ValueError("it names a file outside common/")
            return cls(record["version"], files)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"{path} is damaged ({error}).", "Restore it from version control.", kind="damaged") from None

    def encode(self) -> bytes:
        files = {name: text.splitlines(keepends=True) for name, text in self.files.items()}  # For readable diffs.
        return json.dumps({"format": FORMAT, "version": self.version, "files": files}, indent=1).encode() + b"\n"
