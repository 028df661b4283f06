"""Image quality measures that need no model."""

import cv2
import numpy as np

from edgefsl.imaging.preprocessing import resize_to_square

_ANALYSIS_SIZE = 224  # pixels
_MIN_SIDE = 24  # pixels
_MIN_PEAK_LEVEL, _MIN_LEVEL_RANGE = 24, 6  # gray levels


def measure_sharpness(image: np.ndarray) -> float:
    """Return the ratio of fine-scale to coarse-scale Laplacian response, which is independent of contrast."""
    fine = _convert_to_gray(image).astype(np.float32)
    coarse = cv2.GaussianBlur(fine, (0, 0), 2)
    return float(cv2.Laplacian(fine, cv2.CV_32F).std() / (cv2.Laplacian(coarse, cv2.CV_32F).std() + 0.05))


def measure_channel_means(image: np.ndarray) -> np.ndarray:
    """Return the mean of each channel, which drifts until automatic exposure and white balance have converged."""
    return image[::8, ::8].mean(axis=(0, 1))


def find_image_defect(image: np.ndarray) -> str | None:
    """Return why `image` is unusable as a shot, as a predicate such as "is blank", or None."""
    if min(image.shape[:2]) < _MIN_SIDE:
        return "is tiny"
    min_level, max_level, _, _ = cv2.minMaxLoc(_convert_to_gray(image))
    if max_level < _MIN_PEAK_LEVEL:
        return "is almost black"
    if max_level - min_level < _MIN_LEVEL_RANGE:
        return "is blank"
    return None


def _convert_to_gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(resize_to_square(image, _ANALYSIS_SIZE), cv2.COLOR_BGR2GRAY)
