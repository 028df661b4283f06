"""Pascal VOC: an XML file for each image, whose boxes are corners in pixels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from edgefsl.enrollment.annotations.files import find_reference, find_split, parse_split, read_bytes, read_lines
from edgefsl.enrollment.annotations.records import (
    RawImage,
    RawObject,
    ReadersBySplit,
    Split,
    compute_corners,
    parse_number,
)
from edgefsl.errors import InputError
from edgefsl.imaging.decoding import IMAGE_SUFFIXES

_CORNER_TAGS = "xmin", "ymin", "xmax", "ymax"
_IMAGE_DIRECTORY_NAMES = "JPEGImages", "images", "."

_ImagesByStem = dict[str, list[Path]]


def open_voc_directory(directory: Path, xml_paths: Sequence[Path]) -> ReadersBySplit:
    """Open the files `xml_paths` under `directory`. A subdirectory, or else ImageSets/Main, gives each one's split."""
    read_image_sets = functools.cache(_read_image_sets)
    paths_by_split: dict[Split, list[Path]] = {}
    for path in xml_paths:
        root, relative_path = _split_at_annotations(path)
        split = find_split(path.parent.relative_to(directory).parts)
        split = split or read_image_sets(root).get(relative_path.with_suffix("").as_posix(), "train")
        paths_by_split.setdefault(split, []).append(path)
    return {split: functools.partial(read_voc_files, paths) for split, paths in paths_by_split.items()}


def read_voc_files(xml_paths: Sequence[Path]) -> list[RawImage]:
    """Corners are inclusive pixel numbers from 1, as the format specifies, unless one is 0 or has a decimal point."""
    list_images = functools.cache(_list_images)
    images, is_one_based = [], True
    for path in xml_paths:
        try:
            root = ElementTree.fromstring(read_bytes(path))
        except (ElementTree.ParseError, LookupError, UnicodeError, ValueError) as error:
            raise InputError(f"{path} is not readable as XML: {error}.") from None
        if root.tag != "annotation":
            raise InputError(f"{path}: expected Pascal VOC's <annotation>, got <{root.tag}>. Export it as Pascal VOC.")
        objects = [_parse_object(path, element) for element in root.findall("object")]
        corner_texts = (element.text or "" for element in root.findall("object/bndbox/*"))
        is_one_based &= all(text.strip().lstrip("0").isdecimal() for text in corner_texts)
        width, height = (_parse_value(path, root, f"size/{tag}", default=0) for tag in ("width", "height"))
        find_path = functools.partial(_find_image, path, root.findtext("filename", "").strip(), list_images)
        images.append(RawImage(find_path, objects, (width, height) if width and height else None))
    if is_one_based:
        return [replace(image, objects=list(map(_convert_one_based, image.objects))) for image in images]
    return images


def _parse_object(path: Path, element: ElementTree.Element) -> RawObject:
    if not (name := element.findtext("name", "").strip()):
        raise InputError(f"{path}: expected a <name> in every <object>.")
    left, top, right, bottom = (_parse_value(path, element, f"bndbox/{tag}") for tag in _CORNER_TAGS)
    rotation = _parse_value(path, element, "attributes/attribute[name='rotation']/value", default=0)  # CVAT's
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return RawObject(None if is_difficult else name, compute_corners(left, top, right, bottom, rotation))


def _parse_value(path: Path, element: ElementTree.Element, key: str, default: float | None = None) -> float:
    text = element.findtext(key, "").strip()
    try:
        return parse_number(text) if text or default is None else default
    except ValueError:
        raise InputError(f"{path}: expected a number in {key}, got {text!r:.40}.") from None


def _convert_one_based(raw_object: RawObject) -> RawObject:
    left, top, right, bottom = raw_object.corners
    if left == right or top == bottom:  # a click without a drag, which stays empty
        return raw_object
    return replace(raw_object, corners=(left - 1, top - 1, right, bottom))


def _split_at_annotations(xml_path: Path) -> tuple[Path, Path]:
    """Return the parent of Annotations/ and the path inside Annotations/, or else the directory and the name."""
    xml_path = xml_path.absolute()
    for parent in xml_path.parents:
        if parent.name.lower() == "annotations":
            return parent.parent, xml_path.relative_to(parent)
    return xml_path.parent, Path(xml_path.name)


def _read_image_sets(root: Path) -> dict[str, Split]:
    """Return the split of each image id that `root` lists. An id in several lists gets the earliest split."""
    paths = {parse_split(path.stem): path for path in sorted(root.glob("ImageSets/Main/*.txt"))}
    splits: tuple[Split, ...] = "test", "val", "train"
    return {
        image_id.strip('"').replace("\\", "/"): split
        for split in splits
        if split in paths
        for image_id in read_lines(paths[split])
    }


def _list_images(directory: Path) -> _ImagesByStem:
    images: _ImagesByStem = {}
    for path in sorted(directory.glob("*")):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            images.setdefault(path.stem, []).append(path)
    return images


def _find_image(xml_path: Path, file_name: str, list_images: Callable[[Path], _ImagesByStem]) -> Path:
    """Prefer the image that is named like `xml_path`, because <filename> is stale after the pair has been renamed."""
    root, relative_path = _split_at_annotations(xml_path)
    directories = [xml_path.parent, *(root / name / relative_path.parent for name in _IMAGE_DIRECTORY_NAMES)]
    for directory in directories:
        if len(paths := list_images(directory).get(xml_path.stem, [])) == 1:
            return paths[0]
    if (path := find_reference(file_name, directories)) is None:
        raise InputError(
            f"{xml_path}: its image '{file_name}' is missing. Put it beside that file, or in JPEGImages/ or images/ "
            "beside Annotations/."
        )
    return path
