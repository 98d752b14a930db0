"""From any of Pillow's modes, bit depths and colour profiles to 8-bit sRGB, a strip at a time."""

import io
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

SIGNED = 2  # A TIFF's sample format.
WHITE_IS_ZERO = 0  # A TIFF's photometric interpretation.
USUAL_WHITES = (1, 255, 65_535)
OVERSHOOT = 0.01  # Filters leave values a little outside their range.
PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


class Levels:
    """Scales grey that is deep, signed or floating-point to 8 bits. Pillow's `convert` would clip it to 0..255."""

    def __init__(self, image: Image.Image, strips: Iterable[Image.Image]) -> None:
        tags = getattr(image, "tag_v2", {})
        self.inverted = tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO
        self.black: float = 0
        self.white: float = 255
        self.dtype: Any = None
        if image.mode.startswith("I;16"):
            self.white = 2 ** tags.get(BITSPERSAMPLE, (16,))[0] - 1
            return
        if image.mode == "F":
            self.dtype = np.dtype("float32")
        elif not tags:
            self.dtype = np.dtype("int32")
        elif _is_signed(image):
            self.dtype = np.dtype(f"int{tags[BITSPERSAMPLE][0]}")
        else:
            self.dtype = np.dtype("uint32")
        self._fit(*self._extremes(strips))

    @staticmethod
    def needed(image: Image.Image) -> bool:
        return image.mode.startswith(("I", "F")) or (image.mode == "L" and _is_signed(image))

    def apply(self, strip: Image.Image) -> Image.Image:
        values = self._values(strip)
        scaled = (values.astype(np.float64) - self.black) * (255 / (self.white - self.black))
        grey = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
        if self.inverted:
            grey = 255 - grey
        if "transparency" in strip.info:
            grey[values == strip.info["transparency"]] = 255
        return Image.fromarray(grey)

    def _values(self, strip: Image.Image) -> Any:
        """Pillow keeps the bits of signed bytes and of unsigned 32-bit samples, but under the other sign."""
        return np.asarray(strip).astype(self.dtype or np.uint16, copy=False)

    def _extremes(self, strips: Iterable[Image.Image]) -> tuple[float, float]:
        low, high = math.inf, -math.inf
        for strip in strips:
            values = self._values(strip)
            finite = values[np.isfinite(values)]
            if finite.size:
                low = min(low, float(finite.min()))
                high = max(high, float(finite.max()))
        return low, high

    def _fit(self, low: float, high: float) -> None:
        """These types have no fixed range. Take the usual one that holds the values, or else their own."""
        whites = list(USUAL_WHITES)
        if self.dtype.kind != "f":
            largest = np.iinfo(self.dtype).max
            whites = [white for white in whites if white < largest]
            if high >= largest / 255:  # Otherwise all would be black on that scale.
                whites.append(largest)
        for white in whites:
            if low >= -white * OVERSHOOT and high <= white * (1 + OVERSHOOT):
                self.white = white
                return
            if high <= white:  # It is the negative values that do not fit, and a wider range would only hide them.
                break
        self.black = min(low, 0)
        self.white = high if high > self.black else 0


def _is_signed(image: Image.Image) -> bool:
    return SIGNED in getattr(image, "tag_v2", {}).get(SAMPLEFORMAT, ())


def flatten(strip: Image.Image) -> Image.Image:
    """RGB or CMYK, with white behind whatever is transparent."""
    if strip.mode == "CMYK":
        return strip
    if not strip.has_transparency_data:
        return strip.convert("RGB")
    if strip.mode == "La":
        strip = strip.convert("LA")
    layer = strip.convert("RGBA")
    flat = Image.new("RGB", strip.size, "white")
    flat.paste(layer, mask=layer)
    return flat


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """From the image's own profile. None if it has none, or one that is broken or made for another kind of pixel."""
    if not image.info.get("icc_profile") or image.mode == "LAB":  # Lab values mean the same on any device.
        return None
    if image.mode == "CMYK":
        fitting = ["CMYK"]
    elif Image.getmodebase(image.mode) == "L":
        fitting = ["L", "RGB"]
    else:
        fitting = ["RGB"]
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        mode = PROFILE_MODES.get(profile.profile.xcolor_space)
        if mode not in fitting:
            return None
        flags = ImageCms.Flags.NONE
        if mode == "L":  # The shortcut that LittleCMS takes for grey is coarse in the shadows.
            flags = ImageCms.Flags.NOOPTIMIZE
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError, TypeError, ValueError):
        return None
