import shutil

import cv2
import numpy as np
import pytest
from training.toy import write_classes

from edgefsl.datasets import images
from edgefsl.datasets.images import ImageClass, Split
from edgefsl.datasets.splits import Dataset
from edgefsl.errors import InputError


@pytest.fixture
def directory(tmp_path):
    return write_classes(tmp_path / "images", class_count=2, image_count=3)


def load_split(directory):
    return Dataset(directory).get_unseen_split(())


def test_rows_are_the_images_in_class_order(directory):
    decoded = load_split(directory).load_images(32)
    assert isinstance(decoded, np.memmap)
    assert np.array_equal(decoded, [cv2.imread(str(path)) for path in sorted(directory.glob("*/*"))])
    assert load_split(directory).labels.tolist() == [0, 0, 0, 1, 1, 1]


def test_images_are_decoded_only_once(directory, monkeypatch):
    expected = np.array(load_split(directory).load_images(16))
    monkeypatch.setattr(images, "read_image", None)
    assert np.array_equal(load_split(directory).load_images(16), expected)


def test_a_changed_image_replaces_the_cache(directory, cache_directory):
    load_split(directory).load_images(16)
    cv2.imwrite(str(directory / "class00" / "0.png"), np.zeros((50, 70, 3), np.uint8))
    assert not load_split(directory).load_images(16)[0].any()
    assert len(list(cache_directory.glob("*.npy"))) == 1


@pytest.mark.parametrize("byte_count", [0, 20, 500])
def test_a_truncated_cache_is_rebuilt(directory, cache_directory, byte_count):
    expected = np.array(load_split(directory).load_images(16))
    (path,) = cache_directory.glob("*.npy")
    path.write_bytes(path.read_bytes()[:byte_count])
    assert np.array_equal(load_split(directory).load_images(16), expected)


def test_a_damaged_image_is_reported_and_leaves_no_cache(directory, cache_directory):
    (directory / "class01" / "1.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"1\.png is damaged"):
        load_split(directory).load_images(16)
    assert not list(cache_directory.glob("*.npy"))


def test_quarter_turns_rotate_the_images(directory):
    image_paths = sorted(directory.glob("class00/*"))
    decoded = Split("turns", [ImageClass("a", image_paths, turns) for turns in range(4)]).load_images(32)
    assert np.array_equal(decoded[6], decoded[0, ::-1, ::-1])


def test_the_fingerprint_survives_a_copy_but_not_a_change(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy")
    assert load_split(copy).fingerprint == load_split(directory).fingerprint
    (copy / "class00" / "0.png").unlink()
    assert load_split(copy).fingerprint != load_split(directory).fingerprint
