"""Shots and scenes: their records, class names, origins and JPEG encoding."""

import functools
import hashlib
import io
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from edgefsl.errors import GalleryError, InputError
from edgefsl.imaging.geometry import Box
from edgefsl.imaging.preprocessing import resize_image
from edgefsl.imaging.redaction import redact_credentials

MAX_NAME_LENGTH = 200
SHOT_SIZE = 336  # pixels, shorter side; covers zoom augmentations at input size 224, and larger models
_MAX_LONG_SIDE = 4 * SHOT_SIZE
SCENE_SIZE = 960  # pixels, longer side


@dataclass(frozen=True)
class Scene:
    """An image that shots were cropped from. It is stored once, and deleted with the last of them."""

    id: int  # never reused
    digest: str  # SHA-256 of the JPEG
    is_complete: bool  # whether every object of interest has a shot, so that the rest of the image is background


@dataclass(frozen=True)
class NewScene:
    jpeg: bytes
    is_complete: bool

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.jpeg).hexdigest()


@dataclass(frozen=True)
class Shot:
    id: int  # never reused, even after a delete
    name: str | None  # None for a background shot
    digest: str  # SHA-256 of the JPEG
    origin: str  # the image's file name, or "SOURCE, frame N"
    added: str  # ISO 8601, UTC
    relabeled: str | None = None  # when a rename or merge last changed `name`
    box: Box | None = None  # the object, in fractions of `scene`, or else of the shot's image; None if unknown
    scene: Scene | None = None


@dataclass(frozen=True)
class NewShot:
    name: str | None
    jpeg: bytes
    origin: str
    embeddings: np.ndarray | None = None  # (augmentations, D)
    added: str | None = None
    relabeled: str | None = None
    box: Box | None = None  # as in Shot; required with `scene`
    scene: NewScene | None = None

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.jpeg).hexdigest()


def normalize_name(name: str) -> str:
    """Return the canonical form of a class name: NFC, stripped, with no-break spaces replaced by spaces."""
    if not isinstance(name, str):
        raise InputError(f"a class name must be text, not {type(name).__name__}.")
    if len(name) <= 4 * MAX_NAME_LENGTH:  # bounds the cost of normalization
        name = unicodedata.normalize("NFC", name).strip()
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"a class name may have {MAX_NAME_LENGTH} characters at most, and this one has {len(name)}.")
    if not name:
        raise InputError("the class name is empty. Give it a name, such as mug.")
    if any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in name):
        raise InputError(f"the class name {name!a} has a control character, or is not valid Unicode. Choose another.")
    return name.replace("\u00a0", " ").replace("\u202f", " ")


def describe_class(name: str | None) -> str:
    """Return the phrase for a class in a message; None is the background."""
    return "the background" if name is None else f"class '{name}'"


def describe_shot_count(count: int) -> str:
    return "1 shot" if count == 1 else f"{count} shots"


def compute_class_version(shot_ids: Iterable[int]) -> str:
    """Return a hash of a class's ascending `shot_ids`. Ids are never reused, so it identifies the class's contents."""
    return hashlib.sha256(repr(list(shot_ids)).encode()).hexdigest()[:16]


def sanitize_text(text: str) -> str:
    """Replace control characters and lone surrogates, which a terminal or SQLite cannot take, with U+FFFD."""
    return "".join("\ufffd" if unicodedata.category(character) in ("Cc", "Cs") else character for character in text)


def redact_origin(origin: str) -> str:
    """Remove credentials from the source in a shot's `origin`, and keep its frame index."""
    source, separator, frame_index = origin.rpartition(", frame ")
    if separator and frame_index.isdigit():
        return f"{_redact_source(source)}{separator}{frame_index}"
    return redact_credentials(origin) if "://" in origin else origin


@functools.lru_cache(maxsize=256)
def _redact_source(source: str) -> str:
    if "://" in source or " ! " in source:
        return redact_credentials(source)
    return re.sub(r"\?[\w-]+=.*", "", source)  # a remote video file's origin is its base name, with any query


def shrink_shot(image: np.ndarray) -> np.ndarray:
    """Return a copy of `image` whose shorter side is at most SHOT_SIZE."""
    height, width = image.shape[:2]
    scale = min(1, SHOT_SIZE / min(width, height))
    return resize_image(image, min(round(width * scale), _MAX_LONG_SIDE), min(round(height * scale), _MAX_LONG_SIDE))


def encode_shot(image: np.ndarray) -> bytes:
    return _encode_jpeg(shrink_shot(image), quality=95)


def encode_scene(image: np.ndarray) -> bytes:
    """Return `image` as a JPEG whose longer side is at most SCENE_SIZE."""
    height, width = image.shape[:2]
    scale = min(1, SCENE_SIZE / max(width, height))
    return _encode_jpeg(resize_image(image, max(1, round(width * scale)), max(1, round(height * scale))), quality=90)


def _encode_jpeg(image: np.ndarray, quality: int) -> bytes:
    buffer = io.BytesIO()
    rgb_image = Image.fromarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB))
    rgb_image.save(buffer, "JPEG", quality=quality, subsampling=0)  # 4:4:4 chroma, which OpenCV 4.6 cannot write
    return buffer.getvalue()


def decode_shot(jpeg: bytes) -> np.ndarray:
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR) if jpeg else None
    if image is None:
        raise GalleryError("a shot in the gallery is damaged. Restore the gallery from a copy or an export.")
    return image
