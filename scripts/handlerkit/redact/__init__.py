"""What a secret looks like, and text from a server or a repo made safe to print in a terminal or a CI log.

Others write that text, so every pattern here takes linear time.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache

from .key_formats import HUB, TOKEN

HUB_TOKEN = re.compile(HUB)
PRIVATE_KEY = re.compile(
    r"""
    (?P<heading> -----BEGIN[ A-Z0-9]{1,20}PRIVATE\ KEY(?:\ BLOCK)?----- | Private-Lines:\ \d{1,4} )
    (?= (?:(?!-----).){0,300}? [A-Za-z0-9+/]{40} )  # Code that only names the heading holds no key.
    (?P<key> .*? )
    (?= -----END | Private-MAC | \Z )
    """,
    re.VERBOSE | re.DOTALL,
)
LOGIN = re.compile(
    r"""
    ://
    (?! [\w.-]++ (?::\d++)? [?\#] )  # A host and its query, in which an @ is just text.
    (?P<login> [^/\s"`]+ ) @
    (?! sha256: )  # An image's digest.
    """,
    re.VERBOSE,
)
_SECRET_NAME = r"(?:pass(?:word|wd|phrase)|pwd|secret|token|(?:api|access|secret|private)[_-]?key|authorization)"
QUOTED_SETTING = re.compile(
    rf"""
    {_SECRET_NAME} ["']? \]? [ \t]*+ (?: :[ ]str[ ]= | [:=]=? ) [ \t]*+ [bfr]?
    (?P<quote> "{{3}} | '{{3}} | ["'] ) (?P<value> (?: \\. | (?!(?P=quote)) [^\\\n] )++ ) (?P=quote)
    """,
    re.VERBOSE | re.IGNORECASE,
)
BARE_SETTING = re.compile(rf"{_SECRET_NAME}[ \t]*+[:=][ \t]*+(?P<value>[^\s\"'][^\r\n]*)", re.IGNORECASE)
PLACEHOLDER = re.compile(
    r"""
    [^{]*\{.*\} | \$\(.*\) | \$[A-Z_][A-Z0-9_]* | \$[a-z_]+ | %\w+% | %(?:\(\w+\))?s  # Filled in by a program.
    | <.*> | \[.*\] | (?:hf_)?(?:\*+|[xX]+|\.\.\.) | (?i:your[_-][a-z_-]+) | [A-Z_]*(?:PASSWORD|TOKEN|SECRET|KEY)
    """,
    re.VERBOSE,
)
EXAMPLE_LOGIN = re.compile(r"git|user(?:name)?:pass(?:word)?", re.IGNORECASE)

# With the marks that reorder a line. The joiners, which Sinhala and emoji need, are not among them.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufeff]")
ESCAPES = r"(?:\\{1,16}(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[nrt])|%[0-9a-fA-F]{2})"
SHORTEST_SECRET = 4  # Hiding every "1" would garble addresses, and show what the secret is.

_known: set[str] = set()


def remember(*secrets: str | None) -> None:
    """Hide these in all that this process prints from now on."""
    _known.update(secret for secret in secrets if secret and len(secret) >= SHORTEST_SECRET)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide secrets, known or recognised, and spell out the characters that a terminal would hide or obey."""
    for secret in sorted({*secrets, *_known}, key=len, reverse=True):
        if secret.strip():
            text = _however_quoted(secret.strip()).sub("***", text)
    text = hide_keys(text)
    text = HUB_TOKEN.sub("hf_***", text)
    text = TOKEN.sub("***", text)
    text = LOGIN.sub(_hide_login, text)
    text = QUOTED_SETTING.sub(_hide_value, text)
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def hide_keys(text: str) -> str:
    """For a whole file, before it is compared: a hunk from the middle of a key lacks the heading that marks it."""
    return PRIVATE_KEY.sub(r"\g<heading>***", text)


def hide_bare_settings(text: str) -> str:
    """For lines such as `PASSWORD=...` in a file of settings. In code or in a message, no secret follows the sign."""
    return BARE_SETTING.sub(_hide_value, text)


def escape_json(document: str) -> str:
    """The same JSON value, without the control characters that JSON lets a string hold as they are."""
    return CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", document)


def holds_password(login: str) -> bool:
    """Whether the part of an address before its @ has a real password."""
    password = login.partition(":")[2]
    if not password or "'+" in login:  # The second is code that joins strings.
        return False
    return not (PLACEHOLDER.fullmatch(password) or EXAMPLE_LOGIN.fullmatch(login))


def _hide_login(match: re.Match[str]) -> str:
    login = match["login"]
    last_part = login.split(":", 1)[-1]  # A name alone may be a token.
    if PLACEHOLDER.fullmatch(last_part) or EXAMPLE_LOGIN.fullmatch(login):
        return match[0]
    return "://***@"


def _hide_value(match: re.Match[str]) -> str:
    if PLACEHOLDER.fullmatch(match["value"]):
        return match[0]
    before = match.string[match.start() : match.start("value")]
    after = match.string[match.end("value") : match.end()]
    return f"{before}***{after}"


@lru_cache
def _however_quoted(secret: str) -> re.Pattern[str]:
    """A pattern for the secret as it is, or after JSON, `repr` or a URL has escaped it, once or more."""
    pieces = re.findall(r"\s+|\\+|.", secret)
    return re.compile("".join(map(_piece_pattern, pieces)))


def _piece_pattern(piece: str) -> str:
    """`piece` is one character, or a run of spaces or of backslashes. Every repeat has a bound."""
    if piece.isascii() and piece.isalnum():
        return piece
    if piece.isspace():
        return rf"(?:[\s+]|{ESCAPES}){{1,{16 * len(piece)}}}"
    if piece.startswith("\\"):
        return rf"(?:\\|%5[cC]){{{len(piece)},{16 * len(piece)}}}"
    data = piece.encode(errors="surrogateescape")
    spellings = {
        "".join(f"%{byte:02x}" for byte in data),
        "".join(f"\\x{byte:02x}" for byte in data),
        f"\\u{ord(piece):04x}",
        json.dumps(piece)[1:-1],
        ascii(piece)[1:-1],
    }
    escaped = [each.replace("\\", r"\\{1,16}") for each in sorted(spellings - {piece, f"\\{piece}"})]
    return rf"(?:(?i:{'|'.join(escaped)})|\\{{0,16}}{re.escape(piece)})"
