"""From an image in a request to upright 8-bit sRGB, in memory."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import pillow_heif
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from .errors import Refusal
from .fields import show
from .formats import image_colour, pillow_limit
from .media import DECODING, MAX_BYTES, MAX_PIXELS, media_bytes, no_deadline, report_loss, require_pixels

__all__ = ["decode_image"]

pillow_heif.register_heif_opener()

# Pillow reads many more, and hands some of those to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
STRIP_PIXELS = 4_000_000
_PIXEL_BYTES = 4  # As Pillow keeps a colour image.
_PACKED_READ = 8192  # Bytes of a PNG or GIF to decode at once. They can hold a thousand times as many.
_REDUCED = 1  # The bit that marks a TIFF's frame as a smaller copy of another.
_MAX_THUMBNAILS = 32
_TIFF_SAMPLES = {1: "unsigned", 2: "signed", 3: "floating-point"}


def decode_image(
    value: Any,
    *,
    label: str = "image",
    max_pixels: int = MAX_PIXELS,
    max_bytes: int = MAX_BYTES,
    shrink_to: int = MAX_PIXELS,
    warnings: list[str] | None = None,
    check_time: Callable[[], None] = no_deadline,
) -> Image.Image:
    """A new RGB image. One over `shrink_to` pixels is scaled down to about that many.

    A file with several frames or pages adds to `warnings`, or is refused if there is no such list.
    `check_time` is called between the steps of the work, and stops it by raising a `Refusal`.
    """
    reader = _Reader(label, max_pixels, warnings, check_time)
    try:
        with reader.memory, pillow_limit.replaced_by(reader.admit):
            if isinstance(value, Image.Image):
                image = reader.load(value)
            else:
                image = reader.load_file(media_bytes(value, label, max_bytes))
            return _upright(reader.to_rgb(image, shrink_to), image)
    except Refusal:
        raise
    except MemoryError:
        raise Refusal(f"{label} does not fit in memory once decoded.", "Send a smaller image.") from None
    except Exception:  # Pillow's decoders raise many kinds.
        check_time()  # The HEIF reader turns that refusal into an error of its own.
        raise Refusal(
            f"{label} is {show(value)}, which is not an image that can be decoded.",
            "Send a whole JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC file; links and paths are never opened.",
        ) from None


class _TimedFile(io.BytesIO):
    """Pillow reads as it decodes, so a read is where a long decode can be stopped."""

    def __init__(self, data: bytes, check_time: Callable[[], None]) -> None:
        super().__init__(data)
        self.check_time = check_time

    def read(self, size: int | None = -1) -> bytes:
        self.check_time()
        return super().read(size)


class _Reader:
    def __init__(self, label: str, max_pixels: int, warnings: list[str] | None, check_time: Callable[[], None]) -> None:
        self.label = label
        self.max_pixels = max_pixels
        self.warnings = warnings
        self.check_time = check_time
        self.memory = contextlib.ExitStack()  # Holds this image's share of `DECODING`.
        self._admitted_pixels = 0

    def admit(self, size: tuple[int, int]) -> None:
        """Refuse a size over the limit. For any other, wait until the other threads' media leave memory for it."""
        require_pixels(size, self.label, self.max_pixels)
        pixels = math.prod(size)
        if pixels > self._admitted_pixels:
            self.memory.close()  # Two threads that each held a share and waited for more would never wake.
            self.memory.enter_context(DECODING.take(pixels * _PIXEL_BYTES, self.check_time))
            self._admitted_pixels = pixels

    def load_file(self, data: bytes) -> Image.Image:
        image = self._open(data)
        try:
            return self.load(image)
        except OSError:
            if image.format not in ("JPEG", "MPO"):
                raise
            problem = f"{self.label} is a JPEG that is cut short or damaged, at {len(data):,} bytes."
            raise Refusal(problem, "Send a whole JPEG file.", kind="cut-short") from None

    def load(self, image: Any) -> Image.Image:
        self.admit(image.size)
        if _has_more_pictures(image):
            problem = f"{self.label} is a {image.format} with several frames or pages."
            refusal = Refusal(problem, "Send each one that matters as an image of its own.", kind="several-frames")
            report_loss(self.warnings, f"Read only one of the frames or pages of {self.label}.", refusal)
        if image.format == "TIFF" and any(map(_is_swapped_twice, image.tile)):
            raise self._unreadable_tiff(image.tag_v2, big_endian=True)
        self.check_time()
        image.load()
        return image

    def to_rgb(self, image: Image.Image, shrink_to: int) -> Image.Image:
        scale = math.sqrt(image.width * image.height / shrink_to)
        factor = max(1, int(scale))
        levels = None
        if image_colour.Levels.needed(image):
            levels = image_colour.Levels(image, self._strips(image))
        transform = image_colour.srgb_transform(image)
        result = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
        top = 0
        for strip in self._strips(image, factor):
            if levels:
                strip = levels.apply(strip)
            strip = image_colour.flatten(strip).reduce(factor)
            if transform:
                strip = transform.apply(strip.convert(transform.input_mode))
            result.paste(strip, (0, top))
            top += strip.height
        if scale > 1:
            result = result.resize((math.ceil(image.width / scale), math.ceil(image.height / scale)))
        return result

    def _open(self, data: bytes) -> Any:
        try:
            image = Image.open(_TimedFile(data, self.check_time), formats=FORMATS)
        except UnidentifiedImageError:
            if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
                tags = Image.Exif()
                tags.load_from_fp(io.BytesIO(data))
                raise self._unreadable_tiff(tags, big_endian=data.startswith(b"MM")) from None
            raise
        if image.format in ("PNG", "GIF"):
            image.decodermaxblock = _PACKED_READ
        return image

    def _unreadable_tiff(self, tags: Any, *, big_endian: bool) -> Refusal:
        bits = _first(tags[TiffImagePlugin.BITSPERSAMPLE])
        kind = _TIFF_SAMPLES[_first(tags.get(TiffImagePlugin.SAMPLEFORMAT, 1))]
        channels = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        order = "big-endian" if big_endian else "little-endian"
        return Refusal(
            f"{self.label} is a {order} TIFF with {channels} channel(s) of {bits}-bit {kind} samples "
            f"and compression {tags.get(TiffImagePlugin.COMPRESSION, 1)}, which cannot be decoded.",
            "Save it as a PNG, or as a little-endian TIFF with 8 or 16 bits.",
            kind="sample-format",
        )

    def _strips(self, image: Image.Image, factor: int = 1) -> Iterator[Image.Image]:
        """Each conversion is a copy, and one of the largest image is a gigabyte. Heights divide by `factor`."""
        rows = factor * math.ceil(STRIP_PIXELS / image.width / factor)
        for top in range(0, image.height, rows):
            self.check_time()
            yield image.crop((0, top, image.width, min(top + rows, image.height)))


