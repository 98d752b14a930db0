"""From a sound file in a request to mono samples, in memory and a block at a time."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from .errors import Refusal
from .fields import show
from .formats import sound_length
from .media import DECODING, MAX_BYTES, media_bytes, no_deadline

__all__ = ["Samples", "decode_audio"]

Samples = NDArray[np.float32]

FORMATS = "WAV, FLAC, MP3, Ogg, WebM or M4A"
FFMPEG_OPTIONS = {
    # FFmpeg also reads playlists and scripts, and opens whatever they name.
    "format_whitelist": "wav,w64,flac,mp3,ogg,matroska,mov,aac,aiff,caf,amr",
    "protocol_whitelist": "none",
    "max_pixels": "1",  # It would otherwise decode cover art, of any size, while opening the file.
    "max_probe_packets": "1",  # It would otherwise search 32 packets of every 16-bit WAV for another codec.
}
BLOCK = 32_768
CODEC_PADDING = 4096  # Lossy encoders add up to this many samples, which must not put a sound over the limit.
MAX_RATE = 6_144_000  # The resampler's memory grows with the rate that a header claims.
MAX_PEAK = 4.0  # Full scale is 1, and lossy codecs overshoot it a little.
_SAMPLE_BYTES = 8  # A float32 in its block, and again once the blocks are joined.
_WRAPPED_DURATION = 2**31  # An Ogg's last packet may get a negative duration, which FFmpeg stores unsigned.
_BIG_ENDIAN_WAV = b"RIFX"
_TAGS = (b"TAG", b"APETAGEX", b"LYRICSBEGIN", b"ID3")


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
    check_time: Callable[[], None] = no_deadline,
) -> Samples:
    """Mono float32 at `rate`. A sound over `max_seconds` is cut if `truncate`, else refused with the `too_long` fix.

    `check_time` is called for each packet, and stops the work by raising a `Refusal`.
    """
    if warnings is None:
        warnings = []
    file = _SoundFile(media_bytes(value, label, max_bytes), label, warnings, check_time)
    over_limit = Refusal(f"{label} lasts more than the limit of {max_seconds:g} s.", too_long, kind="too-long")
    try:
        if not truncate and file.declares_more(max_seconds + 1):
            raise over_limit
        with DECODING.take(max_seconds * rate * _SAMPLE_BYTES, check_time):
            samples, goes_on = file.read(rate, max_seconds)
    except (av.FFmpegError, OSError, EOFError):
        raise _undecodable(file.data, label, show(value)) from None
    if goes_on and not truncate:
        raise over_limit
    if goes_on:
        warnings.append(f"Cut {label} to its first {max_seconds:g} s.")
    if not samples.size:
        raise Refusal(f"{label} holds no sound that can be decoded.", f"Send a whole {FORMATS} file.")
    peak = np.abs(samples).max()
    if not np.isfinite(peak):
        raise Refusal(f"{label} holds samples that are NaN or infinite.", "Send finite ones, between -1 and 1.")
    if peak > MAX_PEAK:
        warnings.append(f"Scaled {label} down, since it peaks at {peak:g} and full scale is 1.")
        samples /= peak
    return samples


def _undecodable(data: bytes, label: str, shown: str) -> Refusal:
    if sound_length.lacks_bytes(data):
        problem = f"{label} is cut short, at {len(data):,} bytes, and cannot be decoded without the rest."
        return Refusal(problem, "Send the whole file.", kind="cut-short")
    if data.startswith(_BIG_ENDIAN_WAV):
        problem = f"{label} is a WAV in big-endian byte order (RIFX), of a kind that cannot be decoded."
        return Refusal(problem, "Send a little-endian WAV, or FLAC.", kind="byte-order")
    return Refusal(
        f"{label} is {shown}, which is not a sound file that can be decoded.",
        f"Send {FORMATS}; playlists, links and paths are never opened.",
    )


@dataclass
class _SoundFile:
    data: bytes
    label: str
    warnings: list[str]
    check_time: Callable[[], None]

    def declares_more(self, seconds: float) -> bool:
        """Add up the packets without decoding them. A header's duration may be absent, or only an estimate."""
        with self._open() as container:
            track = _default_track(container)
            ticks_left = float(seconds / track.time_base)
            for packet in container.demux(track):
                self.check_time()
                if packet.duration and packet.duration < _WRAPPED_DURATION:
                    ticks_left -= packet.duration
                if ticks_left < 0:
                    return True
        return False

    def read(self, rate: int, seconds: float) -> tuple[Samples, bool]:
        """The first `seconds` at `rate`, and whether the sound goes on after them."""
        with self._open() as container:
            track = _default_track(container)
            count = len(container.streams.audio)
            if count > 1:
                self._warn(f"Read only the default one of the {count} audio tracks of {self.label}.")
            codec = track.codec_context.codec
            padding = CODEC_PADDING
            if codec.lossless or codec.name.startswith("pcm"):
                padding = 0
            return _resample(self._blocks(track), rate, seconds, padding)

    def _open(self) -> Any:
        return av.open(io.BytesIO(self.data), "r", options=FFMPEG_OPTIONS, metadata_errors="ignore")

    def _blocks(self, track: Any) -> Iterator[tuple[int, Samples]]:
        """Each block's rate and mono samples. Files that were joined end to end may change format midway."""
        for (rate, _, _), run in itertools.groupby(self._frames(track), _frame_format):
            if not 0 < rate <= MAX_RATE:
                raise Refusal(
                    f"{self.label} claims {rate:,} samples a second.", f"Send a rate of at most {MAX_RATE:,}."
                )
            to_float = av.AudioResampler(format="flt", frame_size=BLOCK)
            for frame in itertools.chain(run, [None]):  # None flushes the last block.
                for block in to_float.resample(frame):
                    yield rate, _mono(block)

    def _frames(self, track: Any) -> Iterator[Any]:
        decoder = self._decoder(track)
        tally = sound_length.Tally()
        for packet in track.container.demux(track):
            self.check_time()
            tally.add(packet)
            try:
                yield from decoder.decode(packet)
            except av.FFmpegError:
                if not _is_filler(packet):
                    self._warn(f"Skipped parts of {self.label} that are damaged.")
        if sound_length.is_cut_short(self.data, track, tally):
            self._warn(f"Read what there is of {self.label}, which is cut short.")

    def _decoder(self, track: Any) -> Any:
        """FFmpeg reads the header of a big-endian WAV, but then takes its samples for little-endian."""
        found = track.codec_context
        if not self.data.startswith(_BIG_ENDIAN_WAV):
            return found
        if not found.name.startswith("pcm_"):
            raise OSError("compressed, in an unknown byte order")
        if not found.name.endswith("le"):
            return found
        decoder: Any = av.CodecContext.create(found.name.removesuffix("le") + "be", "r")
        decoder.sample_rate = found.sample_rate
        decoder.layout = found.layout
        return decoder

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def _default_track(container: Any) -> Any:
    """The one that a player would play: the first that is marked as the default, else the first."""
    tracks = container.streams.audio
    marked = [track for track in tracks if track.disposition & av.stream.Disposition.default]
    candidates = marked or tracks
    if not candidates or candidates[0].codec_context is None:
        raise OSError("no audio stream")
    return candidates[0]


