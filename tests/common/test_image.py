import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from common import image as image_module
from common.errors import Refusal
from common.image import decode_image
from support.media import b64, grey_tiff, image_file, linear_profile, orientation, sign, sound_file, time_runs_out, tone

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"]
PICTURE = Image.new("RGB", (96, 64), "white")
PICTURE.paste((200, 30, 30), (0, 0, 48, 32))
PICTURE.paste((30, 30, 200), (48, 32, 96, 48))
GREY = PICTURE.convert("L")


def assert_same(found, expected=PICTURE, tolerance=4):
    assert (found.mode, found.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(found, float) - np.asarray(expected.convert("RGB"))).mean() <= tolerance


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_picture(format):
    warnings = []
    assert_same(decode_image(b64(image_file(PICTURE, format)), warnings=warnings))
    assert warnings == []


def test_the_format_is_read_from_the_bytes():
    assert_same(decode_image("data:image/jpeg;base64," + b64(image_file(PICTURE, "PNG"))), tolerance=0)


@pytest.mark.parametrize("tag", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_rotation_is_applied_once(format, tag):
    tagged = PICTURE.copy()
    tagged.info["exif"] = orientation(tag).tobytes()
    data = image_file(PICTURE, format, exif=orientation(tag).tobytes())
    assert_same(decode_image(data), ImageOps.exif_transpose(tagged))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_image_that_the_server_makes_of_a_raw_body_is_rotated_and_left_unchanged(format):
    data = image_file(PICTURE.rotate(90, expand=True), format, exif=orientation(6))
    served = Image.open(io.BytesIO(data)).convert("RGB")
    before = served.tobytes()
    assert_same(decode_image(served))
    assert served.tobytes() == before


def test_broken_exif_is_ignored():
    assert_same(decode_image(image_file(PICTURE, "JPEG", exif=b"Exif\0\0not a TIFF header")))


def cut_out():
    """The picture, with transparent black where it is white."""
    pixels = np.array(PICTURE.convert("RGBA"))
    pixels[(pixels == 255).all(axis=-1)] = 0
    return Image.fromarray(pixels)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "TIFF", "AVIF", "HEIF"])
def test_transparency_goes_onto_white(format):
    assert_same(decode_image(image_file(cut_out(), format)))


def test_every_kind_of_transparency():
    assert_same(decode_image(image_file(cut_out().convert("LA"))), GREY)
    assert_same(decode_image(image_file(cut_out().quantize())))
    assert_same(decode_image(image_file(cut_out().convert("RGB"), transparency=(0, 0, 0))))
    assert_same(decode_image(cut_out().convert("RGBa")))
    assert decode_image(Image.new("RGBA", (1, 1), (0, 0, 0, 128))).getpixel((0, 0)) == (127, 127, 127)
    deep = Image.fromarray(np.array([[0, 257 * 9]], np.uint16))
    assert np.asarray(decode_image(image_file(deep, transparency=0)))[0, :, 0].tolist() == [255, 9]


@pytest.mark.parametrize(
    ("dtype", "scale", "format"),
    [("<u2", 257, "PNG"), ("<u2", 257, "TIFF"), (">u2", 257, "TIFF"), ("<i4", 257, "TIFF"), ("<f4", 1 / 255, "TIFF")],
)
def test_deep_images_are_scaled_and_not_clipped(dtype, scale, format):
    deep = Image.fromarray((np.asarray(GREY, float) * scale).astype(dtype))
    assert_same(decode_image(image_file(deep, format)), GREY, tolerance=0)


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("LAB", "TIFF")])
def test_other_colour_models_are_converted(mode, format):
    converted = PICTURE.quantize() if mode == "P" else PICTURE.convert(mode)
    assert_same(decode_image(image_file(converted, format)))


GREYS = np.array([[54, 127, 255, 18]])


def greys_of(data):
    warnings = []
    image = decode_image(data, warnings=warnings)
    assert warnings == []
    return np.asarray(image)[0, :, 0].tolist()


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "white", "options"),
    [
        ("<u2", 4095, {"bits": 12}),
        ("<u4", 2**32 - 1, {}),
        ("<u4", 65_535, {}),
        *((f"{order}i2", 2**15 - 1, {}) for order in "<>"),
        *((f"{order}i4", 2**31 - 1, {}) for order in "<>"),
        *((f"{order}f4", 1, {}) for order in "<>"),
        ("<f4", 255, {}),
        ("<u2", 65_535, {"white_is_zero": True}),
        ("<f4", 1, {"white_is_zero": True}),
    ],
)
def test_grey_tiff_of_every_depth(dtype, white, options, deflate):
    greys = 255 - GREYS if options.get("white_is_zero") else GREYS
    data = grey_tiff((greys / 255 * white).astype(dtype), deflate=deflate, **options)
    if deflate and dtype.startswith(">"):  # Pillow would misread it.
        with pytest.raises(Refusal, match=r"big-endian TIFF.*compression 8"):
            decode_image(data)
        return
    assert greys_of(data) == GREYS[0].tolist()


