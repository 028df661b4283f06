"""Motion detection on thumbnails, at a small fraction of the cost of inference."""

import cv2
import numpy as np

_THUMBNAIL_SIZE = 32  # pixels
_SAMPLES_PER_SIDE = 4  # of one thumbnail pixel
_MAX_NOISE_LEVELS = 10  # difference of a thumbnail pixel between two frames of a static scene


def make_thumbnail(image: np.ndarray, size: int = _THUMBNAIL_SIZE) -> np.ndarray:
    """Downsample `image` at a cost independent of its size, averaging enough samples to suppress sensor noise."""
    sample_count = size * _SAMPLES_PER_SIDE
    samples = cv2.resize(image, (sample_count, sample_count))
    halved = cv2.resize(samples, None, fx=0.5, fy=0.5)
    return cv2.resize(halved, (size, size))


def has_changed(thumbnail: np.ndarray, reference: np.ndarray) -> bool:
    """Return whether any pixel differs by more than noise, so that a small object counts as much as a large one."""
    return cv2.norm(thumbnail, reference, cv2.NORM_INF) > _MAX_NOISE_LEVELS
