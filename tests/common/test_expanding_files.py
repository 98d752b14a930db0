"""Small files that would decode to many gigabytes, in a process that may have two."""

import json
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from support import ROOT
from support.media import image_file, sign, sound_file, tone

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap"),
]

DECODE = """
import json, pathlib, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from common.audio import decode_audio
from common.image import decode_image
outcomes = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    data, started = path.read_bytes(), time.process_time()
    try:
        if path.stem.endswith("image"):
            outcome = decode_image(data, shrink_to=10**6).size
        else:
            outcome = decode_audio(data, 16_000, max_seconds=600, truncate=path.stem == "truncated").size
    except ValueError as error:
        outcome = str(error)
    outcomes[path.name] = outcome, time.process_time() - started
print(json.dumps(outcomes))
"""


def blank_png(side, depth=1, colour_type=0, channels=1):
    """Written row by row, since Pillow would need the memory that the test is about."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer, row = zlib.compressobj(1), bytes(1 + side * depth * channels // 8)
    pixels = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = struct.pack(">IIBBBBB", side, side, depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def with_cover(mp3, picture):
    body = b"\0image/png\0\x03\0" + picture
    frame = b"APIC" + struct.pack(">I", len(body)) + b"\0\0" + body
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame + mp3


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    jpeg = image_file(sign(), "JPEG")
    flac = sound_file(np.zeros(3600), 1, "flac", "flac", repeat=100, frame_size="4096")  # 100 hours.
    mp3 = sound_file(tone(), 16_000, "mp3", "libmp3lame", options={"id3v2_version": "0"})
    files = {
        "image.png": blank_png(16_000),
        "vast image.png": blank_png(40_000),
        "tall image.png": image_file(Image.new("1", (1, 1_000_000))),
        "image.jpg": patched(jpeg, jpeg.index(b"\xff\xc0") + 5, struct.pack(">HH", 65_000, 65_000)),
        "image.gif": patched(image_file(sign(), "GIF"), 6, b"\xff" * 4),
        "largest image.png": blank_png(15_800, depth=8, colour_type=4, channels=2),
        "long.flac": flac,
        "lying.flac": patched(flac, 22, struct.pack(">I", 1)),  # Its header claims one sample.
        "truncated.flac": flac,
        "slow.wav": sound_file(np.zeros(100_000), rate=1),
        "live.webm": sound_file(np.zeros(80_000), 8_000, "webm", "libopus", repeat=61, options={"live": "1"}),
        "cover.mp3": with_cover(mp3, blank_png(16_000)),
    }
    folder = tmp_path_factory.mktemp("expanding")
    for name, data in files.items():
        (folder / name).write_bytes(data)
    environ = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Each thread reserves address space.
    command = [sys.executable, "-c", DECODE, folder]
    return json.loads(subprocess.run(command, cwd=ROOT, env=environ, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        *((f"{name}image.png", "MAX_MEGAPIXELS") for name in ("", "vast ", "tall ")),
        *((name, "MAX_MEGAPIXELS") for name in ("image.jpg", "image.gif")),
        *((name, "limit of 600 s") for name in ("long.flac", "lying.flac", "slow.wav", "live.webm")),
    ],
)
def test_it_is_refused_within_a_second_of_cpu_time(outcomes, name, error):
    message, seconds = outcomes[name]
    assert error in message
    assert seconds < 1


def test_what_is_within_the_limits_fits_too(outcomes):
    assert outcomes["largest image.png"][0] == pytest.approx([1000, 1000], abs=1)
    assert outcomes["truncated.flac"][0] == 600 * 16_000
    assert outcomes["cover.mp3"][0] == 16_000
