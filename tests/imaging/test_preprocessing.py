import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefsl.imaging.augmentations import AUGMENTATIONS, render_augmentations
from edgefsl.imaging.preprocessing import resize_to_square


def resize_by_area(image, size):
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 1500), st.integers(1, 1500), st.integers(8, 224))
def test_any_shape_becomes_the_square_and_keeps_its_color(width, height, size):
    assert np.array_equal(
        resize_to_square(np.full((height, width, 3), (9, 99, 199), np.uint8), size), [[[9, 99, 199]] * size] * size
    )


def test_fine_texture_is_averaged_not_aliased():
    noise = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    assert resize_to_square(noise, 224).std() < 1.5 * resize_by_area(noise, 224).std()


@pytest.fixture(scope="module")
def scene_4k():
    rng = np.random.default_rng(0)
    blobs = cv2.resize(rng.integers(45, 200, (18, 32, 3), np.uint8), (3840, 2160), interpolation=cv2.INTER_CUBIC)
    return cv2.add(blobs, rng.integers(0, 10, blobs.shape, np.uint8))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("thickness", range(1, 9))
def test_fine_stripes_in_a_4k_frame_do_not_alias(scene_4k, axis, thickness):
    stripes = (np.indices(scene_4k.shape[:2], sparse=True)[axis] // thickness % 2 * 40).astype(np.uint8)
    frame = cv2.add(scene_4k, np.ascontiguousarray(np.broadcast_to(stripes[..., None], scene_4k.shape)))
    ripple = resize_to_square(frame, 192).astype(float) - resize_to_square(scene_4k, 192)
    area_ripple = resize_by_area(frame, 192).astype(float) - resize_by_area(scene_4k, 192)
    assert ripple.std() < area_ripple.std() + 0.05 * stripes.std()


def test_the_edge_of_the_frame_is_kept():
    frame = np.zeros((480, 640, 3), np.uint8)
    frame[:, -10:] = 255
    assert resize_to_square(frame, 224)[:, -1].min() == 255


def test_augmentations_are_deterministic_and_distinct_and_the_first_is_the_identity(synthetic_frames):
    augmented = render_augmentations(synthetic_frames["gear"][0], 64)
    assert np.array_equal(augmented, render_augmentations(synthetic_frames["gear"][0], 64))
    assert np.array_equal(augmented[0], resize_to_square(synthetic_frames["gear"][0], 64))
    assert len({image.tobytes() for image in augmented}) == len(AUGMENTATIONS)
