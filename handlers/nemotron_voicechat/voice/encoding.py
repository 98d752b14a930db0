"""Speech as a reply carries it."""

import base64
import io
from fractions import Fraction
from typing import Any

import av
import numpy as np

from channel_projector import Samples

CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame"}
TEMPO_TAIL_SECONDS = 1  # The filter holds back its last window, which this much silence pushes out.


def encode_audio(samples: Samples, rate: int, response_format: str, speed: float = 1.0) -> str:
    samples = np.nan_to_num(samples).clip(-1, 1)
    if speed != 1:
        samples = _change_tempo(samples, rate, speed)
    pcm = np.round(samples.clip(-1, 1) * 32767).astype("<i2")
    data = pcm.tobytes() if response_format == "pcm" else _file(pcm, rate, response_format)
    return base64.b64encode(data).decode()


def _file(pcm: Any, rate: int, response_format: str) -> bytes:
    buffer = io.BytesIO()
    # Without its version in the header, a WAV file has the plain 44 bytes that simple players expect.
    with av.open(buffer, "w", format=response_format, options={"fflags": "+bitexact"}) as output:
        stream: Any = output.add_stream(CODECS[response_format], rate=rate, layout="mono")
        output.start_encoding()
        if pcm.size:
            output.mux(stream.encode(_frame(pcm, "s16", rate)))
        output.mux(stream.encode(None))
    return buffer.getvalue()


def _change_tempo(samples: Samples, rate: int, speed: float) -> Samples:
    """The same pitch, and exactly 1/speed of the length, so that frames can still be found in it."""
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate))
    factors = [speed]
    if not 0.5 <= speed <= 2:  # One filter is good for half to double.
        factors = [speed**0.5] * 2
    filters = [graph.add("atempo", str(factor)) for factor in factors]
    graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
    graph.push(_frame(np.pad(samples, (0, TEMPO_TAIL_SECONDS * rate)), "flt", rate))
    graph.push(None)
    blocks = []
    while True:
        try:
            blocks.append(graph.pull().to_ndarray()[0])
        except av.EOFError:
            break
    return np.concatenate(blocks)[: round(samples.size / speed)]


def _frame(samples: Any, sample_format: str, rate: int) -> Any:
    frame = av.AudioFrame.from_ndarray(samples[None], format=sample_format, layout="mono")
    frame.sample_rate, frame.pts = rate, 0
    return frame
