"""Rotated views of a box, for an object that lies at another angle than in its shots."""

import cv2
import numpy as np

from edgefsl.detection.boxes import CROP_MARGIN

_MIN_ELONGATION = 2.0  # from this aspect ratio, a box's object lies along its longer side


def list_rotations(box: np.ndarray) -> list[int]:
    """Return the angles in degrees at which the box of the object in `box` (4,) can be predicted, except 0."""
    step = 45 if box[2:].max() >= _MIN_ELONGATION * box[2:].min() else 90
    return list(range(step, 360, step))


def rotate_box(image: np.ndarray, box: np.ndarray, degrees: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the surroundings of `box` (4,) in `image`, rotated about its center, and the object's box in them."""
    matrix = cv2.getRotationMatrix2D((box[:2] + box[2:] / 2).tolist(), degrees, 1)
    size = np.linalg.norm(matrix[:, :2] * box[2:], axis=1)  # the extent of the ellipse within the box
    patch_size = np.ceil(size * (1 + CROP_MARGIN)) + 2
    matrix[:, 2] += patch_size / 2 - box[:2] - box[2:] / 2
    patch = cv2.warpAffine(image, matrix, patch_size.astype(int).tolist(), borderMode=cv2.BORDER_REPLICATE)
    return patch, np.concatenate([(patch_size - size) / 2, size])
