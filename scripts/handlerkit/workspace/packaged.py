"""The files that the tool carries, whether it was installed from a wheel or runs from a checkout."""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from .. import __version__
from .handlers import PACKAGED_COMMON
from .selection import is_clutter

PACKAGE = Path(__file__).resolve().parents[1]
TEMPLATES = PACKAGE / "templates"
HANDLERS = PACKAGED_COMMON.parent / "handlers"
CHANGELOG = PACKAGED_COMMON.parent / "CHANGELOG.md"
WHEEL_NAME = f"handlerkit-{__version__}-py3-none-any.whl"


def files_under(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Each file's path inside `folder` and its bytes, sorted, without caches and hidden files."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and not is_clutter(name):
            yield name, path.read_bytes()


def own_wheel() -> bytes:
    """The installed tool, packed again. Its first source may be gone, private, or a path that a CI runner lacks."""
    folders = {"handlerkit": PACKAGE, "handlerkit/common": PACKAGED_COMMON, "handlerkit/handlers": HANDLERS}
    files = {f"handlerkit/{CHANGELOG.name}": CHANGELOG.read_bytes()}
    for prefix, folder in folders.items():
        for name, data in files_under(folder):
            files[f"{prefix}/{name}"] = data

    info = f"handlerkit-{__version__}.dist-info"
    installed = metadata.distribution("handlerkit")
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        text = installed.read_text(name)
        if text:
            files[f"{info}/{name}"] = text.encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: handlerkit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = _record(files, f"{info}/RECORD")
    return _zipped(files)


def _record(files: dict[str, bytes], own_name: str) -> bytes:
    record = io.StringIO()
    writer = csv.writer(record, lineterminator="\n")
    for name, data in files.items():
        writer.writerow((name, _digest(data), len(data)))
    writer.writerow((own_name, "", ""))
    return record.getvalue().encode()


def _zipped(files: dict[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # Undated, so that an unchanged tool gives git nothing to commit.
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _digest(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
