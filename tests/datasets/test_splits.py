import subprocess
import sys

import pytest
from training.toy import write_classes

from edgefsl.datasets.splits import SPLIT_NAMES, Dataset
from edgefsl.errors import InputError


@pytest.mark.parametrize(
    ("class_count", "expected_sizes"), [(6, [2, 2, 2]), (10, [4, 3, 3]), (15, [5, 5, 5]), (50, [30, 10, 10])]
)
def test_class_directories_are_partitioned_by_class(tmp_path, class_count, expected_sizes):
    dataset = Dataset(write_classes(tmp_path, class_count, image_count=1))
    names = [dataset.get_split(split_name).names for split_name in SPLIT_NAMES]
    assert [len(split_names) for split_names in names] == expected_sizes
    assert len(set.union(*names)) == class_count


def test_the_seed_determines_the_partition(tmp_path):
    write_classes(tmp_path, image_count=1)
    first, repeated, other = (Dataset(tmp_path, seed=seed).get_split("test").names for seed in (1, 1, 2))
    assert first == repeated != other


def test_too_few_classes_are_listed_in_the_error(tmp_path):
    with pytest.raises(InputError, match=r"3 classes \(class00, class01, class02\).*6 or more"):
        Dataset(write_classes(tmp_path, 3, image_count=1)).get_split("train")


def test_existing_split_directories_are_used(tmp_path):
    write_classes(tmp_path / "train", 3, image_count=1)
    write_classes(tmp_path / "val", 2, image_count=1, first_index=3)
    assert Dataset(tmp_path).get_split("val").names == {"class03", "class04"}
    with pytest.raises(InputError, match="has no test directory"):
        Dataset(tmp_path).get_split("test")


def test_classes_used_in_training_stay_out_of_the_test_when_the_directory_grows(tmp_path):
    dataset = Dataset(write_classes(tmp_path, image_count=1))
    seen, test = dataset.get_split("train").names | dataset.get_split("val").names, dataset.get_split("test").names
    write_classes(tmp_path, 1, image_count=1, first_index=15)
    assert dataset.get_unseen_split(seen).names == test | {"class15"}


def test_a_missing_directory_and_a_wrong_protocol_are_errors(tmp_path):
    with pytest.raises(InputError, match="is not a directory"):
        Dataset(tmp_path / "absent")
    with pytest.raises(InputError, match="needs Omniglot"):
        Dataset(tmp_path, "lake")


def test_mini_imagenet_has_its_published_split(test_data):
    splits = [Dataset(test_data / "mini-imagenet").get_split(split_name) for split_name in SPLIT_NAMES]
    assert [len(split.classes) for split in splits] == [64, 16, 20]
    assert {count for split in splits for count in split.counts} == {600}


def test_datasets_never_import_torch():
    code = "import sys, edgefsl.datasets.splits, edgefsl.datasets.episodes; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
