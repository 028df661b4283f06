"""YOLO: a text file for each image, whose lines hold a class index and coordinates in fractions of the image."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from edgefsl.enrollment.annotations.files import SPLITS_BY_NAME, find_reference, find_split, read_lines, read_text
from edgefsl.enrollment.annotations.records import (
    RawImage,
    RawObject,
    ReadersBySplit,
    Split,
    compute_corners,
    parse_number,
)
from edgefsl.errors import InputError, format_validation_error
from edgefsl.imaging.decoding import find_images

CONFIG_SUFFIXES = ".yaml", ".yml", ".data"
_NOTES_FILE = "notes.json"
_COORDINATE_RANGE = -0.5, 1.5  # the corners of an oriented box may lie outside the image

log = logging.getLogger(__name__)


class _Config(BaseModel):
    names: list[str] | dict[int, str]
    path: str = ""
    splits: dict[Split, list[str]]


class _Category(BaseModel):
    id: int
    name: str


class _Notes(BaseModel):
    categories: list[_Category]


@dataclass(frozen=True)
class _LabelFormat:
    names: Mapping[int, str]
    has_config: bool = False  # whether a training configuration describes the data set
    has_keypoints: bool = False


def is_names_file(path: Path) -> bool:
    return path.name in ("classes.txt", "_darknet.labels", _NOTES_FILE) or path.suffix == ".names"


def open_yolo_config(config_path: Path) -> ReadersBySplit:
    """Open an Ultralytics data.yaml or a Darknet obj.data. A val or test split whose files are absent is omitted."""
    table = _read_darknet_table(config_path) if config_path.suffix == ".data" else _read_yaml_table(config_path)
    splits = {
        split: [value] if isinstance(value, str) else value
        for key, split in SPLITS_BY_NAME.items()
        if (value := table.get(key))
    }
    try:
        config = _Config.model_validate(table | {"splits": splits})
    except ValidationError as error:
        raise InputError(
            f"{config_path}: expected `names` as a list or as a map from index to name, and paths in `train`, `val` "
            f"and `test` ({format_validation_error(error)})."
        ) from None
    names = config.names if isinstance(config.names, dict) else dict(enumerate(config.names))
    label_format = _LabelFormat(names, has_config=True, has_keypoints="kpt_shape" in table)
    root = find_reference(config.path, [config_path.parent], os.path.isdir) or config_path.parent
    roots = [root, config_path.parent]
    locations_by_split: dict[Split, list[Path]] = {}
    for split, references in config.splits.items():
        if "roboflow" in table:  # its ../train/images is beside data.yaml, and not in the parent directory
            references = [reference.removeprefix("../") for reference in references]
        locations = [find_reference(reference, roots, os.path.exists) for reference in references]
        if None not in locations:
            locations_by_split[split] = list(filter(None, locations))
        elif split == "train" or any(locations):
            missing = references[locations.index(None)]
            raise InputError(f"{config_path}: its {split} split, '{missing}', is not in {root}. Correct that path.")
    if not locations_by_split:
        raise InputError(f"{config_path}: expected the path of an existing split in `train`, `val` or `test`.")
    return {
        split: partial(_read_locations, locations, roots, label_format)
        for split, locations in locations_by_split.items()
        if split == "train" or locations != locations_by_split.get("train")
    }


def open_yolo_directory(directory: Path, names_paths: Sequence[Path]) -> ReadersBySplit:
    """Open the images under `directory`, with the class names in `names_paths`."""
    label_format = _LabelFormat(_read_class_names(names_paths))
    paths_by_split: dict[Split, list[Path]] = {}
    for path in find_images(directory):
        names = (name.removeprefix("obj_").removesuffix("_data") for name in path.parent.relative_to(directory).parts)
        paths_by_split.setdefault(find_split(names) or "train", []).append(path)
    if not paths_by_split:
        raise InputError(f"{directory} has YOLO class names, but no images. Export the data set with its images.")
    return {split: partial(_read_images, paths, label_format) for split, paths in paths_by_split.items()}


def _read_yaml_table(path: Path) -> dict[str, Any]:
    try:
        table = yaml.load(read_text(path), yaml.BaseLoader)  # every scalar stays text, as in the class names no and 007
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(table, dict):
        raise InputError(f"{path}: expected a YOLO data set's keys, such as `train` and `names`, got none.")
    return table


def _read_darknet_table(path: Path) -> dict[str, Any]:
    pairs = (line.partition("#")[0].partition("=") for line in read_lines(path))
    table = {key.strip(): value.strip() for key, _, value in pairs}
    if (names_path := find_reference(table.get("names", ""), [path.parent])) is None:
        raise InputError(f"{path}: expected `names` to be a file in {path.parent}, got '{table.get('names', '')}'.")
    return table | {"names": read_lines(names_path)}


def _read_class_names(paths: Sequence[Path]) -> dict[int, str]:
    text_paths = [path for path in paths if path.name != _NOTES_FILE]
    for path in paths:
        if path.name == _NOTES_FILE:
            try:
                categories = _Notes.model_validate_json(read_text(path)).categories
            except ValidationError as error:
                raise InputError(f"{path} is not Label Studio's ({format_validation_error(error)}).") from None
            names = {category.id: category.name for category in categories}
            # Label Studio lets a project choose its class indices, which classes.txt does not record.
            if not text_paths or list(names) != list(range(len(names))):
                return names
    first, *others = (read_text(path).rstrip().splitlines() for path in text_paths)
    for path, other in zip(text_paths[1:], others, strict=True):
        if other != first:
            raise InputError(f"{text_paths[0]} and {path} list different classes. Give the one to use.")
    return {index: name.strip() for index, name in enumerate(first)}


def _read_locations(locations: Sequence[Path], roots: Sequence[Path], label_format: _LabelFormat) -> list[RawImage]:
    """Read the images of `locations`. Each is a directory, or a text file that lists paths relative to `roots`."""
    paths: list[Path] = []
    for location in locations:
        if location.is_dir():
            paths += find_images(location)
            continue
        for reference in filter(None, read_lines(location)):
            if (path := find_reference(reference, [location.parent, *roots])) is None:
                raise InputError(f"{location} lists '{reference}', which is missing. Export the data set with images.")
            paths.append(path)
    return _read_images(list(dict.fromkeys(paths)), label_format)


def _read_images(paths: Sequence[Path], label_format: _LabelFormat) -> list[RawImage]:
    label_paths = {path: next(filter(os.path.isfile, _list_label_paths(path)), None) for path in paths}
    if paths and not any(label_paths.values()):
        raise InputError(f"no image has a label file: expected {_list_label_paths(paths[0])[0]} for {paths[0]}.")
    # A trainer reads an image without a label file as background. In a labeling tool's directory, it is unlabeled.
    if not label_format.has_config and None in label_paths.values():
        label_paths = {path: label_path for path, label_path in label_paths.items() if label_path}
        log.warning(
            "Skipped the images without a label file: %d. An empty label file makes an image background.",
            len(paths) - len(label_paths),
        )
    return [
        RawImage(partial(Path, path), _read_labels(label_path, label_format) if label_path else [], is_upright=True)
        for path, label_path in label_paths.items()
    ]


def _list_label_paths(image_path: Path) -> list[Path]:
    """Return where a label file may be: with the last directory "images" replaced by "labels", or beside the image."""
    adjacent_path = image_path.with_suffix(".txt")
    for parent in adjacent_path.absolute().parents:
        if parent.name in ("images", "JPEGImages"):
            return [parent.with_name("labels") / adjacent_path.absolute().relative_to(parent), adjacent_path]
    return [adjacent_path]


def _read_labels(path: Path, label_format: _LabelFormat) -> list[RawObject]:
    objects = []
    for line_number, line in enumerate(read_lines(path), 1):
        try:
            if line:
                objects.append(_parse_label(line, label_format))
        except InputError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from None
    return objects


def _parse_label(line: str, label_format: _LabelFormat) -> RawObject:
    """Parse a box, or a polygon, of which an oriented box is one with four corners."""
    try:
        class_index, *values = map(parse_number, line.split())
    except ValueError:
        raise InputError(f"expected numbers that are separated by spaces, got {line!r:.60}.") from None
    if not (class_index.is_integer() and (name := label_format.names.get(int(class_index)))):
        raise InputError(
            f"expected the index of one of the {len(label_format.names)} class names, got {class_index:g}."
        )
    if label_format.has_keypoints or len(values) == 5:  # a fifth value is a confidence or a track id
        values = values[:4]
    elif len(values) % 2 and values[-1].is_integer() and label_format.has_config:  # CVAT's track id
        values = values[:-1]
    if len(values) < 4 or len(values) % 2:
        raise InputError(f"expected a class index, then x_center y_center width height or a polygon, got {line!r:.60}.")
    if min(values) < _COORDINATE_RANGE[0] or max(values) > _COORDINATE_RANGE[1]:
        raise InputError(f"expected coordinates in fractions of the image, from 0 to 1, got {line!r:.60}.")
    if len(values) == 4:
        x, y, width, height = values
        corners = compute_corners(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return RawObject(name, corners, is_relative=True)
