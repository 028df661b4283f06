"""Labeled image sets and open-set episodes: support images to enroll, and queries of known and unknown classes."""

import math
import random
from dataclasses import dataclass
from pathlib import Path

from edgefsl.datasets import omniglot
from edgefsl.datasets.splits import has_split_directories
from edgefsl.errors import InputError
from edgefsl.imaging.decoding import find_images_by_class

_MAX_QUERIES_PER_CLASS = 50  # bounds the duration of an episode on a large set

ImagePathsByClass = dict[str, list[Path]]


@dataclass(frozen=True)
class OpenSetEpisode:
    support: ImagePathsByClass
    queries: ImagePathsByClass  # of all the set's classes; those not in `support` are near out-of-distribution


@dataclass(frozen=True)
class ImageSet:
    name: str
    support: ImagePathsByClass
    queries: ImagePathsByClass  # may overlap `support`; an episode excludes its shots from its queries

    def sample_episode(self, max_class_count: int, shot_count: int, seed: int) -> OpenSetEpisode:
        """Sample `shot_count` shots from two thirds of the classes, up to `max_class_count`."""
        rng = random.Random(seed)
        class_count = min(max_class_count, math.ceil(len(self.support) * 2 / 3))
        support = {}
        for name in rng.sample(sorted(self.support), class_count):
            candidates = self.support[name]
            reserved_query_count = 1 if candidates == self.queries.get(name) else 0
            support[name] = rng.sample(candidates, min(shot_count, len(candidates) - reserved_query_count))
        queries = {}
        for name, image_paths in self.queries.items():
            held_out = [path for path in image_paths if path not in support.get(name, ())]
            queries[name] = held_out[:: math.ceil(len(held_out) / _MAX_QUERIES_PER_CLASS)]
        return OpenSetEpisode(support, queries)


def read_image_sets(directory: Path) -> list[ImageSet]:
    """Read `directory` in one of three layouts: CLASS/, {teach,test}/CLASS/ or SET/{teach,test}/CLASS/."""
    return [_read_image_set(set_directory) for set_directory in _find_set_directories(directory) or [directory]]


def find_labeled_images(directory: Path) -> ImagePathsByClass:
    """List the class directories in `directory`, or in its `test/` if it has both `teach/` and `test/`."""
    if set_directories := _find_set_directories(directory):
        raise InputError(f"{directory} contains several sets. Pass one of them, such as {set_directories[0]}.")
    return _find_class_images(directory / "test" if _has_support_and_query_directories(directory) else directory)


def _read_image_set(directory: Path) -> ImageSet:
    queries = find_labeled_images(directory)
    if _has_support_and_query_directories(directory):
        support = {name: paths for name, paths in _find_class_images(directory / "teach").items() if name in queries}
        requirement = "in both teach/ and test/"
    else:
        support = {name: paths for name, paths in queries.items() if len(paths) > 1}
        requirement = "with two images or more"
    if len(support) < 2:
        raise InputError(f"accuracy needs two classes {requirement}, and {directory} has {len(support)}. Add images.")
    return ImageSet(directory.resolve().name, support, queries)


def _has_support_and_query_directories(directory: Path) -> bool:
    return (directory / "teach").is_dir() and (directory / "test").is_dir()


def _find_set_directories(directory: Path) -> list[Path]:
    candidates = (path.parent for path in sorted(directory.glob("[!.]*/teach")))
    return list(filter(_has_support_and_query_directories, candidates))


def _find_class_images(directory: Path) -> ImagePathsByClass:
    """Reject layouts whose subdirectories are splits, because each would be read as one class."""
    if has_split_directories(directory) or omniglot.is_omniglot(directory) or any((directory / "teach").glob("*/*")):
        raise InputError(
            f"the subdirectories of {directory} are splits, not classes. Pass a directory of class directories, "
            "or one with both teach/ and test/."
        )
    return find_images_by_class(directory)
