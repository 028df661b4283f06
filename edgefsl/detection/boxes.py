"""Arrays of boxes. Each is (N, 4): x, y, width and height, as in `Box`."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

CROP_MARGIN = 0.15  # a crop exceeds its box by this fraction of the width and of the height, half on each side


def compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the area (N, M) that each of the boxes `first` (N, 4) shares with each of `second` (M, 4)."""
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    bottom_right = np.minimum((first[:, :2] + first[:, 2:])[:, None], second[:, :2] + second[:, 2:])
    sides = np.maximum(bottom_right - top_left, 0)
    return sides[..., 0] * sides[..., 1]


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2] * boxes[:, 3]


def compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union (N, M) of each of the boxes `first` (N, 4) with each of `second` (M, 4)."""
    intersections = compute_intersections(first, second)
    return intersections / np.maximum(compute_areas(first)[:, None] + compute_areas(second) - intersections, 1e-12)


def convert_to_pixels(boxes: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Convert `boxes` (..., 4) from fractions of an image to its pixels. `shape` starts with its height and width."""
    return np.asarray(boxes) * np.tile(shape[1::-1], 2)


def crop_box(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a view of `image` around `box` (4,) with CROP_MARGIN, clipped to the image. It has at least one pixel."""
    size, margin = np.array(image.shape[1::-1]), box[2:] * CROP_MARGIN / 2
    left, top = start = np.clip(np.round(box[:2] - margin), 0, size - 1).astype(int)
    right, bottom = np.clip(np.round(box[:2] + box[2:] + margin), start + 1, size).astype(int)
    return image[top:bottom, left:right]


def crop_fraction_box(image: np.ndarray, box: Iterable[float]) -> np.ndarray:
    """Like `crop_box`, for a `box` in fractions of `image`."""
    return crop_box(image, convert_to_pixels([*box], image.shape))
