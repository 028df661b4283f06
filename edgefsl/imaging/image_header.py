"""Opening an image file without decoding its pixels, under this package's pixel limit in place of Pillow's.

`Image.open` would need lasting, process-wide changes: a higher Image.MAX_IMAGE_PIXELS and a registered HEIF opener.
"""

import io
import math
import os
import struct
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import IO

from PIL import Image, TiffImagePlugin
from pillow_heif import HeifImageFile

from edgefsl.errors import InputError

MAX_PIXELS = 250_000_000
# An allowlist, since Pillow would pass a PostScript file to Ghostscript. HEIF is tried after these.
_FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000"]
_FORMATS += ["AVIF"] if find_spec("PIL.AvifImagePlugin") else []
_PLUGIN_REJECTIONS = (SyntaxError, IndexError, TypeError, struct.error)  # how Pillow's plugins reject a file
_JPEG_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)  # start of frame: baseline, extended, progressive
_PIXEL_LIMIT_LOCK = threading.Lock()


def read_header(file: IO[bytes]) -> Image.Image:
    """Return the image in `file`, not yet loaded. Raise InputError if it exceeds MAX_PIXELS."""
    if not file.seekable():
        file = io.BytesIO(file.read())
    pixel_count = 0
    with suppress(*_PLUGIN_REJECTIONS, KeyError):  # the plugin then reports the damage
        pixel_count = _count_pixels(file)
    _check_pixel_count(pixel_count)
    with _PIXEL_LIMIT_LOCK:
        host_limit = Image.MAX_IMAGE_PIXELS
        if pixel_count > (host_limit or math.inf):
            # The plugin enforces the limit itself and has no parameter for it, so it is raised for this one header.
            Image.MAX_IMAGE_PIXELS = MAX_PIXELS
            try:
                image = _open_with_plugin(file)
                if isinstance(image, TiffImagePlugin.TiffImageFile) and "load_prepare" in vars(type(image)):
                    image.load_prepare()  # Pillow 12 and earlier override it to check a TIFF
                return image
            finally:
                Image.MAX_IMAGE_PIXELS = host_limit
    image = _open_with_plugin(file)
    _check_pixel_count(image.width * image.height)
    return image


def _check_pixel_count(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise InputError(f"it has over {MAX_PIXELS // 10**6} megapixels. Save a smaller copy.")


def _open_with_plugin(file: IO[bytes]) -> Image.Image:
    file.seek(0)
    prefix = file.read(16)
    Image.preinit()
    for format_name in _FORMATS:
        if format_name not in Image.OPEN:
            Image.init()
        factory, accepts_prefix = Image.OPEN[format_name]
        with suppress(*_PLUGIN_REJECTIONS):
            if accepts_prefix and accepts_prefix(prefix) is True:
                file.seek(0)
                return factory(file, "")
    if prefix[4:8] == b"ftyp":
        file.seek(0)
        return HeifImageFile(file)
    raise Image.UnidentifiedImageError


def _count_pixels(file: IO[bytes]) -> int:
    """Return width * height for the formats whose plugins enforce Pillow's limit, and 0 for the others."""
    prefix = file.read(32)
    if prefix.startswith(b"\xff\xd8"):
        return _count_jpeg_pixels(file)
    if prefix.startswith(b"GIF8"):
        return math.prod(struct.unpack_from("<HH", prefix, 6))
    if prefix[8:12] == b"WEBP":
        return _count_webp_pixels(prefix)
    if prefix.startswith(tuple(TiffImagePlugin.PREFIXES)):
        is_bigtiff = prefix[2] == 43
        tags = TiffImagePlugin.ImageFileDirectory_v2(prefix[: 16 if is_bigtiff else 8])
        file.seek(tags.next)
        tags.load(file)
        return int(tags[TiffImagePlugin.IMAGEWIDTH]) * int(tags[TiffImagePlugin.IMAGELENGTH])
    return 0


def _count_jpeg_pixels(file: IO[bytes]) -> int:
    file.seek(2)
    while len(segment := file.read(9)) == 9 and segment[0] == 0xFF:
        marker, length, _, height, width = struct.unpack(">HHBHH", segment)
        if marker in _JPEG_FRAME_MARKERS:
            return width * height
        file.seek(2 + length - len(segment), os.SEEK_CUR)
    return 0


def _count_webp_pixels(prefix: bytes) -> int:
    chunk_type = prefix[12:16]
    if chunk_type == b"VP8X":  # extended: 24 bits each for width - 1 and height - 1
        return (int.from_bytes(prefix[24:27], "little") + 1) * (int.from_bytes(prefix[27:30], "little") + 1)
    if chunk_type == b"VP8L":  # lossless: 14 bits each for width - 1 and height - 1
        size_bits = int.from_bytes(prefix[21:25], "little")
        return ((size_bits & 0x3FFF) + 1) * ((size_bits >> 14 & 0x3FFF) + 1)
    return math.prod(side & 0x3FFF for side in struct.unpack_from("<HH", prefix, 26))  # lossy
