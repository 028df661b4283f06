"""Comparing two frames from a fixed camera: which pixels changed, and which frame has an added object."""

import cv2
import numpy as np

from edgefsl.imaging.preprocessing import resize_to_square

_ANALYSIS_SIZE = 112  # pixels
MIN_PIXEL_CHANGE = 24  # gray levels
_CHANGED_FRACTION_RANGE = (0.005, 0.75)  # of the pixels; below it nothing changed, and above it the camera moved
_MAX_EXPOSURE_GAIN = 1.5  # the largest change in brightness that is attributed to automatic exposure
_KERNEL = np.ones((3, 3), np.uint8)


def shrink_for_comparison(image: np.ndarray) -> np.ndarray:
    """Return `image` as the square float32 thumbnail that `measure_differences` takes."""
    return resize_to_square(image, _ANALYSIS_SIZE).astype(np.float32)


def measure_differences(thumbnail: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the largest difference of a channel (size, size) between two thumbnails, at equal exposure."""
    return np.abs(thumbnail - _match_exposure(reference, thumbnail)).max(axis=2)


def measure_outline_ratio(image: np.ndarray, reference: np.ndarray) -> float:
    """Return the mean gradient magnitude of `image` over that of `reference`, on the outline of their difference.

    An object's outline is an edge only in the frame that contains it. The ratio is therefore well above 1 if `image`
    adds an object to `reference`, and near 1 if an object only moved. It is 1 if the frames cannot be compared.
    """
    image = shrink_for_comparison(image)
    reference = _match_exposure(shrink_for_comparison(reference), image)
    changed: np.ndarray = (np.abs(image - reference).max(axis=2) > MIN_PIXEL_CHANGE).astype(np.uint8)
    changed = cv2.morphologyEx(cv2.morphologyEx(changed, cv2.MORPH_CLOSE, _KERNEL), cv2.MORPH_OPEN, _KERNEL)
    min_fraction, max_fraction = _CHANGED_FRACTION_RANGE
    if not min_fraction <= changed.mean() <= max_fraction:
        return 1.0
    contours, _ = cv2.findContours(changed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    columns, rows = np.concatenate(contours)[:, 0].T
    image_gradient, reference_gradient = (
        cv2.morphologyEx(frame, cv2.MORPH_GRADIENT, _KERNEL)[rows, columns].max(axis=1).mean() + 1
        for frame in (image, reference)
    )
    return float(image_gradient / reference_gradient)


def _match_exposure(reference: np.ndarray, thumbnail: np.ndarray) -> np.ndarray:
    gains = np.median((thumbnail[::4, ::4] + 1) / (reference[::4, ::4] + 1), axis=(0, 1))
    return reference * np.clip(gains, 1 / _MAX_EXPOSURE_GAIN, _MAX_EXPOSURE_GAIN)
