"""The decoders and `Decoded`, called from many threads at once."""

import io
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from common.audio import decode_audio
from common.errors import Refusal
from common.image import FORMATS, decode_image
from common.media import DECODING, Decoded, no_deadline
from support.media import image_file, linear_profile, sign, sound_file, time_runs_out, tone

PICTURE = sign().resize((96, 64))
PIXELS = 96 * 64
PNG = image_file(PICTURE)


@pytest.fixture
def threads():
    """They take turns far more often than usual."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as pool:
        yield pool
    sys.setswitchinterval(before)


def test_each_thread_has_its_own_pixel_limit(threads):
    files = [image_file(PICTURE, format) for format in FORMATS]
    files.append(image_file(PICTURE, icc_profile=linear_profile("RGB ")))

    def outcome(case):
        try:
            return decode_image(case[0], max_pixels=case[1]).tobytes()
        except Refusal as refusal:
            return refusal.kind

    cases = [(file, limit) for file in files for limit in (10, PIXELS, PIXELS - 1)]
    alone = [outcome(case) for case in cases]
    assert [each == "too-large" for each in alone] == [limit < PIXELS for _, limit in cases]
    assert list(threads.map(outcome, cases * 8)) == alone * 8


def test_other_users_of_pillow_keep_its_limit_during_a_decode_and_after(threads, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    errors = []

    def open_elsewhere():
        errors.append(type(threads.submit(Image.open, io.BytesIO(PNG)).exception()))

    assert decode_image(PNG, check_time=open_elsewhere).size == PICTURE.size
    assert set(errors) == {Image.DecompressionBombError}
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(PNG))


def test_a_gif_is_refused_before_opening_it_takes_the_memory(monkeypatch):
    small = image_file(Image.new("P", (3, 5)), "GIF", disposal=2)
    huge = small.replace(struct.pack("<HH", 3, 5), struct.pack("<HH", 20_000, 20_000))
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("It made the background."))
    with pytest.raises(Refusal, match="20,000 x 20,000") as caught:
        decode_image(huge)
    assert caught.value.kind == "too-large"


def test_only_as_many_images_are_decoded_at_once_as_fit(threads, monkeypatch):
    monkeypatch.setattr(DECODING, "total", 2 * 4 * PIXELS)
    pair, inside, counts = threading.Barrier(2, timeout=30), [], []

    def counted_crop(image, box, crop=Image.Image.crop):
        inside.append(box)
        pair.wait()
        counts.append(len(inside))
        pair.wait()
        inside.pop()
        return crop(image, box)

    monkeypatch.setattr(Image.Image, "crop", counted_crop)
    list(threads.map(decode_image, [PNG] * 16))
    assert set(counts) == {2}


@pytest.mark.parametrize(
    "decode",
    [
        lambda check: decode_image(PICTURE, check_time=check),
        lambda check: decode_audio(sound_file(tone(0.03)), 16_000, max_seconds=1, truncate=True, check_time=check),
    ],
    ids=["image", "sound"],
)
def test_the_time_limit_holds_while_a_decode_waits_for_memory(decode):
    alone = time_runs_out(after=100)
    decode(alone)
    with DECODING.take(DECODING.total, no_deadline), pytest.raises(Refusal) as caught:
        decode(time_runs_out(after=alone.calls))
    assert caught.value.kind == "busy"


def test_sounds_decode_together_as_they_do_alone(threads):
    kinds = [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "mp3"), ("ipod", "aac")]
    files = [sound_file(tone(0.3, 44_100, 300 + 99 * at), 44_100, *kind) for at, kind in enumerate(kinds)]

    def decode(file):
        return decode_audio(file, 16_000, max_seconds=9)

    np.testing.assert_equal(list(threads.map(decode, files * 8)), [decode(file) for file in files] * 8)


def test_all_threads_share_one_budget_and_give_it_back(threads, monkeypatch):
    monkeypatch.setattr(Decoded, "_kept", {})
    monkeypatch.setattr(Decoded, "budget_bytes", 100)

    def hold(_):
        Decoded("dropped at once", 0, str)
        return Decoded("kept", 1, lambda: "again")

    for _ in range(5):
        held = list(threads.map(hold, range(400)))
        assert [each.get() for each in held].count("kept") == 100
        del held
