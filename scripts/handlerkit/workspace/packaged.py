"""The files that the tool carries, whether it was installed from a wheel or runs from a checkout."""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

from .. import __version__
from .bundle import NEVER_SHIPPED
from .handlers import PACKAGED_COMMON

PACKAGE = Path(__file__).resolve().parents[1]
TEMPLATES = PACKAGE / "templates"
HANDLERS = PACKAGED_COMMON.parent / "handlers"
WHEEL_NAME = f"handlerkit-{__version__}-py3-none-any.whl"


def files_under(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Each file's path inside `folder` and its bytes, sorted, without caches and hidden files."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and not any(fnmatch(part, pattern) for part in name.parts for pattern in NEVER_SHIPPED):
            yield name.as_posix(), path.read_bytes()


def own_wheel() -> bytes:
    """The installed tool, packed again. Its first source may be gone, private, or a path that a CI runner lacks."""
    folders = {"handlerkit": PACKAGE, "handlerkit/common": PACKAGED_COMMON, "handlerkit/handlers": HANDLERS}
    files = {f"{prefix}/{name}": data for prefix, folder in folders.items() for name, data in files_under(folder)}
    info, installed = f"handlerkit-{__version__}.dist-info", metadata.distribution("handlerkit")
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            files[f"{info}/{name}"] = text.encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: handlerkit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    rows = [(name, _digest(data), len(data)) for name, data in files.items()]
    csv.writer(record := io.StringIO(), lineterminator="\n").writerows([*rows, (f"{info}/RECORD", "", "")])
    files[f"{info}/RECORD"] = record.getvalue().encode()

    with zipfile.ZipFile(packed := io.BytesIO(), "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # Undated, so that an unchanged tool gives git nothing to commit.
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _digest(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
