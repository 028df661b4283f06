"""The images for calibration and for its accuracy check, from a directory or from a gallery's shots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from edgefsl.datasets.episodes import EpisodeSampler
from edgefsl.datasets.images import ImageClass, Split
from edgefsl.errors import InputError
from edgefsl.gallery.shots import decode_shot
from edgefsl.gallery.store import Gallery
from edgefsl.imaging.augmentations import render_augmentations
from edgefsl.imaging.decoding import find_images, find_images_by_class, read_image
from edgefsl.imaging.preprocessing import resize_to_square

_MIN_IMAGE_COUNT = 8
_MAX_CLASS_COUNT = 64
_MAX_QUERY_COUNT = 5
# The per-class image limit is the larger of the first value and an equal part of the second.
_IMAGES_PER_CLASS, _TARGET_IMAGE_COUNT = 12, 256

ImageKey = TypeVar("ImageKey")  # a path or a shot ID


@dataclass(frozen=True)
class CalibrationSamples:
    images: np.ndarray  # (N, size, size, 3), grouped by class
    class_sizes: list[int]
    is_labeled: bool  # if False, each source image is a class, whose members are its augmentations

    def sample_episodes(self, episode_count: int, seed: int) -> np.ndarray:
        """Return one-shot episodes as indices into `images`: (episode_count, way_count, 1 + query_count)."""
        classes = [ImageClass(str(index), [Path()] * size) for index, size in enumerate(self.class_sizes)]
        sampler = EpisodeSampler.create_for_split(Split("the samples", classes), None, 1, None, _MAX_QUERY_COUNT)
        return sampler.sample_episodes(episode_count, seed)


def load_directory_samples(directory: Path, size: int, seed: int) -> CalibrationSamples:
    if not directory.is_dir():
        raise InputError(
            f"{directory} is not a directory. Give --images a directory of images, ideally one subdirectory per class."
        )
    try:
        classes = list(find_images_by_class(directory).values())
    except InputError:  # no subdirectories
        classes = []
    return load_image_samples(str(directory), classes, size, seed, find_images(directory))


def load_image_samples(
    source_name: str, classes: Sequence[Sequence[Path]], size: int, seed: int, unlabeled_paths: Sequence[Path] = ()
) -> CalibrationSamples:
    """Sample from `classes`, or from `unlabeled_paths` if the classes are too few or too small."""
    return _select_samples(source_name, classes, unlabeled_paths, lambda path: read_image(path, size), size, seed)


def load_gallery_samples(gallery: Gallery, size: int, seed: int) -> CalibrationSamples:
    """Sample from the shots of `gallery`. Shots with identical content count once."""

    def load_shot(shot_id: int) -> np.ndarray:
        return decode_shot(gallery.read_shot_image(shot_id) or b"")

    snapshot = gallery.read_snapshot()
    classes = [list({shot.digest: shot.id for shot in shots}.values()) for shots in snapshot.classes.values()]
    shot_ids = list({shot.digest: shot.id for shot in snapshot.shots}.values())
    return _select_samples(str(gallery.path), classes, shot_ids, load_shot, size, seed)


def _select_samples(
    source_name: str,
    classes: Sequence[Sequence[ImageKey]],
    unlabeled_keys: Sequence[ImageKey],
    load_image: Callable[[ImageKey], np.ndarray],
    size: int,
    seed: int,
) -> CalibrationSamples:
    rng = np.random.default_rng(seed)

    def sample_items(items: Sequence, max_count: int) -> list:
        return [items[index] for index in sorted(rng.permutation(len(items))[:max_count].tolist())]

    classes = [keys for keys in classes if len(keys) > 1]  # an episode needs a shot and a query
    if len(classes) > 1 and sum(map(len, classes)) >= _MIN_IMAGE_COUNT:
        classes = sample_items(classes, _MAX_CLASS_COUNT)
        max_class_size = max(_IMAGES_PER_CLASS, _TARGET_IMAGE_COUNT // len(classes))
        groups = [
            [resize_to_square(load_image(key), size) for key in sample_items(keys, max_class_size)] for keys in classes
        ]
        return CalibrationSamples(np.concatenate(groups), [*map(len, groups)], is_labeled=True)
    if len(unlabeled_keys) < _MIN_IMAGE_COUNT:
        raise InputError(
            f"expected at least {_MIN_IMAGE_COUNT} distinct images for calibration, "
            f"found {len(unlabeled_keys)} in {source_name}. About 100 are recommended."
        )
    keys = sample_items(unlabeled_keys, 2 * _MAX_CLASS_COUNT)
    augmentations = [render_augmentations(load_image(key), size) for key in keys]
    return CalibrationSamples(np.concatenate(augmentations), [*map(len, augmentations)], is_labeled=False)
