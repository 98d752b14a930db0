"""Whether a sound file stops before its own structure says that it should. FFmpeg reads such a file without a word.

A recorder that writes to a stream cannot go back to fill in a length. Its files count as whole, unless they stop
inside a packet.
"""

import re
import struct
from dataclasses import dataclass
from typing import Any, Literal

import av

UNKNOWN_SIZE = 0x7F00_0000  # Writers to a pipe put a size of about 2 or 4 GB in the header.
MAX_CHUNKS = 10_000  # Before the one that matters. More would cost time, and real files have far fewer.
OGG_HEADER = 27
MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
MAX_MP3_FRAME = 1441
XING_FRAMES = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](....)", re.DOTALL)
BLOCK_FRAMING = 32  # Bytes that may follow the last packet of a whole WebM that was streamed.
MP4_BOXES = (b"moov", b"moof", b"mdat")  # Those that the sound needs.


@dataclass
class Tally:
    """What a track's packets add up to."""

    packets: int = 0
    ticks: int = 0
    first: Any = None
    last: Any = None
    reached: int = 0  # The byte at which the last packet of any track ends.

    def pass_over(self, packet: Any) -> None:
        self.reached = max(self.reached, packet.pos or 0) + packet.size  # Packets of one block share a position.

    def add(self, packet: Any) -> None:
        if not packet.size:  # It only flushes the decoder.
            return
        if self.first is None:
            self.first = packet
        self.last = packet
        self.packets += 1
        self.ticks += packet.duration or 0


def is_cut_short(data: bytes, track: Any, tally: Tally) -> bool:
    """Once every packet of `track` is in the `tally`."""
    container = track.container.format.name
    if container == "flac":
        return tally.ticks < (track.duration or 0)
    if container == "mp3" and tally.packets:
        # Encoders differ on whether the header's own frame counts.
        return tally.packets + 1 < _stated_frames(data, tally.first) or _is_part_of_a_frame(tally.last)
    if container == "matroska,webm" and not track.container.duration:  # Streamed, so no index follows the packets.
        return len(data) - tally.reached > BLOCK_FRAMING
    if container == "w64" or (container == "caf" and track.frames):
        return bool(tally.packets) and tally.last.is_corrupt
    return lacks_bytes(data)


def lacks_bytes(data: bytes) -> bool:
    """For the formats that state their sizes in bytes, which PyAV does not pass on."""
    try:
        return _stated_size(data) > len(data)
    except (struct.error, IndexError):  # It stops inside a header.
        return True


def _stated_frames(data: bytes, first_packet: Any) -> int:
    """MP3: the count in its Xing header. FFmpeg's duration will not do, since it may be an estimate."""
    end = first_packet.pos or 0
    header = XING_FRAMES.search(data, max(0, end - MAX_MP3_FRAME), end)
    if header is None:
        return 0
    return int.from_bytes(header[1], "big")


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


def _stated_size(data: bytes) -> int:
    """The least that the whole file takes, or 0 if it does not say."""
    magic = data[:4]
    if magic == b"RIFF":
        return _chunk_end(data, b"data", "little")
    if magic == b"RIFX":
        return _chunk_end(data, b"data", "big")
    if magic == b"RF64":
        (size,) = struct.unpack_from("<q", data, 20)  # 0 or -1 from a pipe.
        return size
    if magic == b"FORM":
        return _chunk_end(data, b"SSND", "big")
    if magic == b"OggS":
        return _last_page_end(data)
    if magic == b"\x1a\x45\xdf\xa3":
        return _segment_end(data)
    if data[4:8] == b"ftyp":
        return _last_box_end(data)
    return 0


def _chunk_end(data: bytes, name: bytes, order: Literal["little", "big"]) -> int:
    """WAV and AIFF: where the chunk of samples ends."""
    start = 12
    for _ in range(MAX_CHUNKS):
        size = int.from_bytes(data[start + 4 : start + 8], order)
        if start >= len(data) or size >= UNKNOWN_SIZE:
            break
        if data.startswith(name, start):
            return start + 8 + size
        start += 8 + size + size % 2
    return 0


def _last_page_end(data: bytes) -> int:
    """Ogg: a page's header ends with a count of segments, which the size of each follows."""
    table = data.rindex(b"OggS") + OGG_HEADER
    count = data[table - 1]
    return table + count + sum(data[table : table + count])


def _segment_end(data: bytes) -> int:
    """WebM and Matroska: the leading zeros of a size give its width, and all ones mean that it is unknown."""
    found = data.find(MATROSKA_SEGMENT, 0, 1024)
    if found < 0:
        return 0
    start = found + len(MATROSKA_SEGMENT)
    width = 9 - data[start].bit_length()
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(data[start : start + width], "big") & unknown
    if size == unknown:
        return 0
    return start + width + size


def _last_box_end(data: bytes) -> int:
    """MP4 and M4A: a row of boxes, each of which starts with its size and a name."""
    start = end = 0
    for _ in range(MAX_CHUNKS):
        if start + 8 > len(data):
            break
        size, name = struct.unpack_from(">I4s", data, start)
        if size == 1:
            (size,) = struct.unpack_from(">Q", data, start + 8)
        if size == 0:  # It runs to the end, wherever that is.
            break
        start += size
        if name in MP4_BOXES:
            end = start
    return end
