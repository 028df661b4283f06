import pytest

from edgefsl.datasets import omniglot
from edgefsl.datasets.splits import SPLIT_NAMES, Dataset
from edgefsl.errors import InputError


def test_vinyalss_split_has_four_rotations_of_every_character(test_data):
    splits = [Dataset(test_data / "omniglot").get_split(split_name) for split_name in SPLIT_NAMES]
    assert [len(split.classes) for split in splits] == [4 * 1028, 4 * 172, 4 * 423]
    assert len(set.union(*(split.names for split in splits))) == 1623
    assert [image_class.quarter_turns for image_class in splits[2].classes[:4]] == [0, 1, 2, 3]


def test_a_model_for_lakes_runs_sees_only_background_alphabets(test_data):
    train, val = (Dataset(test_data / "omniglot", "lake").get_split(split_name) for split_name in SPLIT_NAMES[:2])
    assert {image_class.image_paths[0].parents[2].name for image_class in train.classes + val.classes} == {
        "images_background"
    }
    assert len(train.names) + len(val.names) == len(train.names | val.names) == 964


def test_lakes_runs_pair_each_shot_with_its_query(test_data):
    split = Dataset(test_data / "omniglot", "lake").get_split("test")
    paths = [path for image_class in split.classes for path in image_class.image_paths]
    rows = omniglot.build_run_episodes(len(split.classes))
    assert rows.shape == (20, 20, 2)
    assert [paths[row].name for row in rows[0, 0]] == ["class08.png", "item01.png"]
    assert all(len({paths[row].parents[1] for row in run.ravel()}) == 1 for run in rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"train\.txt is missing"),
        ("Greek/character01", "expected lines like"),
        ("Greek/c/rot090", "is in neither"),
    ],
)
def test_an_invalid_split_file_is_explained(tmp_path, content, message):
    (tmp_path / "images_background").mkdir()
    (tmp_path / "splits").mkdir()
    if content:
        (tmp_path / "splits" / "train.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        Dataset(tmp_path).get_split("train")


def test_missing_runs_are_explained(tmp_path):
    (tmp_path / "images_background").mkdir()
    with pytest.raises(InputError, match=r"all_runs\.zip"):
        Dataset(tmp_path, "lake").get_split("test")
