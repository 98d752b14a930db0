"""Whether a sound file stops before the length that it states, or inside a packet. FFmpeg reads either without a word.

A recorder that writes to a pipe cannot go back to fill in a length, so only the second check applies to its files.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av

UNKNOWN_SIZE = 2**30  # Writers to a pipe put a size of about 2 or 4 GB in the header.
OGG_HEADER = 27
BLOCK_FRAMING = 32  # Bytes that may follow the last packet of a whole WebM that was streamed.
ROUNDING = 0.1  # Seconds by which a muxer's duration may exceed the packets'.
WALL_CLOCK = 1.0  # The same for a browser's WebM, whose duration a script may have timed.


@dataclass
class Tally:
    """How far a file's packets reach."""

    track: Any
    last: Any = None  # The track's last packet.
    track_seconds: Fraction = Fraction(0)
    file_seconds: Fraction = Fraction(0)  # In any track.
    file_bytes: int = 0

    def add(self, packet: Any) -> None:
        if not packet.size:  # It only flushes the decoder.
            return
        end = ((packet.pts or 0) + (packet.duration or 0)) * packet.stream.time_base
        self.file_seconds = max(self.file_seconds, end)
        self.file_bytes = max(self.file_bytes, packet.pos or 0) + packet.size  # Packets of one block share a position.
        if packet.stream is self.track:
            self.last = packet
            self.track_seconds = max(self.track_seconds, end)


class _ClaimedSize(io.BytesIO):
    """A file that tells FFmpeg another size than it has."""

    def __init__(self, data: bytes, size: int) -> None:
        super().__init__(data)
        self.size = size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            return super().seek(self.size + offset)
        return super().seek(offset, whence)


def is_cut_short(data: bytes, tally: Tally, open_file: Callable[[io.BytesIO], Any]) -> bool:
    """Once every packet is in the `tally`. `open_file` gives a PyAV container."""
    track, last = tally.track, tally.last
    missing = _seconds(track) - tally.track_seconds
    ends_inside_packet = last is not None and last.is_corrupt

    def seconds_if_sized(size: int) -> Fraction:
        with open_file(_ClaimedSize(data, size)) as container:
            return _seconds(container.streams[track.index])

    match track.container.format.name.split(",")[0]:
        case "flac":
            return missing > 0
        case "wav" | "aiff":
            stated = seconds_if_sized(4 * UNKNOWN_SIZE)  # FFmpeg ignores a length that the file is too small for.
            return stated > tally.track_seconds and stated * (track.bit_rate or 0) < 8 * UNKNOWN_SIZE
        case "mp3" if last is not None:
            is_stated = seconds_if_sized(len(data) - 1) == _seconds(track)  # An estimate follows the size.
            # Encoders differ on whether the header's own frame counts.
            return (is_stated and missing > last.duration * track.time_base) or _is_part_of_a_frame(last)
        case "mov":
            return ends_inside_packet or missing > ROUNDING
        case "matroska":
            return _matroska_is_cut(len(data), tally)
        case "ogg":
            return _ends_inside_a_page(data)
        case "w64":
            return ends_inside_packet
        case "caf":
            return ends_inside_packet and bool(track.frames)
    return False


def _seconds(track: Any) -> Fraction:
    return (track.duration or 0) * track.time_base


def _is_part_of_a_frame(packet: Any) -> bool:
    """MP3: each frame states its bit rate, and so its size. A decoder reports that of the first frame that it sees."""
    decoder: Any = av.CodecContext.create(packet.stream.codec_context.name, "r")
    decoder.bit_rate = 0
    try:
        frames = decoder.decode(packet)
    except av.FFmpegError:
        return False
    if not frames or not decoder.bit_rate:
        return False
    return packet.size < frames[0].samples * decoder.bit_rate // (8 * frames[0].sample_rate)


def _matroska_is_cut(size: int, tally: Tally) -> bool:
    has_unread_bytes = size - tally.file_bytes > BLOCK_FRAMING  # Part of a block, or an index.
    duration = tally.track.container.duration
    if not duration:  # Streamed, so there is no index.
        return has_unread_bytes
    missing = duration / av.time_base - tally.file_seconds
    return missing > (ROUNDING if has_unread_bytes else WALL_CLOCK)


def _ends_inside_a_page(data: bytes) -> bool:
    """Ogg states no length, and FFmpeg drops half a page unseen. A page's header ends with its segments' sizes."""
    table = data.rindex(b"OggS") + OGG_HEADER
    if table > len(data):
        return True
    count = data[table - 1]
    return table + count + sum(data[table : table + count]) > len(data)