@pytest.mark.parametrize(
    ("dtype", "values", "greys"),
    [
        ("<u4", [0, 2**30, 2**31], [0, 64, 128]),
        ("<u4", [0, 20_000, 100_000], [0, 51, 255]),
        ("i1", [-128, 0, 127], [0, 128, 255]),
        ("<i2", [-1000, 0, 4000], [0, 51, 255]),
        ("<i4", [-(2**31), 0, 2**31 - 1], [0, 128, 255]),
        ("<i4", [-5, -5], [0, 0]),
        ("<f4", [-1, -0.6, 1], [0, 51, 255]),
        ("<f4", [-0.001, 0.2, 1.001], [0, 51, 255]),
        ("<f4", [np.nan, 0.2, np.inf, -np.inf], [0, 51, 255, 0]),
        ("<f4", [np.nan], [0]),
    ],
)
def test_values_with_no_fixed_range(dtype, values, greys):
    assert greys_of(grey_tiff(np.array([values], dtype))) == greys


@pytest.mark.parametrize(
    ("dtype", "bits", "cause"),
    [
        ("<u2", 10, "10-bit unsigned"),
        ("<u2", 14, "14-bit unsigned"),
        ("<f2", None, "16-bit floating-point"),
        ("<f8", None, "64-bit floating-point"),
        (">u4", None, "big-endian.*32-bit unsigned"),
    ],
)
def test_samples_that_pillow_cannot_read_are_named(dtype, bits, cause):
    with pytest.raises(Refusal, match=cause) as caught:
        decode_image(grey_tiff(GREYS.astype(dtype), bits=bits))
    assert caught.value.kind == "sample-format"


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *(("RGB", format) for format in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF")),
        *((mode, format) for mode in ("RGBA", "P", "L", "LA", "I;16") for format in ("PNG", "TIFF")),
        ("L", "JPEG"),
    ],
)
def test_a_colour_profile_is_applied(mode, format):
    """Linear 128, 55 and 4 are 188, 128 and 34 in sRGB."""
    space, colour, expected = "RGB ", (128, 55, 0), (0, 128, 188)
    if mode in ("L", "LA", "I;16"):
        space, colour, expected = "GRAY", (4, 4, 4), (34, 34, 34)
    image = Image.new("RGB", (32, 32), colour)
    if mode == "I;16":
        image = Image.new(mode, image.size, 4 * 257)
    image = image.quantize() if mode == "P" else image.convert(mode)
    if "A" in mode:
        image.paste(0, (0, 0, 1, 1))
    warnings = []
    options = {"lossless": True, "quality": 100} if format in ("WEBP", "AVIF", "HEIF") else {}
    found = decode_image(image_file(image, format, icc_profile=linear_profile(space), **options), warnings=warnings)
    assert found.getpixel((16, 16)) == pytest.approx(expected, abs=2 if format in ("PNG", "TIFF") else 14)
    assert "A" not in mode or found.getpixel((0, 0)) == (255, 255, 255)
    assert warnings == [] and "icc_profile" not in found.info


@pytest.mark.parametrize(
    ("mode", "profile"),
    [
        *((mode, b"not a profile") for mode in ("RGB", "L", "CMYK")),
        ("RGB", linear_profile("RGB ")[:200]),
        ("RGB", linear_profile("GRAY")),
        ("CMYK", linear_profile("RGB ")),
    ],
    ids=lambda each: each[:4],
)
def test_a_broken_colour_profile_is_ignored(mode, profile):
    image, warnings = PICTURE.convert(mode), []
    assert_same(decode_image(image_file(image, "JPEG", icc_profile=profile), warnings=warnings), image)
    assert warnings == []


