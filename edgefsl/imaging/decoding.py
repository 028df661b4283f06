"""Finding image files, and decoding them to upright sRGB arrays in OpenCV's BGR order."""

import functools
import io
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms

from edgefsl.errors import InputError
from edgefsl.imaging.bit_depth import load_as_8_bit
from edgefsl.imaging.image_header import MAX_PIXELS as MAX_PIXELS
from edgefsl.imaging.image_header import read_header

# Up to this pixel count an image is always decoded at full resolution, so a file and its array give the same scores.
MAX_FULL_RESOLUTION_PIXELS = 65_000_000
_MIN_REDUCED_SIDE = 2048  # pixels; above every caller's `min_side`, so that all callers get the same reduced image
_SERIAL_DECODE_PIXELS = 30_000_000  # concurrent decodes of larger images would exhaust a small device's memory
_SERIAL_DECODE_LOCK = threading.Lock()
_STRIP_PIXELS = 250_000
IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .hif .jfif .jp2 .jpe .jpeg .jpg .pgm .png .pnm .ppm .tif .tiff .webp".split()
)
_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: str | os.PathLike[str], min_side: int | None = None) -> np.ndarray:
    """Decode an image file. With `min_side`, one above MAX_FULL_RESOLUTION_PIXELS is reduced, to no less than that."""
    with _open_image(path) as image:
        if reduced_side := _get_reduced_side(image, min_side):
            image.draft(None, (reduced_side, reduced_side))  # JPEG can decode at 1/2, 1/4 or 1/8 scale
        with _SERIAL_DECODE_LOCK if image.width * image.height > _SERIAL_DECODE_PIXELS else nullcontext():
            return convert_pil_image(image, min_side, os.fspath(path))


def read_orientation(path: str | os.PathLike[str]) -> tuple[tuple[int, int], int]:
    """Return an image file's (width, height) as stored, and the EXIF orientation, 1 to 8, that `read_image` applies."""
    with _open_image(path) as image:
        if image.format == "TIFF":  # Pillow reports the upright size, and rotates the pixels itself
            return image.size, 1
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return image.size, orientation if orientation in _TRANSPOSE_BY_EXIF_ORIENTATION else 1


def _get_reduced_side(image: Image.Image, min_side: int | None) -> int | None:
    if min_side and image.width * image.height > MAX_FULL_RESOLUTION_PIXELS:
        return max(min_side, _MIN_REDUCED_SIDE)
    return None


def convert_pil_image(image: Image.Image, min_side: int | None = None, source_name: str = "image") -> np.ndarray:
    """Return BGR uint8 (height, width, 3): upright, in sRGB, and composited over white. Warnings name `source_name`."""
    original, icc_profile = image, image.info.get("icc_profile")
    image = load_as_8_bit(original, source_name)
    # Read after loading, which applies a TIFF's orientation and removes the tag.
    transpose = _TRANSPOSE_BY_EXIF_ORIENTATION.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if (reduced_side := _get_reduced_side(image, min_side)) and min(image.size) >= 2 * reduced_side:
        image = image.reduce(min(image.size) // reduced_side)
    if transpose is not None:
        image = image.transpose(transpose)
    return _convert_to_bgr(image, _build_srgb_transform(icc_profile, image.mode) if icc_profile else None)


def _convert_to_bgr(image: Image.Image, srgb_transform: ImageCms.ImageCmsTransform | None) -> np.ndarray:
    """Convert strip by strip, which stays in the CPU cache and avoids full-size intermediate copies."""
    bgr = np.empty((image.height, image.width, 3), np.uint8)
    strip_height = 1 + _STRIP_PIXELS // (image.width + 1)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        if srgb_transform:
            strip = srgb_transform.apply(strip)
        rgb = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
        cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR, dst=bgr[top : top + strip_height])
    return bgr


def find_images(directory: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files with `suffixes` under `directory`, recursively and sorted. Skip hidden and system entries."""
    paths: list[Path] = []
    for entry in _list_entries(directory):
        if not entry.is_dir():
            if entry.suffix.lower() in suffixes:
                paths.append(entry)
        elif not any(entry.samefile(parent) for parent in entry.parents):  # a symbolic link cycle
            paths += find_images(entry, suffixes)
    return paths


def find_images_by_class(directory: Path) -> dict[str, list[Path]]:
    """Return the image paths of each subdirectory that has any, keyed by the subdirectory's name."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Give one that has a subdirectory of images for each class.")
    paths_by_class = {entry.name: find_images(entry) for entry in _list_entries(directory) if entry.is_dir()}
    if not any(paths_by_class.values()):
        raise InputError(f"{directory} has no subfolder with photos in it. Give each class its own subdirectory.")
    return {name: paths for name, paths in paths_by_class.items() if paths}


def _list_entries(directory: Path) -> list[Path]:
    entries = directory.iterdir()
    return sorted(entry for entry in entries if entry.name[0] != "." and entry.name not in _SYSTEM_DIRECTORIES)


@contextmanager
def _open_image(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Open an image file. Any failure, also while it is decoded, becomes an InputError that names `path`."""
    try:
        with Path(path).open("rb") as file, closing(read_header(file)) as image:
            yield image
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{path}: it has a frame or tile above Pillow's pixel limit. Save it as PNG.") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{path} is damaged, or not a photo (JPEG, PNG, HEIC, WebP, TIFF and the like).") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError) as error:  # varies by decoder
        reason = getattr(error, "strerror", None) or f"the file is damaged ({str(error).strip()})"
        raise InputError(f"{path}: {reason}.") from None


@functools.lru_cache(maxsize=8)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):  # as viewers do, ignore a profile that does not match `mode`
        return None
