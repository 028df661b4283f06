"""Splitting a Motion JPEG byte stream into images.

It follows JPEG markers and ignores multipart headers, since cameras misstate both boundary and Content-Length.
"""

import re
from collections.abc import Iterable, Iterator

MAX_IMAGE_BYTES = 64_000_000
START_OF_IMAGE = b"\xff\xd8\xff"
_END_OR_NEXT_START = re.compile(b"\xff\xd9|" + START_OF_IMAGE)
_START_OF_SCAN = 0xDA
_CONTENT_TYPE_HEADER = re.compile(rb"content-type:", re.IGNORECASE)


def split_jpegs(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each JPEG as soon as it is complete, and b"" for each multipart part that holds none."""
    buffer, search_offset = bytearray(), 0
    for chunk in chunks:
        buffer += chunk
        while (start := buffer.find(START_OF_IMAGE)) >= 0 and (scan_offset := _find_scan(buffer, start)) is not None:
            marker = _END_OR_NEXT_START.search(buffer, max(scan_offset, search_offset))
            if marker is None:
                search_offset = len(buffer) - len(START_OF_IMAGE)
                break
            end = marker.start() if marker[0] == START_OF_IMAGE else marker.end()
            yield from [b""] * (len(_CONTENT_TYPE_HEADER.findall(buffer[:start])) - 1)
            yield bytes(buffer[start:end])
            buffer, search_offset = buffer[end:], 0
        if len(buffer) > MAX_IMAGE_BYTES:
            buffer, search_offset = bytearray(), 0
            yield b""


def _find_scan(buffer: bytearray, start: int) -> int | None:
    """Return the offset after the header segments, which may embed a thumbnail. None if they are incomplete."""
    offset = start + 2
    while offset + 4 <= len(buffer):
        if buffer[offset] != 0xFF or buffer[offset + 1] in (_START_OF_SCAN, 0xFF):
            return offset
        offset += 2 + int.from_bytes(buffer[offset + 2 : offset + 4], "big")
    return None
