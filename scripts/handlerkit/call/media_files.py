"""The images and sounds in folders, or named one by one. Each is a request."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import output
from ..errors import UsageError

KINDS = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".webm", ".m4a"),
}


def kind_of(path: Path) -> str | None:
    """By its name, so that a damaged file gets an error line and is not passed over."""
    for kind, suffixes in KINDS.items():
        if path.suffix.lower() in suffixes:
            return kind
    return None


def is_media(path: Path) -> bool:
    return path.is_dir() or kind_of(path) is not None


def media_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.exists():
            raise UsageError(f"There is no {path}.", "Give the path of a file or a folder.")
        if not is_media(path):
            problem = f"{path} is not an image or a sound, and only those can be given several at a time."
            raise UsageError(problem, "Give one file of requests. To add a field to each, use --set NAME=VALUE.")
        if path.is_dir():
            yield from _in_folder(path)
        else:
            yield path


def _in_folder(folder: Path) -> Iterator[Path]:
    found = others = 0
    for path in _visible_files(folder):
        if kind_of(path):
            found += 1
            yield path
        else:
            others += 1
    if not found:
        suffixes = " ".join(KINDS["image"] + KINDS["audio"])
        raise UsageError(f"{folder} holds no image or sound.", f"Their names must end in one of {suffixes}.")
    if others:
        output.note(f"Files in {folder} that are neither images nor sounds, and were left out: {others:,}.")


def _visible_files(folder: Path) -> Iterator[Path]:
    """In the order of their names. The hidden ones include the `._photo.jpg` that macOS puts beside each."""
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _visible_files(path)
        else:
            yield path
