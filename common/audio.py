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
from .media import DECODING, MAX_BYTES, media_bytes, no_deadline, report_loss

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
OPPOSED = -0.5  # A channel whose correlation with the mix is below this would cancel much of it.
_SAMPLE_BYTES = 8  # A float32 in its block, and again once the blocks are joined.
_WRAPPED_DURATION = 2**31  # An Ogg's last packet may get a negative duration, which FFmpeg stores unsigned.
_MAX_PADDING = 4096  # Bytes. More zeros are the place of what a download never fetched.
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

    A file that can be read only in part adds to `warnings`, or is refused if there is no such list.
    `check_time` is called for each packet, and stops the work by raising a `Refusal`.
    """
    file = _SoundFile(media_bytes(value, label, max_bytes), label, warnings, check_time)
    if file.data.startswith(b"RIFX"):  # FFmpeg reads its header, and then takes the samples for little-endian.
        problem = f"{label} is a WAV in big-endian byte order (RIFX), which cannot be decoded."
        raise Refusal(problem, "Send a little-endian WAV, or FLAC.", kind="byte-order")
    over_limit = Refusal(f"{label} lasts more than the limit of {max_seconds:g} s.", too_long, kind="too-long")
    try:
        if not truncate and file.declares_more(max_seconds + 1):
            raise over_limit
        with DECODING.take(max_seconds * rate * _SAMPLE_BYTES, check_time):
            samples, goes_on = file.read(rate, max_seconds)
    except (av.FFmpegError, OSError, EOFError) as error:
        if isinstance(error, av.InvalidDataError) and file.data[4:8] == b"ftyp":  # An M4A's index comes last.
            raise _cut_short(file.data, label) from None
        problem = f"{label} is {show(value)}, which is not a sound file that can be decoded."
        raise Refusal(problem, f"Send {FORMATS}; playlists, links and paths are never opened.") from None
    if goes_on and not truncate:
        raise over_limit
    if goes_on and warnings is not None:
        warnings.append(f"Cut {label} to its first {max_seconds:g} s.")
    if not samples.size:
        raise Refusal(f"{label} holds no sound that can be decoded.", f"Send a whole {FORMATS} file.")
    peak = np.abs(samples).max()
    if not np.isfinite(peak):
        raise Refusal(f"{label} holds samples that are NaN or infinite.", "Send finite ones, between -1 and 1.")
    if peak > MAX_PEAK:  # Floats on an integer scale.
        samples /= peak
    return samples


def _cut_short(data: bytes, label: str) -> Refusal:
    return Refusal(f"{label} is cut short, at {len(data):,} bytes.", "Send the whole file.", kind="cut-short")


@dataclass
class _SoundFile:
    data: bytes
    label: str
    warnings: list[str] | None
    check_time: Callable[[], None]
    _is_damaged = False

    def declares_more(self, seconds: float) -> bool:
        """Add up the packets without decoding them. A header's duration may be absent, or only an estimate."""
        with _open(io.BytesIO(self.data)) as container:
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
        with _open(io.BytesIO(self.data)) as container:
            track = _default_track(container)
            self._report_other_tracks(container)
            codec = track.codec_context.codec
            padding = CODEC_PADDING
            if codec.lossless or codec.name.startswith("pcm"):
                padding = 0
            samples, goes_on = _resample(self._blocks(track), rate, seconds, padding)
        if self._is_damaged:  # Last, since a cut shows as damage too, and has the better fix.
            refusal = Refusal(
                f"{self.label} has damaged parts.", "Send an intact copy, or re-encode it.", kind="damaged"
            )
            report_loss(self.warnings, f"Skipped parts of {self.label} that are damaged.", refusal)
        return samples, goes_on

    def _report_other_tracks(self, container: Any) -> None:
        """One with no decoder does not count: an iPhone records the same sound again, in a spatial format."""
        count = sum(track.codec_context is not None for track in container.streams.audio)
        if count > 1:
            fix = "Mix them into one, or send each as a file of its own."
            refusal = Refusal(f"{self.label} has {count} audio tracks.", fix, kind="several-tracks")
            report_loss(
                self.warnings, f"Read only the default one of the {count} audio tracks of {self.label}.", refusal
            )

    def _blocks(self, track: Any) -> Iterator[tuple[int, Samples]]:
        """Each block's rate and mono samples. Files that were joined end to end may change format midway."""
        for (rate, _, _), run in itertools.groupby(self._frames(track), _frame_format):
            if not 0 < rate <= MAX_RATE:
                raise Refusal(
                    f"{self.label} claims {rate:,} samples a second.", f"Send a rate of at most {MAX_RATE:,}."
                )
            to_float = av.AudioResampler(format="flt", frame_size=BLOCK)
            mixer = _Mixer()
            for frame in itertools.chain(run, [None]):  # None flushes the last block.
                for block in to_float.resample(frame):
                    yield rate, mixer.mono(block)

    def _frames(self, track: Any) -> Iterator[Any]:
        tally = sound_length.Tally(track)
        for packet in track.container.demux():
            self.check_time()
            tally.add(packet)
            if packet.stream is not track:
                continue
            try:
                yield from track.codec_context.decode(packet)
            except av.FFmpegError:
                if not _is_filler(packet):
                    self._is_damaged = True
        if sound_length.is_cut_short(self.data, tally, _open):
            warning = f"Read what there is of {self.label}, which is cut short."
            report_loss(self.warnings, warning, _cut_short(self.data, self.label))


def _open(file: io.BytesIO) -> Any:
    return av.open(file, "r", options=FFMPEG_OPTIONS, metadata_errors="ignore")


def _default_track(container: Any) -> Any:
    """The one that a player would play: the first that is marked as the default, else the first."""
    tracks = container.streams.audio
    marked = [track for track in tracks if track.disposition & av.stream.Disposition.default]
    candidates = marked or tracks
    if not candidates or candidates[0].codec_context is None:
        raise OSError("no audio stream")
    return candidates[0]


def _is_filler(packet: Any) -> bool:
    """FFmpeg hands on the byte that pads a WAV to an even size, and what trails an MP3, as if they were sound."""
    content = bytes(packet)
    is_padding = len(content) <= _MAX_PADDING and not content.strip(b"\0\r\n")
    return len(content) == 1 or is_padding or content.startswith(_TAGS)


def _frame_format(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


class _Mixer:
    """Averages the channels, after inverting any that opposes those before it, as a miswired microphone's does."""

    def __init__(self) -> None:
        self._inverted: set[int] = set()  # Kept from block to block, since a pause does not show a polarity.

    def mono(self, block: Any) -> Samples:
        channels = block.to_ndarray().reshape(block.samples, -1).T
        mix = channels[0].copy()
        with np.errstate(all="ignore"):  # Samples that are not finite are refused later.
            for index in range(1, len(channels)):
                channel = channels[index]
                if index in self._inverted:
                    channel = -channel
                if _correlation(mix, channel) < OPPOSED:
                    self._inverted ^= {index}
                    channel = -channel
                mix += channel
        return mix / len(channels)


def _correlation(one: Samples, other: Samples) -> float:
    """NaN if either is silent."""
    one, other = one - one.mean(), other - other.mean()
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other)))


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
