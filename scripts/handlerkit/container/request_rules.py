"""The platform's rules for a request. They live in `common/`, since the bundle's own server follows them too."""

from typing import Any

from ..common.server.rules import AUDIO_TYPES, IMAGE_TYPES, JSON, JSON_TYPES, admit, encode_image, require_acceptable

__all__ = [
    "AUDIO_TYPES",
    "IMAGE_TYPES",
    "JSON",
    "JSON_TYPES",
    "admit",
    "encode_image",
    "is_returned_error",
    "require_acceptable",
]


def is_returned_error(reply: Any) -> bool:
    """Hand-written handlers return their errors, and the server sends those with status 200."""
    if isinstance(reply, list) and reply:
        reply = reply[0]
    return isinstance(reply, dict) and bool(reply.get("error"))
