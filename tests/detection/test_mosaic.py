import numpy as np
import pytest

from edgefsl.detection.mosaic import MOSAIC_SIZE, compose_mosaics


@pytest.mark.parametrize("seed", range(5))
def test_each_box_of_a_mosaic_is_on_its_object_whatever_the_objects_shape(seed):
    rng, objects = np.random.default_rng(seed), []
    for width, height in np.exp(rng.uniform(np.log(20), np.log(300), (6, 2))).astype(int):
        x, y = rng.integers(5, 60, 2)
        image = np.zeros((y + height + 20, x + width + 20, 3), np.uint8)
        image[y : y + height, x : x + width] = 255
        objects.append((image, np.array([x, y, width, height], float)))
    mosaics = compose_mosaics(objects)
    assert len(mosaics) > 1
    for mosaic, boxes in mosaics:
        assert (boxes[:, :2] >= 0).all() and (boxes[:, :2] + boxes[:, 2:] <= MOSAIC_SIZE).all()
        columns, rows = (boxes[:, :2] + boxes[:, 2:] / 2).astype(int).T
        assert mosaic[rows, columns].min() > 200
        assert mosaic.mean() / 255 * MOSAIC_SIZE**2 == pytest.approx(boxes[:, 2:].prod(axis=1).sum(), rel=0.15)


def test_a_size_range_selects_the_same_mosaics():
    image = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
    objects = [(image, np.array([10.0, 10, 70, 20])), (image, np.array([5.0, 5, 30, 40]))]
    np.testing.assert_equal(compose_mosaics(objects, slice(3, 5)), compose_mosaics(objects)[3:5])