def _is_filler(packet: Any) -> bool:
    """FFmpeg hands on the byte that pads a WAV to an even size, and an MP3's tags, as if they were sound."""
    return packet.size == 1 or bytes(packet).startswith(_TAGS)


def _frame_format(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


def _mono(block: Any) -> Samples:
    channels = block.to_ndarray().reshape(block.samples, -1)
    count = channels.shape[1]
    with np.errstate(all="ignore"):  # Samples that are not finite are refused later.
        return channels @ np.full(count, 1 / count, np.float32)


def _resample(blocks: Iterable[tuple[int, Samples]], rate: int, seconds: float, padding: int) -> tuple[Samples, bool]:
    """The first `seconds` at `rate`, and whether the sound goes on for more than `padding` samples after them."""
    nothing = np.empty(0, np.float32)
    parts = [nothing]
    elapsed = Fraction(0)
    goes_on = False
    for source_rate, run in itertools.groupby(blocks, lambda each: each[0]):
        stream = soxr.ResampleStream(source_rate, rate, 1)
        for _, block in run:
            room = round((seconds - elapsed) * source_rate)
            parts.append(stream.resample_chunk(block[: max(room, 0)]))
            elapsed += Fraction(len(block), source_rate)
            goes_on = len(block) > room + padding
            if goes_on:
                break
        parts.append(stream.resample_chunk(nothing, last=True))
        if goes_on:
            break
    return np.concatenate(parts)[: round(seconds * rate)], goes_on
