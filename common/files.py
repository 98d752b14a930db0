"""Text files as editors save them."""

import io
import json
from pathlib import Path

from .errors import Fault

__all__ = ["read_text"]


def decode_text(data: bytes, name: object) -> str:
    """UTF-8, with or without a BOM, or UTF-16, which PowerShell's `>` writes. Lines may end in any way."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise Fault(f"{name} is not UTF-8 text: {error}.", "Save it as UTF-8.", kind="not-text") from None


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)
