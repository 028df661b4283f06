import cv2
import numpy as np
import pytest

from edgefsl.datasets.synthetic.scenes import Domain, load_assets
from edgefsl.errors import InputError


@pytest.mark.parametrize("seed", range(25))
def test_a_scene_is_reproducible_and_its_boxes_are_inside_it(compositing_directory, seed):
    assets = load_assets(compositing_directory)
    scene, repeated = (Domain(assets, 128, np.random.default_rng(seed)).render_scene() for _ in range(2))
    assert scene.image.shape == (128, 128, 3) and np.array_equal(scene.image, repeated.image)
    assert len(scene.boxes) == len(scene.is_target) and (scene.boxes[:, 2:] >= 1).all()
    assert (scene.boxes[:, :2] >= 0).all() and (scene.boxes[:, :2] + scene.boxes[:, 2:] <= 128).all()


def test_missing_or_opaque_cutouts_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"expected images in .*cutouts"):
        load_assets(tmp_path)
    for name in "cutouts", "backgrounds":
        (tmp_path / name).mkdir()
        cv2.imwrite(str(tmp_path / name / "a.png"), np.zeros((9, 9, 3), np.uint8))
    with pytest.raises(InputError, match=r"a\.png to be an 8-bit image of an object with an alpha channel"):
        load_assets(tmp_path)
