"""Sound and image files made by real encoders, and a way to load the handlers that read them."""

import base64
import io
import sys

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFont

from support import import_file

pillow_heif.register_heif_opener()


def b64(data):
    return base64.b64encode(data).decode()


def tone(seconds=1.0, rate=16_000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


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
