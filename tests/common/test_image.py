import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from common import image as image_module
from common.image import decode_image
from support.media import b64, image_file, orientation, sign, sound_file, tone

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


def test_a_broken_colour_profile_is_ignored():
    assert_same(decode_image(image_file(PICTURE.convert("CMYK"), "JPEG", icc_profile=b"not a profile")))


@pytest.mark.parametrize(("format", "warned"), [("GIF", 1), ("PNG", 1), ("TIFF", 1), ("WEBP", 1), ("MPO", 0)])
def test_only_the_first_frame_is_read(format, warned):
    data, warnings = image_file(PICTURE, format, save_all=True, append_images=[ImageOps.invert(PICTURE)]), []
    assert_same(decode_image(data, warnings=warnings))
    assert len(warnings) == warned


def test_shrinking_in_strips_equals_shrinking_at_once(monkeypatch):
    monkeypatch.setattr(image_module, "STRIP_PIXELS", 5_000)
    assert_same(decode_image(sign(), shrink_to=128 * 64), sign().reduce(4), tolerance=0)
    assert_same(decode_image(sign(), shrink_to=320 * 160), sign().resize((320, 160)), tolerance=0)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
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
