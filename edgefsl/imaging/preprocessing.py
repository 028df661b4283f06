"""Resizing, shared by training, enrollment and recognition, and mirrored by the C++ runner.

The host only resizes. Channel order and normalization are inside each network.
"""

import cv2
import numpy as np

# From this side length in pixels, the last step is INTER_AREA: it aliases less, and costs little beside the halvings.
_LARGE_IMAGE_SIDE = 1536


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize by repeated halving: a single bilinear step aliases fine texture, and INTER_AREA alone is slow."""
    x_halvings, y_halvings = (image.shape[1] // width).bit_length() - 1, (image.shape[0] // height).bit_length() - 1
    early_halvings = min(x_halvings, y_halvings) - 1  # the last halving follows the interpolation
    if early_halvings > 0 and min(image.shape[:2]) >= _LARGE_IMAGE_SIDE:
        image = _resize_by_halving(image, image.shape[1] >> early_halvings, image.shape[0] >> early_halvings)
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    if early_halvings > 0:
        image = _resize_by_halving(
            image, width << (x_halvings - early_halvings), height << (y_halvings - early_halvings)
        )
    return _resize_by_halving(image, width, height)


def _resize_by_halving(image: np.ndarray, width: int, height: int) -> np.ndarray:
    while True:
        row_count, column_count = image.shape[:2]
        y_factor, x_factor = (2 if row_count >= 2 * height else 1), (2 if column_count >= 2 * width else 1)
        if y_factor == x_factor == 1:
            break
        row_count, column_count = row_count // y_factor, column_count // x_factor
        # An exact factor of two takes OpenCV's fast path, so an odd last row or column is dropped.
        image = cv2.resize(image[: row_count * y_factor, : column_count * x_factor], (column_count, row_count))
    return cv2.resize(image, (width, height))


def resize_to_square(image: np.ndarray, size: int) -> np.ndarray:
    """Resize the whole image to `size` x `size`. A center crop would lose objects at the border."""
    return resize_image(image, size, size)


def resize_to_fit(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize to the largest size within `width` x `height` that keeps the aspect ratio."""
    row_count, column_count = image.shape[:2]
    scale = min(width / column_count, height / row_count)
    return resize_image(image, max(1, round(column_count * scale)), max(1, round(row_count * scale)))
