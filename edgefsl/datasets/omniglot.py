"""Omniglot (Lake, Salakhutdinov and Tenenbaum 2015), under Vinyals's protocol and Lake's.

Vinyals's training split includes alphabets that Lake's runs test on, so Lake's protocol has a separate split.
"""

import re
from pathlib import Path

import numpy as np

from edgefsl.datasets.images import ImageClass
from edgefsl.errors import InputError
from edgefsl.imaging.decoding import find_images, find_images_by_class

IMAGE_SETS = ("images_background", "images_evaluation")
VALIDATION_ALPHABETS = frozenset({"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"})
RUN_WAY_COUNT = 20


def is_omniglot(directory: Path) -> bool:
    return (directory / IMAGE_SETS[0]).is_dir()


def list_vinyals_classes(directory: Path, split_name: str) -> list[ImageClass]:
    """Read the classes in `splits/<split_name>.txt`. Each rotation of a character by 90 degrees is a class."""
    split_path = directory / "splits" / f"{split_name}.txt"
    paths_by_character: dict[str, list[Path]] = {}
    classes = []
    for line in _read_lines(split_path):
        if not (match := re.fullmatch(r"(.+)/rot(000|090|180|270)", line)):
            raise InputError(f"{split_path}: expected lines like Greek/character01/rot090, got {line!r}.")
        character, degrees = match[1], int(match[2])
        if character not in paths_by_character:
            candidates = (directory / image_set / character for image_set in IMAGE_SETS)
            if (character_directory := next(filter(Path.is_dir, candidates), None)) is None:
                raise InputError(f"{split_path} lists {character}, which is in neither {' nor '.join(IMAGE_SETS)}.")
            paths_by_character[character] = find_images(character_directory)
        classes.append(ImageClass(character, paths_by_character[character], degrees // 90))
    return classes


def list_lake_classes(directory: Path, split_name: str) -> list[ImageClass]:
    """List background alphabets for "train" (with rotations) and "val", and the one-shot runs for "test".

    A run uses one alphabet, so each alphabet and rotation is a family.
    """
    if split_name == "test":
        return _list_run_classes(directory / "one_shot_runs")
    return [
        ImageClass(f"{alphabet}/{character}", image_paths, quarter_turns, family=f"{alphabet}/{quarter_turns}")
        for alphabet in find_images_by_class(directory / IMAGE_SETS[0])
        if (alphabet in VALIDATION_ALPHABETS) == (split_name == "val")
        for character, image_paths in find_images_by_class(directory / IMAGE_SETS[0] / alphabet).items()
        for quarter_turns in range(4 if split_name == "train" else 1)
    ]


def build_run_episodes(class_count: int) -> np.ndarray:
    """Return Lake's runs as row indices into the "test" split: (runs, 20 ways, 1 shot + 1 query)."""
    return np.arange(2 * class_count).reshape(-1, RUN_WAY_COUNT, 2)


def _list_run_classes(runs_directory: Path) -> list[ImageClass]:
    label_paths = sorted(runs_directory.glob("run*/class_labels.txt"))
    if not label_paths:
        raise InputError(f"{runs_directory} has no run01/class_labels.txt. Unpack Omniglot's all_runs.zip there.")
    classes = []
    for label_path in label_paths:
        pairs = [line.split() for line in _read_lines(label_path)]
        if [len(pair) for pair in pairs] != [2] * RUN_WAY_COUNT:
            raise InputError(f"{label_path} must have {RUN_WAY_COUNT} lines, each a test image and its training image.")
        classes += [ImageClass(shot, [runs_directory / shot, runs_directory / query]) for query, shot in pairs]
    return classes


def _read_lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError):
        raise InputError(f"{path} is missing or is not text. docs/training.md says where to get it.") from None