def _has_more_pictures(image: Any) -> bool:
    """A phone's MPO or HEIC is one photo, with previews, depth maps or other exposures. A TIFF may hold thumbnails."""
    if image.format in ("MPO", "HEIF") or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    shown = image.tell()
    try:
        for index in range(1, _MAX_THUMBNAILS):
            image.seek(index)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED:
                break
    except EOFError:
        return False
    except Exception:  # A later page that cannot be read is lost like any other.
        return True
    finally:
        image.seek(shown)
    return True


def _first(tag: Any) -> Any:
    """A TIFF tag holds one value, or one for each channel."""
    return tag[0] if isinstance(tag, tuple) else tag


def _is_swapped_twice(tile: Any) -> bool:
    """libtiff unpacks samples in this machine's byte order. Pillow would swap signed and floating-point ones again."""
    return tile.codec_name == "libtiff" and tile.args[0] in ("I;16BS", "I;32BS", "F;32BF")


def _upright(result: Image.Image, original: Image.Image) -> Image.Image:
    """`original` must be loaded, since the TIFF reader then rotates by itself and drops the tag."""
    with contextlib.suppress(Exception):  # Broken EXIF is common, and the picture is still good.
        result.getexif()[ExifTags.Base.Orientation] = original.getexif()[ExifTags.Base.Orientation]
    ImageOps.exif_transpose(result, in_place=True)
    return result
