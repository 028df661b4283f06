"""Scaling 16-bit samples to 8 bits. Cameras often store 10, 12 or 14 significant bits in them, unscaled."""

import functools
import logging
import struct
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin

from edgefsl.errors import InputError

_MAX_UINT16 = 65535
# Samples from this value up can only be 16-bit data. runtime/frames.cpp refuses an image that has none.
_MIN_FULL_RANGE_SAMPLE = 1 << 14
# For each bit depth that can be inferred, the fraction of its range that the maximum sample must reach. The 10- and
# 12-bit ranges are black when read as 16 bits, so they always apply. The 14-bit range is a plausible dark exposure.
_MIN_FILL_BY_BIT_DEPTH = {8: 0.75, 10: 0.0, 12: 0.0, 14: 0.75}
_UNAMBIGUOUS_FILL = 0.9  # with a maximum this near the top of the range, no warning is logged
_TIFF_MAX_SAMPLE_VALUE = 281

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _DeclaredDepth:
    bit_depth: int
    may_be_scaled: bool = False  # PNG's sBIT: the samples should fill the 16-bit range, but some writers do not scale


def load_as_8_bit(image: Image.Image, source_name: str) -> Image.Image:
    """Load `image`, and return it with 8-bit samples. A warning about an ambiguous bit depth names `source_name`."""
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed black and white. Save the image with 8 or 16 bits.")
    is_gray = image.mode.startswith("I")
    encoded = _read_encoded_bytes(image) if is_gray or _has_16_bit_color(image) else b""
    declared = _get_declared_depth(image, encoded) if is_gray or encoded else None
    image.load()
    if is_gray:
        samples = np.asarray(image)
        if samples.min(initial=0) < 0 or samples.max(initial=0) > _MAX_UINT16:
            raise InputError(
                f"expected integer samples from 0 to {_MAX_UINT16}, got {samples.min()} to {samples.max()}. "
                "Save the image with 8 or 16 unsigned bits."
            )
        samples = samples.astype(np.uint16, copy=False)  # native byte order
        return Image.fromarray(_scale_samples(samples, _select_bit_depth(samples, declared, source_name)))
    if not encoded or (high_bytes := np.asarray(image)[..., :3]).max() >= _MIN_FULL_RANGE_SAMPLE >> 8:
        return image
    samples = _decode_color_samples(encoded, high_bytes)
    bit_depth = _select_bit_depth(samples[..., :3], declared, source_name)
    channels = [_scale_samples(samples[..., index], bit_depth) for index in (2, 1, 0)]
    if image.mode == "RGBA" and samples.shape[2] == 4:
        alpha = samples[..., 3]
        channels.append(_scale_samples(alpha, 16 if int(alpha.max()) >> bit_depth else bit_depth))
    return Image.fromarray(np.dstack(channels))


def _scale_samples(samples: np.ndarray, bit_depth: int) -> np.ndarray:
    return cv2.convertScaleAbs(samples, alpha=255 / (2**bit_depth - 1))


def _select_bit_depth(samples: np.ndarray, declared: _DeclaredDepth | None, source_name: str) -> int:
    """Return the number of significant bits of the uint16 `samples`."""
    max_sample = int(samples.max(initial=0))
    if max_sample >= _MIN_FULL_RANGE_SAMPLE:
        return 16
    subsample = samples[::3, ::3]
    if declared is not None:
        step = 1 << (16 - declared.bit_depth)
        if declared.may_be_scaled and (max_sample >> declared.bit_depth or (subsample % step <= 1).all()):
            return 16  # scaling leaves the low bits of a dark sample at 0, or by rounding at 1
        if not max_sample >> declared.bit_depth:
            return declared.bit_depth
    if not (subsample % 257).any() or not (subsample % 256).any():  # 8-bit data, scaled to the full range
        return 16
    min_bit_depth = next(bit_depth for bit_depth in _MIN_FILL_BY_BIT_DEPTH if not max_sample >> bit_depth)
    fill = max_sample / (2**min_bit_depth - 1)
    bit_depth = min_bit_depth if fill >= _MIN_FILL_BY_BIT_DEPTH[min_bit_depth] else 16
    if fill < _UNAMBIGUOUS_FILL:
        _warn_ambiguous_depth(source_name, min_bit_depth, bit_depth)
    return bit_depth


@functools.lru_cache(maxsize=64)  # once for a camera, not for each of its frames
def _warn_ambiguous_depth(source_name: str, min_bit_depth: int, bit_depth: int) -> None:
    log.warning(
        "%s: its 16-bit samples use only %d bits and it declares no bit depth, so it may be %d-bit data or a dark "
        "image with more bits. It was read as %d-bit. To fix the scale, save it with 8 bits, or declare the depth "
        "(PNG sBIT, TIFF MaxSampleValue or PNM maxval).",
        source_name,
        min_bit_depth,
        min_bit_depth,
        bit_depth,
    )


def _has_16_bit_color(image: Image.Image) -> bool:
    """Return whether `image` is not yet loaded, and Pillow will keep only the high byte of its color samples."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tell() == 0 and 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return (image.format == "PNG" and ";16" in str(image.tile[0].args)) or _get_pnm_maxval(image) == _MAX_UINT16


def _get_pnm_maxval(image: Image.Image) -> int | None:
    """Return the maxval of a PNM image that Pillow will rescale while loading, and None for any other image."""
    if image.format != "PPM" or not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return None
    decoder_arguments = image.tile[0].args
    return decoder_arguments[-1] if isinstance(decoder_arguments, tuple) else None


def _read_encoded_bytes(image: Image.Image) -> bytes:
    if not isinstance(image, ImageFile.ImageFile) or image.fp is None:
        return b""
    image.fp.seek(0)
    return image.fp.read()


def _get_declared_depth(image: Image.Image, encoded: bytes) -> _DeclaredDepth | None:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if 12 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ()):
            return _DeclaredDepth(12)
        max_value = int(np.max(image.tag_v2.get(_TIFF_MAX_SAMPLE_VALUE, 0)))
        # A value other than 2^n - 1 is a statistic of the pixels, not a white level.
        return _DeclaredDepth(max_value.bit_length()) if max_value in {2**n - 1 for n in range(8, 17)} else None
    if image.format == "PNG":
        bit_depth = _read_png_significant_bits(encoded)
        return _DeclaredDepth(bit_depth, may_be_scaled=True) if 1 <= bit_depth <= 16 else None
    return None if _get_pnm_maxval(image) in (None, _MAX_UINT16) else _DeclaredDepth(16)


def _read_png_significant_bits(encoded: bytes) -> int:
    """Return the first channel's value in the sBIT chunk, or 0 if there is none."""
    offset = 8
    while offset + 9 <= len(encoded):
        length, chunk_type, first_byte = struct.unpack_from(">I4sB", encoded, offset)
        if chunk_type == b"sBIT":
            return first_byte
        offset += length + 12  # the length, type and CRC fields take 4 bytes each
    return 0


def _decode_color_samples(encoded: bytes, high_bytes: np.ndarray) -> np.ndarray:
    """Decode to uint16 BGR or BGRA with OpenCV, and verify the result against Pillow's RGB `high_bytes`."""
    samples = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    if (
        samples is None
        or samples.dtype != np.uint16
        or samples[..., :3].shape != high_bytes.shape
        or cv2.absdiff((samples[..., 2::-1] // 256).astype(np.uint8), high_bytes).max() > 1
    ):
        raise InputError(
            "its 16-bit color samples use at most 14 bits, in a layout that OpenCV does not decode, such as a planar "
            "TIFF. Save it with 8 bits, or as PNG."
        )
    return samples
