"""`.handlerkit/common.json`: a workspace's `common/` as the tool last wrote it, against which edits are found."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .. import __version__
from ..common.files import decode_text, read_text
from ..errors import Failure
from .handlers import PACKAGED_COMMON
from .packaged import files_under

FOLDER = ".handlerkit"
PATH = f"{FOLDER}/common.json"
FORMAT = 1


@dataclass(frozen=True)
class Baseline:
    version: str  # Of the tool that wrote it.
    files: dict[str, str]

    @classmethod
    def packaged(cls) -> Self:
        return cls(__version__, {name: decode_text(data, name) for name, data in files_under(PACKAGED_COMMON)})

    @classmethod
    def read(cls, root: Path) -> Self | None:
        if not (path := root / PATH).is_file():
            return None
        try:
            record = json.loads(read_text(path))
            if record["format"] > FORMAT:
                raise Failure(
                    f"{path} has format {record['format']}, but this code reads up to {FORMAT}. Upgrade handlerkit."
                )
            files = {name: "".join(lines) for name, lines in record["files"].items()}
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
                raise ValueError("it names a file outside common/")
            return cls(record["version"], files)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"{path} is damaged ({error}). Restore it from version control.") from None

    def encode(self) -> bytes:
        files = {name: text.splitlines(keepends=True) for name, text in self.files.items()}  # For readable diffs.
        return json.dumps({"format": FORMAT, "version": self.version, "files": files}, indent=1).encode() + b"\n"
