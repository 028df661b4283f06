import cv2
import numpy as np
import pytest

from edgefsl.detection.shadows import is_illumination_change

BOX = np.array([100.0, 60, 100, 100])


def draw_surface(seed):
    rng = np.random.default_rng(seed)
    texture = cv2.GaussianBlur(rng.normal(0, (2, 20)[seed % 2], (220, 300)), (0, 0), 1)
    return rng.uniform(70, 170, 3) + texture[..., None]


def draw_disk(blur):
    mask = cv2.circle(np.zeros((220, 300)), (150, 110), 48, 1, cv2.FILLED)
    return (cv2.GaussianBlur(mask, (0, 0), blur) if blur else mask)[..., None]


@pytest.mark.parametrize("seed", range(4))
def test_soft_shadows_and_light_are_illumination_and_objects_are_not(seed):
    def check_image(image):
        return is_illumination_change(image.clip(0, 255).astype(np.uint8), BOX)

    surface = draw_surface(seed)
    assert check_image(surface * (1 - 0.4 * draw_disk(8)))
    assert check_image(surface * (1 + 0.3 * draw_disk(8)))
    assert not check_image(surface * (1 - draw_disk(0)) + 0.6 * surface.mean(axis=(0, 1)) * draw_disk(0))
    assert not check_image(surface * (1 - draw_disk(8) * (0.6, 0.3, 0.0)))  # blurred, but of another color
    assert not check_image(cv2.line(surface.copy(), (100, 60), (200, 160), (230, 230, 230), 3))


@pytest.mark.parametrize("box", [(0, 0, 300, 220), (299, 219, 1, 1), (-20, -20, 25, 500), (10, 10, 0.5, 0.5)])
def test_a_box_of_any_size_on_a_plain_image_is_no_change(box):
    assert not is_illumination_change(np.zeros((220, 300, 3), np.uint8), np.array(box, float))
