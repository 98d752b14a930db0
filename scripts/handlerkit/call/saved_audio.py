"""`--save-audio`: the audio in replies, written to files."""

import argparse
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .. import output
from ..errors import UsageError
from .attachments import content_type, decode_base64

AUDIO_KEYS = ("audio_base64", "audio")


def add_save_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save-audio", metavar="PATH", help="write returned audio to this file or folder")


class AudioSaver:
    """Names each file after its request's line and its place in the batch, where there are several."""

    def __init__(self, path: str | None, *, many_lines: bool, keep: Sequence[Path] = ()) -> None:
        self._path, self._many_lines, self._saved = None, many_lines, False
        if path is None:
            return
        self._path = Path(path).expanduser()
        if path.endswith(("/", os.sep)) or self._path.is_dir():
            self._path /= "reply"
        if self._path.exists() and any(self._path.samefile(each) for each in keep):
            raise _overwriting(self._path)
        self._path.parent.mkdir(parents=True, exist_ok=True)  # Now, so that a bad path costs no request.

    def __call__(self, reply: Any, line_number: int) -> Any:
        """The reply, with `audio_file` in place of its audio."""
        tag = f"-{line_number}" if self._many_lines else ""
        if not isinstance(reply, list):
            return self._save(reply, tag)
        if len(reply) == 1:
            return [self._save(reply[0], tag)]
        return [self._save(item, f"{tag}-{index}") for index, item in enumerate(reply)]

    def require_spared(self, inputs: Iterable[Path]) -> None:
        """Refuse if one of them has a name that a reply may get, with its numbers."""
        if self._path is None:
            return
        suffix = re.escape(self._path.suffix) or r"\.\w+"
        names = re.compile(rf"{re.escape(self._path.stem)}(-\d+)*{suffix}", re.IGNORECASE)
        for path in inputs:
            if names.fullmatch(path.name) and path.parent.samefile(self._path.parent):
                raise _overwriting(path)

    def warn_if_unused(self) -> None:
        if self._path and not self._saved:
            output.note(f"warning: no reply had base64 in {' or '.join(AUDIO_KEYS)}, so no audio was saved.")

    def _save(self, item: Any, tag: str) -> Any:
        if self._path is None or not isinstance(item, dict):
            return item
        for key in AUDIO_KEYS:
            if not isinstance(item.get(key), str):
                continue
            data = decode_base64(item[key])
            if not data:
                continue
            suffix = self._path.suffix or _suffix_for(data)
            path = self._path.with_name(f"{self._path.stem}{tag}{suffix}")
            path.write_bytes(data)
            self._saved = True
            rest = {name: value for name, value in item.items() if name != key}
            return rest | {"audio_file": str(path)}
        return item


def _overwriting(path: Path) -> UsageError:
    return UsageError(f"--save-audio would overwrite the input {path}.", "Choose another name or folder.")


def _suffix_for(data: bytes) -> str:
    found = content_type(data)
    if found is None:
        return ".bin"
    if found == "audio/mpeg":
        return ".mp3"
    return "." + found.partition("/")[2]