def test_a_grey_profile_does_not_take_a_palettes_colours():
    assert_same(decode_image(image_file(PICTURE.quantize(), icc_profile=linear_profile("GRAY"))))


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8))
JPEG_KINDS = [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_blocks": 1}]


@pytest.mark.parametrize("options", JPEG_KINDS, ids=str)
def test_a_jpeg_that_is_cut_inside_its_picture_is_refused(options):
    thumbnail = image_file(NOISE.resize((8, 8)), "JPEG")
    data = image_file(NOISE, "JPEG", comment=thumbnail, **options)
    for end in range(data.index(b"\xff\xda", data.index(thumbnail) + len(thumbnail)), len(data) - 2):
        with pytest.raises(Refusal, match="Send a whole JPEG"):
            decode_image(data[:end])


@pytest.mark.parametrize("format", FORMATS)
def test_the_deadline_stops_every_step(format):
    data, unlimited = image_file(PICTURE, format), time_runs_out(after=10**6)
    decode_image(data, check_time=unlimited)
    for steps in range(unlimited.calls):
        with pytest.raises(Refusal) as caught:
            decode_image(data, check_time=time_runs_out(after=steps))
        assert caught.value.kind == "time-limit"


def test_the_deadline_is_checked_while_a_small_file_expands(monkeypatch):
    steps, load = time_runs_out(after=10**6), ImageFile.ImageFile.load
    data, during = image_file(Image.new("L", (8000, 8000))), []

    def counted(image):
        before = steps.calls
        pixels = load(image)
        during.append(steps.calls - before)
        return pixels

    monkeypatch.setattr(ImageFile.ImageFile, "load", counted)
    decode_image(data, shrink_to=10**6, check_time=steps)
    assert sum(during) >= 7 and steps.calls - sum(during) >= 16


@pytest.mark.parametrize(
    ("format", "warned"), [("GIF", 1), ("PNG", 1), ("TIFF", 1), ("WEBP", 1), ("MPO", 0), ("HEIF", 0)]
)
def test_only_the_first_frame_is_read(format, warned):
    data, warnings = image_file(PICTURE, format, save_all=True, append_images=[ImageOps.invert(PICTURE)]), []
    assert_same(decode_image(data, warnings=warnings))
    assert len(warnings) == warned
    if warned:
        with pytest.raises(Refusal, match="frames or pages"):
            decode_image(data)


@pytest.mark.parametrize(("kinds", "warned"), [([1], 0), ([1, 1], 0), ([1, 0], 1), ([2], 1)])
def test_a_tiffs_thumbnails_are_no_pages(kinds, warned):
    with TiffImagePlugin.AppendingTiffWriter(buffer := io.BytesIO()) as file:
        for kind in [0, *kinds]:
            PICTURE.save(file, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: kind})
            file.newFrame()
    warnings = []
    assert_same(decode_image(buffer.getvalue(), warnings=warnings))
    assert len(warnings) == warned


def test_shrinking_in_strips_equals_shrinking_at_once(monkeypatch):
    monkeypatch.setattr(image_module, "STRIP_PIXELS", 5_000)
    assert_same(decode_image(sign(), shrink_to=128 * 64), sign().reduce(4), tolerance=0)
    assert_same(decode_image(sign(), shrink_to=320 * 160), sign().resize((320, 160)), tolerance=0)


@pytest.mark.parametrize("value", [PICTURE, *(image_file(PICTURE, each) for each in FORMATS)], ids=["PIL", *FORMATS])
def test_the_pixel_limit(value):
    before = Image.MAX_IMAGE_PIXELS
    assert_same(decode_image(value, max_pixels=96 * 64))
    for limit in (96 * 64 - 1, 10):
        with pytest.raises(ValueError, match="MAX_MEGAPIXELS"):
            decode_image(value, max_pixels=limit)
    assert before == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    "value",
    [
        b"<svg xmlns='http://www.w3.org/2000/svg'><image href='sign.png'/></svg>",
        image_file(PICTURE, "EPS"),
        image_file(sign())[:900],
        image_file(sign(), "JPEG")[:2_000],
        sound_file(tone()),
        Image.new("RGB", (0, 0)),
    ],
    ids=["svg", "eps", "half a png", "half a jpeg", "sound", "no pixels"],
)
def test_what_is_no_image_is_refused(value):
    with pytest.raises(ValueError, match=r"^photo is .*Send a whole JPEG"):
        decode_image(value, label="photo")


def test_text_is_never_taken_for_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("sign.png", "sign"):  # The second is valid base64 too.
        PICTURE.save(name, "PNG")
        for value in (name, str(tmp_path / name), (tmp_path / name).as_uri(), name.encode()):
            with pytest.raises(ValueError, match="never opened"):
                decode_image(value)


FILES = [image_file(PICTURE, format) for format in FORMATS]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(st.sampled_from(FILES), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_a_corrupt_file_is_decoded_or_refused(data, at, junk):
    try:
        assert decode_image(data[:at] + junk + data[at + len(junk) :], max_pixels=10**6).mode == "RGB"
    except ValueError as error:
        assert str(error).startswith("image ")
