"""What a push must not publish: API keys, private keys, passwords, and the files that git ignores."""

import codecs
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..redact import LOGIN, PRIVATE_KEY, holds_password
from ..redact.key_formats import TOKEN, issuer
from ..workspace.bundle import Bundle
from ..workspace.protected import LFS_ABOVE_BYTES, protection
from ..workspace.selection import how_to_name
from .finding import Finding

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".npy", ".npz")
CHUNK_BYTES = 2**24
WEIGHTS_SCANNED_BYTES = 2**20  # Enough for a `training_args.bin`, which can hold the trainer's token.
TEXT_SAMPLE_BYTES = 8192


def find_tokens(bundle: Bundle) -> Iterator[Finding]:
    """An error for each secret, and an `info` for what was left out of the bundle."""
    for problem, fix in bundle.omissions():
        yield Finding("info", "left-out", ".", problem, fix)
    for name, path in bundle.published().files.items():
        if _is_large_weights(name, path):
            continue
        is_code = _is_code(name, path)
        for first_line, text in _chunks(path):
            yield from _tokens(name, text, first_line)
            if is_code and name not in bundle.spelt_out:
                yield from _keys_and_passwords(bundle, name, text, first_line)


def find_in_uploads(bundle: Bundle, names: Collection[str]) -> Iterator[Finding]:
    """The secrets that `find_tokens` passes over, in these files that a push is about to write."""
    for name, path in bundle.files.items():
        if name not in names or _is_code(name, path):
            continue
        for_tokens = name in bundle.ignored or _is_large_weights(name, path)
        header = _safetensors_header(path)
        chunks: Iterable[tuple[int, str]] = _chunks(path)
        if header:  # All that follows it is numbers.
            chunks = [(1, header)]
        # Among binary numbers, something like a login turns up by chance.
        for_keys = name not in bundle.spelt_out and bool(header or _is_text(path))
        if not (for_tokens or for_keys):
            continue
        for first_line, text in chunks:
            if for_tokens:
                yield from _tokens(name, text, first_line)
            if for_keys:
                yield from _keys_and_passwords(bundle, name, text, first_line)


def _is_large_weights(name: str, path: Path) -> bool:
    return name.endswith(WEIGHTS) and path.stat().st_size > WEIGHTS_SCANNED_BYTES


def _is_code(name: str, path: Path) -> bool:
    """Whether a push would write it with no flag and no `include`."""
    return path.stat().st_size <= LFS_ABOVE_BYTES and not protection(name)


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        sample = file.read(TEXT_SAMPLE_BYTES)
    return b"\0" not in sample or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _safetensors_header(path: Path) -> str | None:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > CHUNK_BYTES:
            return None
        header = file.read(size).decode("latin-1")
    if header.startswith("{") and header.rstrip().endswith("}"):
        return header
    return None


def _chunks(path: Path) -> Iterator[tuple[int, str]]:
    """Whole lines, with the number of the first. A file of code is one chunk."""
    line = 1
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES):
            text = chunk.replace(b"\0", b"").decode("latin-1")  # UTF-16 is ASCII with NULs between.
            yield line, text
            line += text.count("\n")


def _tokens(name: str, text: str, first_line: int) -> Iterator[Finding]:
    matches = list(filter(issuer, TOKEN.finditer(text)))
    for match, line in zip(matches, _lines_of(matches, first_line), strict=True):
        problem = f"It holds a key or token for {issuer(match)}, which a push would put in the repo's history."
        fix = "Revoke it, and read a new one from a variable that deploy.secrets names."
        yield Finding("error", "token", f"{name}:{line}", problem, fix)


def _keys_and_passwords(bundle: Bundle, name: str, text: str, first_line: int) -> Iterator[Finding]:
    logins = [match for match in LOGIN.finditer(text) if holds_password(match["login"])]
    kinds = [
        ("private-key", "a private key", list(PRIVATE_KEY.finditer(text))),
        ("password", "an address with a password", logins),
    ]
    for code, what, matches in kinds:
        for line in _lines_of(matches[:1], first_line):  # The choice is made once for the whole file.
            problem = f"It holds {what}, which a push would put in the repo's history."
            fix = (
                "Read it from a secret variable. "
                f"To leave the file out, {how_to_name(bundle.handler, name, 'exclude')}. "
                f"To publish it, {how_to_name(bundle.handler, name, 'include')}."
            )
            yield Finding("error", code, f"{name}:{line}", problem, fix)


def _lines_of(matches: Iterable[re.Match[str]], line: int) -> Iterator[int]:
    position = 0
    for match in matches:
        line += match.string.count("\n", position, match.start())
        position = match.start()
        yield line
