import cv2
import numpy as np
import pytest

from edgefsl.detection.rotation import list_rotations, rotate_box


@pytest.mark.parametrize("axes", [(60, 8), (10, 50), (30, 25)])
def test_the_rotated_box_bounds_the_rotated_object(axes):
    image = cv2.ellipse(np.zeros((200, 300, 3), np.uint8), (150, 100), axes, 0, 0, 360, (255,) * 3, cv2.FILLED)
    box = np.array(cv2.boundingRect(image[..., 0].copy()), float)
    assert len(list_rotations(box)) == (3 if axes == (30, 25) else 7)
    for degrees in list_rotations(box):
        patch, rotated_box = rotate_box(image, box, degrees)
        assert cv2.boundingRect((patch[..., 0] > 127).astype(np.uint8)) == pytest.approx(rotated_box, abs=2.5)
