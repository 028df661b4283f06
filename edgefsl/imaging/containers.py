"""Detecting a video file whose end is cut off or damaged, from its container's structure."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_EBML_SIGNATURE, _MATROSKA_SEGMENT_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MATROSKA_CLUSTER_ID = b"\x1f\x43\xb6\x75"
_MAX_PAYLOAD_BYTES = 65_536


def is_avi(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(12)[8:] == b"AVI "


def is_truncated(path: Path) -> bool:
    """Return whether an MP4, MOV, AVI or Matroska file is shorter than it declares. False for other containers."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(256)
        if header.startswith(b"RIFF"):
            return 8 + int.from_bytes(header[4:8], "little") > file_size
        if header.startswith(_EBML_SIGNATURE):
            return _read_matroska_size(header) > file_size
        return header[4:8] == b"ftyp" and any(end > file_size for _, end in _find_mp4_boxes(file, (0, file_size), b""))


def _read_matroska_size(header: bytes) -> int:
    """Return the end offset of the segment, or 0 if its size is unknown or not in the usual 8-byte form."""
    offset = header.find(_MATROSKA_SEGMENT_ID + b"\x01") + 5
    size_field = header[offset : offset + 7]
    return 0 if offset < 5 or size_field == b"\xff" * 7 else offset + 7 + int.from_bytes(size_field, "big")


def has_broken_matroska_structure(path: Path) -> bool:
    """Return whether an element header is invalid in a Matroska file's segment or last cluster."""
    with path.open("rb") as file:
        header = file.read(256)
        segment_end = _read_matroska_size(header) if header.startswith(_EBML_SIGNATURE) else 0
        if not segment_end:
            return False
        try:
            elements = _read_ebml_elements(file, header.find(_MATROSKA_SEGMENT_ID + b"\x01") + 12, segment_end)
            clusters = [(start, end) for element_id, start, end in elements if element_id == _MATROSKA_CLUSTER_ID]
            for start, end in clusters[-1:]:
                list(_read_ebml_elements(file, start, end))
        except ValueError:
            return True
    return False


def _read_ebml_elements(file: BinaryIO, offset: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the ID and the payload's start and end offsets of each element. Raise ValueError at an invalid header."""
    while offset < end:
        file.seek(offset)
        header = file.read(12).ljust(12, b"\0")
        id_length = 9 - header[0].bit_length()  # the leading zeros of a field encode its length
        size_length = 9 - header[id_length].bit_length()
        size_mask = (1 << 7 * size_length) - 1
        size = int.from_bytes(header[id_length : id_length + size_length], "big") & size_mask
        start = offset + id_length + size_length
        is_size_unknown = size == size_mask
        if id_length > 4 or size_length > 8 or (start + size > end and not is_size_unknown):
            raise ValueError(f"invalid EBML element header at offset {offset}")
        offset = start if is_size_unknown else start + size  # children then follow as if they were siblings
        yield header[:id_length], start, offset


def read_mp4_video_duration(path: Path) -> float | None:
    """Return the seconds that the first video track of an MP4 or MOV file declares, after its edit list, or None."""
    with path.open("rb") as file:
        if file.read(8)[4:] != b"ftyp":
            return None
        for movie in _find_mp4_boxes(file, (0, path.stat().st_size), b"moov"):
            for track in _find_mp4_boxes(file, movie, b"trak"):
                if _read_mp4_payload(file, track, b"mdia", b"hdlr")[8:12] != b"vide":
                    continue
                timescale, _ = _parse_mp4_timing(_read_mp4_payload(file, movie, b"mvhd"))
                edit_list = _read_mp4_payload(file, track, b"edts", b"elst")
                if not edit_list:
                    timescale, duration = _parse_mp4_timing(_read_mp4_payload(file, track, b"mdia", b"mdhd"))
                else:
                    duration = _sum_mp4_edits(edit_list)
                return duration / timescale if timescale else None
    return None


def _find_mp4_boxes(file: BinaryIO, span: tuple[int, int], box_type: bytes) -> Iterator[tuple[int, int]]:
    """Yield the payload's start and end offsets of each box of `box_type` (b"" for any) within `span`."""
    offset, end = span
    while offset + 8 <= end:
        file.seek(offset)
        header = file.read(16)
        box_size, header_size = int.from_bytes(header[:4], "big"), 8
        if box_size == 1:  # a 64-bit size follows the type
            box_size, header_size = int.from_bytes(header[8:], "big"), 16
        if box_size < header_size or not header[4:8].isalnum():
            return
        if box_type in (b"", header[4:8]):
            yield offset + header_size, offset + box_size
        offset += box_size


def _read_mp4_payload(file: BinaryIO, span: tuple[int, int], *box_types: bytes) -> bytes:
    """Return the payload of the small box at the path `box_types` within `span`, or b"" if there is none."""
    for box_type in box_types:
        span = next(_find_mp4_boxes(file, span, box_type), (0, 0))
    file.seek(span[0])
    return file.read(min(span[1] - span[0], _MAX_PAYLOAD_BYTES))


def _parse_mp4_timing(payload: bytes) -> tuple[int, int]:
    """Return the timescale and the duration in an mvhd or mdhd box. Version 1 has 64-bit times."""
    offset, width = (20, 8) if payload[:1] == b"\x01" else (12, 4)
    timescale, duration = payload[offset : offset + 4], payload[offset + 4 : offset + 4 + width]
    return int.from_bytes(timescale, "big"), int.from_bytes(duration, "big")


def _sum_mp4_edits(payload: bytes) -> int:
    """Return the total duration in an elst box, without the empty edits, whose media time is -1."""
    width = 8 if payload[:1] == b"\x01" else 4
    entries = (payload[offset : offset + 2 * width] for offset in range(8, len(payload), 2 * width + 4))
    return sum(int.from_bytes(entry[:width], "big") for entry in entries if entry[width:] != b"\xff" * width)
