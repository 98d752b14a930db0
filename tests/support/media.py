"""Sound and image files made by real encoders, and a way to load the handlers that read them."""

import base64
import io
import json
import struct
import sys
import zlib
from types import SimpleNamespace

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFont

from common import pcm
from common.audio import decode_audio
from common.errors import Refusal
from support import ROOT, downloaded, import_file

pillow_heif.register_heif_opener()


def b64(data):
    return base64.b64encode(data).decode()


def tone(seconds=1.0, rate=16_000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def speech():
    """A synthetic voice that says one sentence, which has "morning" in it, in 2.9 s."""
    example = ROOT / "scripts/handlerkit/templates/speech/examples/automatic-speech-recognition.json"
    return decode_audio(json.loads(example.read_text())["inputs"], 16_000, max_seconds=9)


def speech_stack(name):
    """What a `Transcriber` needs of a Whisper's stack."""
    import transformers

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(downloaded(name))
    processor = transformers.AutoProcessor.from_pretrained(downloaded(name))
    return SimpleNamespace(model=model, processor=processor, tokenizer=processor.tokenizer)


def live_pcm(samples):
    """Samples at 16 kHz, as a live call carries them."""
    encoder = pcm.Encoder(16_000)
    return encoder.encode(samples).pcm + encoder.flush().pcm


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * 16_000)).astype(np.float32)


def placed(samples, starts, seconds):
    """Silence of that length, with the samples at each of the `starts`, in seconds."""
    sound = np.zeros(round(seconds * 16_000), np.float32)
    for start in starts:
        at = round(start * 16_000)
        sound[at : at + len(samples)] = samples
    return sound


def sound_file(samples, rate=16_000, container="wav", codec="pcm_s16le", *, repeat=1, options=None, **codec_options):
    """`samples` is mono, or has one column a channel. `repeat` writes it that many times over."""
    samples = np.asarray(samples, np.float32).reshape(len(samples), -1)
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[samples.shape[1]]
    with av.open(buffer := io.BytesIO(), "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout, options=codec_options)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout=layout)
        frame.sample_rate = rate
        for turn in range(repeat):
            frame.pts = turn * len(samples)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return buffer.getvalue()


def image_file(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def grey_tiff(values, *, bits=None, deflate=False, white_is_zero=False):
    """In the array's own type and byte order, most of which Pillow cannot write. `bits` packs the samples."""
    order = ">" if values.dtype.byteorder == ">" else "<"
    pixels = values.tobytes()
    if bits:
        pixels = np.packbits(values[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
    if deflate:
        pixels = zlib.compress(pixels)
    height, width = values.shape
    tags = {256: width, 257: height, 258: bits or 8 * values.itemsize, 259: 8 if deflate else 1}
    tags |= {262: int(not white_is_zero), 273: 8, 277: 1, 278: height, 279: len(pixels)}
    tags[339] = "uif".index(values.dtype.kind) + 1
    header = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return header + pixels + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def linear_profile(space):
    """An ICC profile with a gamma of 1, for "GRAY" or "RGB ". The latter has sRGB's red and blue swapped."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(each * 65_536) for each in values))

    line, white = b"curv" + bytes(8), xyz(0.9642, 1, 0.8249)
    tags = {b"wtpt": white, b"kTRC": line}
    if space == "RGB ":
        tags = {b"wtpt": white, b"rTRC": line, b"gTRC": line, b"bTRC": line, b"gXYZ": xyz(0.3851, 0.7169, 0.0971)}
        tags |= {b"bXYZ": xyz(0.4360, 0.2225, 0.0139), b"rXYZ": xyz(0.1431, 0.0606, 0.7139)}
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, content in tags.items():
        table += name + struct.pack(">II", start + len(body), len(content))
        body += content
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, b"mntr", space.encode(), b"XYZ ", b"acsp"
    )
    return (header + white[8:]).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def time_runs_out(after):
    """A `check_time` that refuses once it has been called `after` times, and counts its `calls`."""

    def check_time():
        check_time.calls += 1
        if check_time.calls > after:
            raise Refusal("Too late.", kind="time-limit")

    check_time.calls = 0
    return check_time


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif


def sign(text="STOP 42", mode="RGB", paper="white", ink="black"):
    image = Image.new(mode, (512, 256), paper)
    ImageDraw.Draw(image).text((256, 128), text, fill=ink, font=ImageFont.load_default(96), anchor="mm")
    return image


def in_process(name, repo="", **variables):
    """The `EndpointHandler` itself, for tests that look inside it or that start it many times."""
    folder = f"handlers/{name}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        patch.setitem(sys.modules, "model", import_file(f"{folder}/model.py"))
        for variable, value in {"HANDLER_RUNTIME": "host", **variables}.items():
            patch.setenv(variable, str(value))
        return import_file(f"{folder}/handler.py").EndpointHandler(str(repo))
