"""Tells a JPEG that lacks only its end marker from one that is cut short.

Pillow refuses both. Given the marker it accepts both, and paints what is missing grey.
"""

import re
from collections.abc import Callable

END_MARKER = b"\xff\xd9"
START_OF_SCAN = b"\xff\xda"
SCAN_HEADER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")
COEFFICIENTS = 64
MAX_SCANS = 1000
# It follows each of the eight restart markers too, since a decoder that waits for one skips all before it.
NOISE = bytes(index * 151 % 255 for index in range(1, 256))
FILLER = NOISE + b"".join(bytes([0xFF, marker]) + NOISE for marker in range(0xD0, 0xD8))


def completed(data: bytes, header_size: int, channels: int, digest: Callable[[bytes], bytes]) -> bytes | None:
    """The file with its end marker, or None if it lacks more. `digest` decodes a file and sums up its pixels."""
    body = data.rstrip(b"\xff")  # Half a marker.
    first_scan = body.rfind(START_OF_SCAN, 0, header_size)  # Those before it belong to thumbnails.
    if _finished_coefficients(body, first_scan) < COEFFICIENTS * channels:
        return None
    # A decoder that has all of the picture passes over whatever follows. One that does not, paints it.
    if digest(body + END_MARKER) != digest(body + FILLER + END_MARKER):
        return None
    return body + END_MARKER


def _finished_coefficients(body: bytes, start: int) -> int:
    """A progressive file may stop between two scans. Count the coefficients whose last bit has a scan."""
    total = 0
    for count, header in enumerate(SCAN_HEADER.finditer(body, start)):
        channels = ord(header[1])
        at = header.end() + 2 * channels
        if count == MAX_SCANS or at + 3 > len(body):
            break
        first, last, bits = body[at : at + 3]
        if bits & 0x0F == 0:
            total += channels * (last - first + 1)
    return total
