"""Text from a server or a repo, made safe to print in a terminal or a CI log."""

import re
from collections.abc import Iterable

HUB_TOKEN = re.compile(r"\b(?:hf_(?:oauth_)?|api_org_)[A-Za-z0-9]{30,}")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")
ESCAPES = r"(?:\\+(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[nrt])|%[0-9a-fA-F]{2}){1,4}"

_known: set[str] = set()


def remember(*secrets: str | None) -> None:
    """Hide these in all that this process prints from now on."""
    _known.update(filter(None, secrets))


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide secrets and Hub tokens, and spell out the characters that a terminal would hide or obey."""
    for secret in sorted({*secrets, *_known}, key=len, reverse=True):
        text = re.sub(_however_quoted(secret), "***", text)
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], HUB_TOKEN.sub("hf_***", text))


def _however_quoted(secret: str) -> str:
    """A pattern for the secret as it is, or after JSON, `repr` or a URL has escaped it, once or more."""

    def piece(text: str) -> str:
        if text.isascii() and text.isalnum():
            return text
        return rf"(?:\s|{ESCAPES})+" if text.isspace() else rf"(?:\\*{re.escape(text)}|{ESCAPES})"

    return "".join(map(piece, re.findall(r"\s+|\S", secret)))
