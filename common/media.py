"""Media as requests carry it, and its limits. It imports no decoder, so `handler.py` may use it."""

import binascii
import io
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from .allowance import Allowance
from .env import Settings
from .errors import Refusal
from .fields import field, no_deadline, show

__all__ = ["Decoded", "ImageSettings", "MediaSettings", "media_bytes", "no_deadline"]

T = TypeVar("T")

MAX_BYTES = 256_000_000
MAX_PIXELS = 250_000_000
MAX_SIDE = 65_535  # JPEG's own limit. Pillow spends memory on every row, however narrow.
BLOCK_CHARS = 1_000_000  # Of base64 to decode at once, since that holds the GIL.
DECODING = Allowance(1_000_000_000)  # Bytes, for all that is being decoded at one moment: one image of MAX_PIXELS.
WHITESPACE = " \t\r\n"
DATA_URL = re.compile(r"\ufeff?\s*(data:.{0,200}?;\s*base64,)?", re.IGNORECASE)
URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(kw_only=True)
class MediaSettings(Settings):
    """A mixin for a handler's settings: `class Settings(MediaSettings, ModelSettings)`."""

    max_media_mb: float = field(MAX_BYTES / 1e6, "Most megabytes in one image or sound file.", gt=0, le=1e6)

    @property
    def max_media_bytes(self) -> int:
        return round(self.max_media_mb * 1e6)


@dataclass(kw_only=True)
class ImageSettings(MediaSettings):
    max_megapixels: float = field(MAX_PIXELS / 1e6, "Most megapixels in one image.", gt=0, le=1e6)

    @property
    def max_pixels(self) -> int:
        return round(self.max_megapixels * 1e6)


def media_bytes(value: Any, label: str, max_bytes: int = MAX_BYTES) -> bytes:
    """The file that `value` holds, as raw bytes or as base64: a data URL, wrapped, URL-safe or unpadded."""
    if isinstance(value, bytes | bytearray | memoryview):
        _require_size(memoryview(value).nbytes, label, max_bytes)
        data = bytes(value)
    elif isinstance(value, str):
        data = _from_base64(value, label, max_bytes)
    else:
        raise Refusal(f"{label} is {show(value)}, but must be a file's content.", "Send base64 text or raw bytes.")
    if not data:
        raise Refusal(f"{label} is empty.", "Send the file's content as base64.")
    return data


def _from_base64(text: str, label: str, max_bytes: int) -> bytes:
    prefix = DATA_URL.match(text)
    assert prefix, "Every part of the pattern is optional."
    start = prefix.end()
    if (len(text) - start) * 3 // 4 > max_bytes:  # Only then is it worth counting what carries no data.
        spare = sum(block.count(each) for block in _blocks(text, start) for each in WHITESPACE + "=")
        _require_size((len(text) - start - spare) * 3 // 4, label, max_bytes)
    try:
        return _decode_blocks(_blocks(text, start))
    except ValueError:
        raise Refusal(
            f"{label} is {show(text)}, which is not base64.",
            "Send the file's content as base64 or as a base64 data URL; links and paths are never opened.",
        ) from None


def _blocks(text: str, start: int) -> Iterator[str]:
    for at in range(start, len(text), BLOCK_CHARS):
        yield text[at : at + BLOCK_CHARS]


def _decode_blocks(blocks: Iterator[str]) -> bytes:
    data = io.BytesIO()
    rest = b""  # Digits short of a group of four, and then one `=` if the padding has begun.
    for block in blocks:
        encoded = rest + block.encode("ascii").translate(URL_SAFE, WHITESPACE.encode())
        digits = encoded.rstrip(b"=")
        if b"=" in digits:
            raise ValueError("Digits follow the padding.")
        whole = len(digits) - len(digits) % 4
        data.write(binascii.a2b_base64(digits[:whole], strict_mode=True))
        rest = encoded[whole : len(digits) + 1]
    rest = rest.rstrip(b"=")
    data.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    return data.getvalue()


def require_pixels(size: tuple[int, int], label: str, max_pixels: int) -> None:
    width, height = size
    if width * height > max_pixels or max(size) > MAX_SIDE:
        limit = f"{max_pixels / 1e6:g} megapixels (MAX_MEGAPIXELS) and {MAX_SIDE:,} pixels a side"
        problem = f"{label} is {width:,} x {height:,} pixels; the limit is {limit}."
        raise Refusal(problem, "Send a smaller image.", kind="too-large")


def _require_size(size: int, label: str, max_bytes: int) -> None:
    if size > max_bytes:
        raise Refusal(
            f"{label} has {size:,} bytes; the limit is {max_bytes / 1e6:g} MB (MAX_MEDIA_MB).",
            "Send a smaller file.",
            kind="too-large",
        )


def report_loss(warnings: list[str] | None, warning: str, refusal: Refusal) -> None:
    """Part of a file was left unread. The reply says so if it has `warnings`, and else there must be no reply."""
    if warnings is None:
        raise refusal
    if warning not in warnings:
        warnings.append(warning)


class Decoded(Generic[T]):
    """Carries a decoded `value` of `size` bytes from `prepare` to `predict`.

    Every item is decoded before any is answered, and a batch of small files can decode to many gigabytes. So a value
    is kept only while all those kept, by any request, fit the budget. For the others, `get` calls `decode` again.
    """

    budget_bytes: ClassVar[int] = 256_000_000
    _kept: ClassVar[dict[int, int]] = {}  # Each holder's size, by its id.
    _lock: ClassVar = threading.Lock()

    def __init__(self, value: T, size: int, decode: Callable[[], T]) -> None:
        self._decode = decode
        self._value: T | None = None
        with self._lock:
            if sum(self._kept.copy().values()) + size > self.budget_bytes:
                return
            self._kept[id(self)] = size
        self._value = value
        # Without the lock, since the collector may run this in the thread that holds it. Hence the copy above.
        weakref.finalize(self, self._kept.pop, id(self))

    def get(self) -> T:
        if self._value is None:
            return self._decode()
        return self._value
