"""An image body for a handler that expects what the platform gives it: a PIL image, already RGB."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..allowance import Allowance
from ..fields import Check
from ..media import MAX_PIXELS, ImageSettings, media_bytes, require_pixels
from . import rules

# Pixels, in all the images that handlers hold. Apart from `DECODING`, which such a handler may take as well.
_HELD = Allowance(MAX_PIXELS)


@dataclass
class RawImage:
    """It waits in the queue as a file, since a small one may hold many pixels."""

    file: bytes


@contextlib.contextmanager
def decoded(body: Any, limits: ImageSettings, check_time: Check) -> Iterator[Any]:
    """The body with its `RawImage` decoded, if it has one."""
    if not has_raw_image(body):
        yield body
        return
    image = rules.open_image(media_bytes(body["inputs"].file, "The body", limits.max_media_bytes))
    require_pixels(image.size, "The body", limits.max_pixels)
    with _HELD.take(image.width * image.height, check_time):
        image = rules.to_rgb(image)
        yield body | {"inputs": image}


def has_raw_image(body: Any) -> bool:
    return isinstance(body, dict) and isinstance(body.get("inputs"), RawImage)
