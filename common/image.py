"""From an image in a request to upright 8-bit RGB, in memory."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms

from .fields import show
from .media import MAX_BYTES, MAX_PIXELS, media_bytes

pillow_heif.register_heif_opener()

# Pillow reads many more, and hands some of those to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
MAX_SIDE = 65_535  # JPEG's own limit. Pillow spends memory on every row, however narrow.
STRIP_PIXELS = 4_000_000
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(
    value: Any,
    *,
    label: str = "image",
    max_pixels: int = MAX_PIXELS,
    max_bytes: int = MAX_BYTES,
    shrink_to: int = MAX_PIXELS,
    warnings: list[str] | None = None,
) -> Image.Image:
    """A new RGB image. One over `shrink_to` pixels is scaled down to about that many."""
    source = value if isinstance(value, Image.Image) else io.BytesIO(media_bytes(value, label, max_bytes))
    limit = f"{max_pixels / 1e6:g} megapixels (MAX_MEGAPIXELS) and {MAX_SIDE:,} pixels a side. Send a smaller image."
    try:
        with _pillow_limit(max_pixels):
            image = source if isinstance(source, Image.Image) else Image.open(source, formats=FORMATS)
            if image.width * image.height <= max_pixels and max(image.size) <= MAX_SIDE:
                if warnings is not None and image.format != "MPO" and getattr(image, "is_animated", False):
                    warnings.append(f"Read only one of the frames or pages of {label}.")  # MPO: a photo's preview.
                return _upright_rgb(image, shrink_to)
    except Image.DecompressionBombError:
        raise ValueError(f"{label} has over twice as many pixels as allowed; the limit is {limit}") from None
    except MemoryError:
        raise ValueError(f"{label} does not fit in memory once decoded. Send a smaller image.") from None
    except Exception:  # Pillow's decoders raise many kinds.
        raise ValueError(
            f"{label} is {show(value)}, which is not an image that can be decoded. Send a whole JPEG, PNG, WebP, GIF, "
            "BMP, TIFF, AVIF or HEIC file; links and paths are never opened."
        ) from None
    raise ValueError(f"{label} is {image.width:,} x {image.height:,} pixels; the limit is {limit}")


@contextlib.contextmanager
def _pillow_limit(pixels: int) -> Iterator[None]:
    """Pillow's own limit is global, and lower than what a phone's camera makes."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, pixels
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def _upright_rgb(image: Image.Image, shrink_to: int) -> Image.Image:
    image.load()  # First, since the TIFF reader rotates by itself and then drops the tag.
    scale = math.sqrt(image.width * image.height / shrink_to)
    factor, white = max(1, int(scale)), _white_level(image)
    result = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    # In strips, since each conversion is a copy, and one of the largest image is a gigabyte.
    rows = factor * math.ceil(STRIP_PIXELS / image.width / factor)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        result.paste(_to_rgb(strip, white).reduce(factor), (0, top // factor))
    if scale > 1:
        result = result.resize((math.ceil(image.width / scale), math.ceil(image.height / scale)))
    try:
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF is common, and the picture is still good.
        turn = None
    return result if turn is None else result.transpose(turn)


def _white_level(image: Image.Image) -> float | None:
    """The value of white in an image deeper than 8 bits, which Pillow's `convert` would clip at 255."""
    if image.mode.startswith("I;16"):
        return 65_535
    if image.mode in ("I", "F"):  # These have no fixed range, so take the usual one that holds the values.
        peak: Any = image.getextrema()[1]
        return next((level for level in (1, 255, 65_535) if peak <= level * 1.01), peak)
    return None


def _to_rgb(image: Image.Image, white: float | None) -> Image.Image:
    if white:
        values = np.asarray(image)
        grey = np.nan_to_num(values * (255 / white)).clip(0, 255).round().astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # Without a usable profile, the plain formula will do.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(layer, mask=layer)
    return flat
