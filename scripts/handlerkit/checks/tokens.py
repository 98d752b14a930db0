"""What a push must not publish: access tokens, private keys, passwords, and the files that git ignores."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..redact import LOGIN, PRIVATE_KEY, holds_password
from ..redact import TOKEN as TOKEN
from ..redact import redact as redact
from ..workspace.bundle import Bundle
from ..workspace.protected import LFS_ABOVE_BYTES, protection
from ..workspace.selection import how_to_name
from .finding import Finding

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".npy", ".npz")
CHUNK_BYTES = 2**24
WEIGHTS_SCANNED_BYTES = 2**20  # Enough for a `training_args.bin`, which can hold the trainer's token.


def find_tokens(bundle: Bundle) -> Iterator[Finding]:
    """An error for each secret, and an `info` for what was left out of the bundle."""
    for problem, fix in bundle.omissions():
        yield Finding("info", "left-out", ".", problem, fix)
    for name, path in bundle.published().files.items():
        size = path.stat().st_size
        if name.endswith(WEIGHTS) and size > WEIGHTS_SCANNED_BYTES:
            continue
        can_be_pushed = size <= LFS_ABOVE_BYTES and not protection(name)
        for first_line, text in _chunks(path):
            yield from _tokens(name, text, first_line)
            if can_be_pushed and name not in bundle.included:
                yield from _keys_and_passwords(bundle, name, text)


def _chunks(path: Path) -> Iterator[tuple[int, str]]:
    """Whole lines, with the number of the first. A file that can be pushed is one chunk."""
    line = 1
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES):
            text = chunk.replace(b"\0", b"").decode("latin-1")  # UTF-16 is ASCII with NULs between.
            yield line, text
            line += text.count("\n")


def _tokens(name: str, text: str, first_line: int) -> Iterator[Finding]:
    for line in _lines_of(filter(_is_real, TOKEN.finditer(text)), first_line):
        problem = "It holds an access token, which a push would put in the repo's history."
        fix = "Revoke the token, and read a new one from a secret variable such as HF_READ_TOKEN."
        yield Finding("error", "token", f"{name}:{line}", problem, fix)


def _keys_and_passwords(bundle: Bundle, name: str, text: str) -> Iterator[Finding]:
    logins = [match for match in LOGIN.finditer(text) if holds_password(match["login"])]
    kinds = [
        ("private-key", "a private key", list(PRIVATE_KEY.finditer(text))),
        ("password", "an address with a password", logins),
    ]
    for code, what, matches in kinds:
        for line in _lines_of(matches[:1]):  # The choice is made once for the whole file.
            problem = f"It holds {what}, which a push would put in the repo's history."
            fix = (
                "Read it from a secret variable. "
                f"To leave the file out, {how_to_name(bundle.handler, name, 'exclude')}. "
                f"To publish it, {how_to_name(bundle.handler, name, 'include')}."
            )
            yield Finding("error", code, f"{name}:{line}", problem, fix)


def _lines_of(matches: Iterable[re.Match[str]], line: int = 1) -> Iterator[int]:
    position = 0
    for match in matches:
        line += match.string.count("\n", position, match.start())
        position = match.start()
        yield line


def _is_real(match: re.Match[str]) -> bool:
    """Not a placeholder of x's, and not a stretch of URL-safe base64."""
    before = match.string[max(0, match.start() - 40) : match.start()]
    in_base64 = re.fullmatch(r"[A-Za-z0-9_-]{40}", before)
    random_part = "".join(match.groups(default=""))
    return not in_base64 and set(random_part.lower()) != {"x"}
