"""Serializing one MPEG-4 Part 2 video track as fragmented MP4 (ISO/IEC 14496-12 and 14496-14).

The header holds no sample index, and each fragment is self-contained, so every prefix of the file that ends on a
fragment boundary is a valid file.
"""

import re
import struct

TICKS_PER_SECOND = 90_000

_TRACK_ID = 1
_MAX_SAMPLE_TICKS = 2**31 - 1
_IDENTITY_MATRIX = struct.pack(">9I", 0x10000, 0, 0, 0, 0x10000, 0, 0, 0, 0x40000000)
_UNDETERMINED_LANGUAGE = 0x55C4
_VOP_START_CODE = b"\x00\x00\x01\xb6"
_GOV_OR_VOP_START_CODE = re.compile(b"\x00\x00\x01[\xb3\xb6]")
_SYNC_SAMPLE_FLAGS, _DEPENDENT_SAMPLE_FLAGS = 0x02000000, 0x01010000
_TRACK_ENABLED_IN_MOVIE = 0x3
_DEFAULT_BASE_IS_MOOF = 0x20000
_RUN_FIELDS = 0x701  # data offset; sample duration, size and flags


def serialize_header(size: tuple[int, int], first_packet: bytes) -> bytes:
    """Return the `ftyp` and `moov` boxes for frames of `size` (width, height), configured from `first_packet`."""
    width, height = size
    sample_table = _pack_box(
        b"stbl",
        _pack_full_box(b"stsd", struct.pack(">I", 1), _pack_sample_entry(size, first_packet)),
        _pack_full_box(b"stts", bytes(4)),
        _pack_full_box(b"stsc", bytes(4)),
        _pack_full_box(b"stsz", bytes(8)),
        _pack_full_box(b"stco", bytes(4)),
    )
    data_reference = _pack_full_box(b"dref", struct.pack(">I", 1), _pack_full_box(b"url ", flags=1))
    media = _pack_box(
        b"mdia",
        _pack_full_box(b"mdhd", struct.pack(">8xI4xH2x", TICKS_PER_SECOND, _UNDETERMINED_LANGUAGE)),
        _pack_full_box(b"hdlr", struct.pack(">4x4s13x", b"vide")),
        _pack_box(
            b"minf", _pack_full_box(b"vmhd", bytes(8), flags=1), _pack_box(b"dinf", data_reference), sample_table
        ),
    )
    track_header = struct.pack(">8xI24x36sII", _TRACK_ID, _IDENTITY_MATRIX, width << 16, height << 16)
    movie_header = struct.pack(">8xI4xIH10x36s24xI", TICKS_PER_SECOND, 0x10000, 0x100, _IDENTITY_MATRIX, _TRACK_ID + 1)
    return _pack_box(b"ftyp", b"iso5", bytes(4), b"iso5iso6mp41") + _pack_box(
        b"moov",
        _pack_full_box(b"mvhd", movie_header),
        _pack_box(b"trak", _pack_full_box(b"tkhd", track_header, flags=_TRACK_ENABLED_IN_MOVIE), media),
        _pack_box(b"mvex", _pack_full_box(b"trex", struct.pack(">II12x", _TRACK_ID, 1))),
    )


def serialize_fragment(sequence_number: int, packet: bytes, start_tick: int, end_tick: int) -> bytes:
    """Return the `moof` and `mdat` boxes of one encoded frame. `sequence_number` counts from 1."""
    is_key_frame = packet[packet.index(_VOP_START_CODE) + len(_VOP_START_CODE)] >> 6 == 0
    sample_flags = _SYNC_SAMPLE_FLAGS if is_key_frame else _DEPENDENT_SAMPLE_FLAGS
    duration = min(end_tick - start_tick, _MAX_SAMPLE_TICKS)

    def pack_moof(data_offset: int) -> bytes:
        sample_run = struct.pack(">5I", 1, data_offset, duration, len(packet), sample_flags)
        track_fragment = _pack_box(
            b"traf",
            _pack_full_box(b"tfhd", struct.pack(">I", _TRACK_ID), flags=_DEFAULT_BASE_IS_MOOF),
            _pack_full_box(b"tfdt", struct.pack(">Q", start_tick), version=1),
            _pack_full_box(b"trun", sample_run, flags=_RUN_FIELDS),
        )
        return _pack_box(b"moof", _pack_full_box(b"mfhd", struct.pack(">I", sequence_number)), track_fragment)

    return pack_moof(len(pack_moof(0)) + len(_pack_box(b"mdat"))) + _pack_box(b"mdat", packet)


def _pack_sample_entry(size: tuple[int, int], first_packet: bytes) -> bytes:
    decoder_config = _pack_descriptor(
        0x04,
        struct.pack(">BB11x", 0x20, 0x11),  # object type: MPEG-4 Visual; stream type: visual
        _pack_descriptor(0x05, _GOV_OR_VOP_START_CODE.split(first_packet, maxsplit=1)[0]),
    )
    stream = _pack_descriptor(0x03, struct.pack(">Hx", _TRACK_ID), decoder_config, _pack_descriptor(0x06, b"\x02"))
    # data reference index, width, height, 72 dpi twice, frames per sample, bit depth, no color table
    fields = struct.pack(">6xH16xHHII4xH32xHh", 1, *size, 72 << 16, 72 << 16, 1, 24, -1)
    return _pack_box(b"mp4v", fields, _pack_full_box(b"esds", stream))


def _pack_descriptor(tag: int, *parts: bytes) -> bytes:
    payload = b"".join(parts)
    return bytes([tag, 0x80 | len(payload) >> 7, len(payload) & 0x7F]) + payload  # 7 length bits per byte


def _pack_full_box(box_type: bytes, *parts: bytes, version: int = 0, flags: int = 0) -> bytes:
    return _pack_box(box_type, struct.pack(">I", version << 24 | flags), *parts)


def _pack_box(box_type: bytes, *parts: bytes) -> bytes:
    payload = b"".join(parts)
    return struct.pack(">I4s", 8 + len(payload), box_type) + payload
