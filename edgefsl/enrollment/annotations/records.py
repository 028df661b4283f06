"""Annotations as a file states them, before they are mapped to the upright image."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Split = Literal["train", "val", "test"]
Corners = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class RawObject:
    name: str | None  # None for a region to ignore
    corners: Corners
    is_relative: bool = False  # whether `corners` are fractions of the upright image, rather than pixels


@dataclass(frozen=True)
class RawImage:
    find_path: Callable[[], Path]  # deferred, so that an oversized data set is refused without searching for its files
    objects: list[RawObject]
    declared_size: tuple[float, float] | None = None  # (width, height)
    is_upright: bool = False  # whether the coordinates are known to refer to the upright image


ReadersBySplit = dict[Split, Callable[[], list[RawImage]]]


def compute_corners(left: float, top: float, right: float, bottom: float, rotation_degrees: float = 0) -> Corners:
    """Return the axis-aligned bounds of a rectangle that is rotated about its center. Its sides may be in any order."""
    if not rotation_degrees:
        return min(left, right), min(top, bottom), max(left, right), max(top, bottom)
    cosine, sine = (abs(function(math.radians(rotation_degrees))) for function in (math.cos, math.sin))
    x, y, width, height = (left + right) / 2, (top + bottom) / 2, abs(right - left), abs(bottom - top)
    half_width, half_height = (width * cosine + height * sine) / 2, (width * sine + height * cosine) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def parse_number(text: str) -> float:
    """Raise ValueError unless `text` is a finite number."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not finite")
    return number
