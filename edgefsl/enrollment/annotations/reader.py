"""Recognizing a data set's format, and reading one of its splits."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from edgefsl.enrollment.annotations.coco import open_coco_directory, read_coco_file
from edgefsl.enrollment.annotations.orientation import LocatedImage, convert_to_upright
from edgefsl.enrollment.annotations.records import RawImage, RawObject, ReadersBySplit, Split
from edgefsl.enrollment.annotations.voc import open_voc_directory, read_voc_files
from edgefsl.enrollment.annotations.yolo import CONFIG_SUFFIXES, is_names_file, open_yolo_config, open_yolo_directory
from edgefsl.errors import InputError, format_failures
from edgefsl.gallery.shots import normalize_name
from edgefsl.gallery.store import check_limits
from edgefsl.imaging.decoding import find_images
from edgefsl.recognizer.shot_loader import AnnotatedImage

_CONFIG_NAMES = "data.yaml", "data.yml", "dataset.yaml", "obj.data"
_ANNOTATION_SUFFIXES = frozenset({".xml", ".json", ".txt", ".names", ".labels"})
_EXPECTED_INPUT = "a YOLO data.yaml or classes.txt, a COCO .json, Pascal VOC .xml files, or a directory of those"
_MIN_BOX_SIDE = 1e-5  # in pixels or fractions; a smaller box is a click without a drag

log = logging.getLogger(__name__)


def read_annotations(
    path: str | os.PathLike[str], *, split: Split | None = None, for_evaluation: bool = False
) -> list[AnnotatedImage]:
    """Read one split of the data set at `path`. Each element unpacks as `(image path, [(name, Box), ...])`.

    The default `split` is train, or with `for_evaluation` the first of val, test and train that exists. A data set with
    one split is read whole. Without `for_evaluation`, one that no gallery could hold raises GalleryError at once.
    """
    path = Path(path).expanduser()
    try:
        readers = _open_directory(path) if path.is_dir() else _open_file(path)
        split = _select_split(path, list(readers), split, for_evaluation)
        raw_images = _drop_empty_boxes(readers[split]())
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}.") from None
    names = [raw.name for image in raw_images for raw in image.objects if raw.name is not None]
    if not names:
        raise InputError(f"{path}: expected labeled boxes, got none in {len(raw_images)} images of its {split} split.")
    if not for_evaluation:
        background_count = sum(not image.objects for image in raw_images)
        check_limits(len(set(names)), background_count, len(names) + background_count)
    try:
        normalized_names = {name: normalize_name(name) for name in set(names)}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None

    located_images, failures = [], []
    for raw_image in raw_images:
        try:
            located_images.append(LocatedImage.read_header(raw_image))
        except InputError as error:
            failures.append(str(error))
    if failures:
        raise InputError(format_failures(failures))
    if other_splits := [other for other in readers if other != split]:
        log.info("Reading the %s split, and not %s.", split, " or ".join(other_splits))
    return [
        replace(image, objects=[(normalized_names[name], box) for name, box in image.objects])
        for image in convert_to_upright(located_images)
    ]


def _open_file(path: Path) -> ReadersBySplit:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give {_EXPECTED_INPUT}.")
    if path.suffix.lower() in CONFIG_SUFFIXES:
        return open_yolo_config(path)
    if is_names_file(path):
        directory = path.absolute().parent
        names_paths = {path.absolute(), *directory.glob("notes.json")}
        return open_yolo_directory(directory.parent if directory.name == "labels" else directory, sorted(names_paths))
    if path.suffix.lower() == ".json":
        return {"train": partial(read_coco_file, path)}
    if path.suffix.lower() == ".xml":
        return {"train": partial(read_voc_files, [path])}
    advice = " Unpack it first." if path.suffix.lower() == ".zip" else ""
    raise InputError(f"expected {_EXPECTED_INPUT}, got {path}.{advice}")


def _open_directory(directory: Path) -> ReadersBySplit:
    for name in _CONFIG_NAMES:
        if (directory / name).is_file():
            return open_yolo_config(directory / name)
    paths = find_images(directory, _ANNOTATION_SUFFIXES)
    if xml_paths := [path for path in paths if path.suffix.lower() == ".xml"]:
        return open_voc_directory(directory, xml_paths)
    if names_paths := list(filter(is_names_file, paths)):
        return open_yolo_directory(directory, names_paths)
    if json_paths := [path for path in paths if path.suffix.lower() == ".json"]:
        return open_coco_directory(directory, json_paths)
    raise InputError(f"{directory} has no annotations. Give {_EXPECTED_INPUT}.")


def _select_split(path: Path, available: list[Split], requested: Split | None, for_evaluation: bool) -> Split:
    if requested is None and len(available) == 1:
        return available[0]
    preferences: tuple[Split, ...] = ("val", "test") if for_evaluation else ("train",)
    for split in (requested,) if requested else preferences:
        if split in available:
            return split
    raise InputError(f"{path} has no {requested or 'train'} split. Its splits are: {', '.join(available)}.")


def _drop_empty_boxes(images: list[RawImage]) -> list[RawImage]:
    """Drop the boxes without an area, and any image that had no others: it is not known to be background."""
    kept = [replace(image, objects=list(filter(_has_area, image.objects))) for image in images]
    if dropped_count := sum(len(image.objects) for image in images) - sum(len(image.objects) for image in kept):
        log.warning("Skipped the boxes with a width or height of 0: %d.", dropped_count)
    return [image for image, original in zip(kept, images, strict=True) if image.objects or not original.objects]


def _has_area(raw_object: RawObject) -> bool:
    left, top, right, bottom = raw_object.corners
    return min(right - left, bottom - top) >= _MIN_BOX_SIDE
