"""`.handlerkit/common.json`: a workspace's `common/` as the tool last wrote it, against which edits are found.

It also gives the version of that copy. Past `require_current`, the tool takes a `common/` to be of its own release.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from packaging.version import Version

from .. import __version__
from ..common.errors import require_format
from ..common.files import decode_text, read_text
from ..errors import Failure
from .handlers import PACKAGED_COMMON, Handler
from .packaged import files_under

FOLDER = ".handlerkit"
PATH = f"{FOLDER}/common.json"
FORMAT = 1
OPENING = b'"""Code that runs inside the endpoint'  # Of common/__init__.py, in every release.
OLD_COMMON = "old-common"


def as_text(name: str, data: bytes) -> str:
    """A module is decoded as text. A data file may be binary, so it keeps every byte."""
    if name.endswith(".py"):
        return decode_text(data, name)
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@contextmanager
def reading_record(path: Path, newest_format: int) -> Iterator[Any]:
    """The JSON of a record that the tool wrote. An error in taking it apart is reported as damage."""
    try:
        record = json.loads(read_text(path))
        require_format(path, record["format"], newest_format, "Upgrade handlerkit.", error=Failure)
        yield record
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Failure(f"{path} is damaged ({error}).", "Restore it from version control.", kind="damaged") from None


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
        with reading_record(path, FORMAT) as record:
            if not isinstance(record["format"], int):
                raise ValueError("its format is not a number")
            files = {name: "".join(lines) for name, lines in record["files"].items()}
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
                raise ValueError("it names a file outside common/")
            return cls(str(Version(record["version"])), files)

    def require_no_newer_than(self, version: str) -> None:
        if Version(self.version) > Version(version):
            problem = f"common/ is from handlerkit {self.version}, and this is {version}."
            raise Failure(problem, f"Install the workspace's own: pip install {FOLDER}/*.whl", kind="newer-common")

    def encode(self) -> bytes:
        files = {name: text.splitlines(keepends=True) for name, text in self.files.items()}  # For readable diffs.
        return json.dumps({"format": FORMAT, "version": self.version, "files": files}, indent=1).encode() + b"\n"


def require_current(handler: Handler) -> None:
    """Refuse a `common/` of another release. What only operates an endpoint, such as `rollback`, must not call this."""
    common = handler.common
    recorded = Baseline.read(common.parent)
    if recorded:
        recorded.require_no_newer_than(__version__)
        if recorded.version == __version__:
            return
        problem = f"{common} is from handlerkit {recorded.version}, and this is {__version__}."
    elif _first_line(common).startswith(OPENING) and _first_line(common) != _first_line(PACKAGED_COMMON):
        problem = f"{common} is from another release of handlerkit than this one, {__version__}."
    else:
        return  # It is of this release, or a package of the user's that only shares the name.
    fix = "Run `handlerkit refresh`, which updates common/ and keeps your edits."
    if common.parent == handler.folder:
        fix = "`handlerkit refresh` updates only a workspace's common/. Delete this folder's, to be given a newer one."
    raise Failure(problem, fix, kind=OLD_COMMON)


def _first_line(common: Path) -> bytes:
    """It names the release, for a copy that has no record, such as the one in a built bundle."""
    path = common / "__init__.py"
    if not path.is_file():
        return b""
    return path.read_bytes().partition(b"\n")[0].strip()
