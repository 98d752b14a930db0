"""Gives each thread its own say in how large an image Pillow may make.

Pillow's own limit, `MAX_IMAGE_PIXELS`, is one for the whole process, and lower than what a phone's camera makes. It
cannot just be switched off and checked afterwards, since a GIF or a WebP takes its memory while it is opened. So the
function that Pillow asks before it takes memory is wrapped, once. Outside `replaced_by`, it does what it always did.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from PIL import Image

SizeCheck = Callable[[tuple[int, int]], None]

_own_check: ContextVar[SizeCheck | None] = ContextVar("own_check", default=None)
_pillows_check = Image._decompression_bomb_check


@contextlib.contextmanager
def replaced_by(check: SizeCheck) -> Iterator[None]:
    token = _own_check.set(check)
    try:
        yield
    finally:
        _own_check.reset(token)


def _check(size: tuple[int, int], **options: Any) -> None:
    own = _own_check.get()
    if own is None:
        _pillows_check(size, **options)
    else:
        own(size)


Image._decompression_bomb_check = _check
