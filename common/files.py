"""Text files as editors save them."""

import json
from pathlib import Path

from .errors import Fault

__all__ = ["read_text"]


def decode_text(data: bytes, name: object) -> str:
    """Decode UTF-8, with or without a BOM, or UTF-16, which PowerShell's `>` writes."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise Fault(
            f"{name} is not UTF-8 text (see byte {error.start}).", "Save it as UTF-8.", kind="not-text"
        ) from None
    if "\0" in text:
        raise Fault(f"{name} holds NUL bytes, so it is not UTF-8 text.", "Save it as UTF-8.", kind="not-text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)
