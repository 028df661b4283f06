"""The training, validation and test classes of a dataset directory."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from edgefsl.datasets import omniglot
from edgefsl.datasets.images import ImageClass, Split
from edgefsl.errors import InputError
from edgefsl.imaging.decoding import find_images_by_class

SplitName = Literal["train", "val", "test"]
Protocol = Literal["standard", "lake"]
SPLIT_NAMES: tuple[SplitName, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class Dataset:
    """A directory in one of three layouts: Omniglot, `train/ val/ test/` (as miniImageNet), or class directories."""

    directory: Path
    protocol: Protocol = "standard"
    seed: int = 0  # for partitioning class directories into the three splits

    def __post_init__(self) -> None:
        if not self.directory.is_dir():
            raise InputError(
                f"{self.directory} is not a directory. --data expects a directory with a subdirectory for each class."
            )
        if self.protocol == "lake" and not omniglot.is_omniglot(self.directory):
            raise InputError(
                f"{self.directory} has no images_background directory. The protocol 'lake' needs Omniglot."
            )

    def get_split(self, split_name: SplitName) -> Split:
        if self.protocol == "lake":
            classes = omniglot.list_lake_classes(self.directory, split_name)
        elif omniglot.is_omniglot(self.directory):
            classes = omniglot.list_vinyals_classes(self.directory, split_name)
        elif has_split_directories(self.directory):
            classes = _list_image_classes(self._get_split_directory(split_name))
        else:
            classes = self._partition_classes()[split_name]
        return Split(f"the {split_name} split of {self.directory}", classes)

    def get_tuning_splits(self) -> tuple[Split, Split]:
        """Return the training and validation splits. Without split directories, no classes are kept for testing."""
        train_split, validation_split = self.get_split("train"), self.get_split("val")
        if omniglot.is_omniglot(self.directory) or has_split_directories(self.directory):
            return train_split, validation_split
        return Split(train_split.title, train_split.classes + self.get_split("test").classes), validation_split

    def get_unseen_split(self, seen_classes: Collection[str]) -> Split:
        """Return the test split, or all classes of a directory that has no splits, without `seen_classes`."""
        if omniglot.is_omniglot(self.directory) or has_split_directories(self.directory):
            split = self.get_split("test")
        else:
            split = Split(str(self.directory), _list_image_classes(self.directory))
        classes = [image_class for image_class in split.classes if image_class.name not in seen_classes]
        if excluded_count := len(split.classes) - len(classes):
            return Split(f"{split.title}, less the {excluded_count} classes used in training,", classes)
        return split

    def _get_split_directory(self, split_name: SplitName) -> Path:
        if not (self.directory / split_name).is_dir():
            raise InputError(
                f"{self.directory} has no {split_name} directory. Provide train, val and test with disjoint classes, "
                "or one directory of class directories, which is split automatically."
            )
        return self.directory / split_name

    def _partition_classes(self) -> dict[SplitName, list[ImageClass]]:
        classes = _list_image_classes(self.directory)
        class_count = len(classes)
        if class_count < 6:
            raise InputError(
                f"{self.directory} has {class_count} classes "
                f"({', '.join(image_class.name for image_class in classes)}). Training needs 6 or more: two each for "
                "training, validation and testing. To recognize a few classes, use `edgefsl enroll`."
            )
        # A fifth of the classes, or 5 for 5-way episodes if that leaves a third for training.
        held_out_count = max(round(class_count / 5), min(5, class_count // 3))
        permutation = np.random.default_rng(self.seed).permutation(class_count)
        test, val, train = np.split(permutation, [held_out_count, 2 * held_out_count])
        return {
            split_name: [classes[index] for index in sorted(indices)]
            for split_name, indices in zip(SPLIT_NAMES, (train, val, test), strict=True)
        }


def has_split_directories(directory: Path) -> bool:
    return (directory / "train").is_dir() and any((directory / name).is_dir() for name in SPLIT_NAMES[1:])


def _list_image_classes(directory: Path) -> list[ImageClass]:
    return [ImageClass(name, image_paths) for name, image_paths in find_images_by_class(directory).items()]
