"""From a sound file in a request to mono samples, in memory and a block at a time."""

import io
import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from .fields import show
from .media import MAX_BYTES, media_bytes

Samples = NDArray[np.float32]

FORMATS = "WAV, FLAC, MP3, Ogg, WebM or M4A"
FFMPEG_OPTIONS = {
    # FFmpeg also reads playlists and scripts, and opens whatever they name.
    "format_whitelist": "wav,w64,flac,mp3,ogg,matroska,mov,aac,aiff,caf,amr",
    "protocol_whitelist": "none",
    "max_pixels": "1",  # It would otherwise decode cover art, of any size, while opening the file.
}
BLOCK = 32_768
CODEC_PADDING = 4096  # Lossy encoders add up to this many samples, which must not put a sound over the limit.
MAX_RATE = 6_144_000  # The resampler's memory grows with the rate that a header claims.
MAX_PEAK = 4.0  # Full scale is 1, and lossy codecs overshoot it a little.


def decode_audio(
    value: Any,
    rate: int,
    *,
    label: str = "audio",
    max_seconds: float,
    max_bytes: int = MAX_BYTES,
    truncate: bool = False,
    too_long: str = "Send a shorter sound.",
    warnings: list[str] | None = None,
) -> Samples:
    """Mono float32 at `rate`. A sound over `max_seconds` is cut if `truncate`, else refused with the `too_long` fix."""
    data = media_bytes(value, label, max_bytes)
    notes = [] if warnings is None else warnings
    refusal = ValueError(f"{label} lasts more than the limit of {max_seconds:g} s. {too_long}")
    try:
        if not truncate and _declares_more(data, max_seconds + 1):
            raise refusal
        with _open(data) as container:
            codec = container.streams.audio[0].codec_context.codec
            padding = 0 if codec.lossless or codec.name.startswith("pcm") else CODEC_PADDING
            samples, cut = _resample(_blocks(container, label, notes), rate, max_seconds, padding)
    except (av.FFmpegError, OSError, EOFError):
        raise ValueError(
            f"{label} is {show(value)}, which is not a sound file that can be decoded. Send {FORMATS}; "
            "playlists, links and paths are never opened."
        ) from None
    if cut and not truncate:
        raise refusal
    if cut:
        notes.append(f"Cut {label} to its first {max_seconds:g} s.")
    if not samples.size:
        raise ValueError(f"{label} holds no sound that can be decoded. Send a whole {FORMATS} file.")
    if not np.isfinite(peak := np.abs(samples).max()):
        raise ValueError(f"{label} holds samples that are NaN or infinite. Send finite ones, between -1 and 1.")
    if peak > MAX_PEAK:
        notes.append(f"Scaled {label} down, since it peaks at {peak:g} and full scale is 1.")
        samples /= peak
    return samples


def _open(data: bytes) -> Any:
    container = av.open(io.BytesIO(data), "r", options=FFMPEG_OPTIONS, metadata_errors="ignore")
    if not container.streams.audio or container.streams.audio[0].codec_context is None:
        container.close()
        raise OSError("no audio stream")
    return container


def _declares_more(data: bytes, seconds: float) -> bool:
    """Add up the packets without decoding them. A header's duration may be absent, or only an estimate."""
    with _open(data) as container:
        stream = container.streams.audio[0]
        ticks = float(seconds / stream.time_base)
        totals = itertools.accumulate(packet.duration or 0 for packet in container.demux(stream))
        return any(total > ticks for total in totals)


def _frames(container: Any, label: str, notes: list[str]) -> Iterator[Any]:
    damaged = f"Skipped parts of {label} that are damaged."
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            if damaged not in notes:
                notes.append(damaged)


def _blocks(container: Any, label: str, notes: list[str]) -> Iterator[tuple[int, Samples]]:
    """Each block's rate and mono samples. Files that were joined end to end may change format midway."""
    frames = _frames(container, label, notes)
    for (rate, *_), run in itertools.groupby(frames, lambda f: (f.sample_rate, f.format.name, f.layout.name)):
        if not 0 < rate <= MAX_RATE:
            raise ValueError(f"{label} claims {rate:,} samples a second. Send a rate of at most {MAX_RATE:,}.")
        to_float = av.AudioResampler(format="flt", frame_size=BLOCK)
        for frame in itertools.chain(run, [None]):
            for block in to_float.resample(frame):
                channels: Any = block.to_ndarray().reshape(block.samples, -1)
                with np.errstate(all="ignore"):  # Samples that are not finite are refused later.
                    mono = channels @ np.full(channels.shape[1], 1 / channels.shape[1], np.float32)
                yield rate, mono


def _resample(blocks: Iterable[tuple[int, Samples]], rate: int, seconds: float, padding: int) -> tuple[Samples, bool]:
    """The first `seconds` at `rate`, and whether the sound goes on for more than `padding` samples after them."""
    parts, elapsed, cut = [np.empty(0, np.float32)], Fraction(0), False
    for source_rate, run in itertools.groupby(blocks, lambda each: each[0]):
        stream = soxr.ResampleStream(source_rate, rate, 1)
        for _, block in run:
            room = round((seconds - elapsed) * source_rate)
            parts.append(stream.resample_chunk(block[: max(room, 0)]))
            elapsed += Fraction(len(block), source_rate)
            if cut := len(block) > room + padding:
                break
        parts.append(stream.resample_chunk(parts[0], last=True))
        if cut:
            break
    return np.concatenate(parts)[: round(seconds * rate)], cut
