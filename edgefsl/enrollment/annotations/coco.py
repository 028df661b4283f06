"""COCO: one JSON file with `images`, `categories` and `annotations`, whose boxes are in pixels."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, ValidationError

from edgefsl.enrollment.annotations.files import find_reference, find_split, read_text
from edgefsl.enrollment.annotations.records import RawImage, RawObject, ReadersBySplit, Split, compute_corners
from edgefsl.errors import InputError, format_validation_error


class _Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)  # ids may be numbers or text


class _Image(_Record):
    id: str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(_Record):
    id: str
    name: str


class _Attributes(_Record):
    rotation: float = 0  # degrees; CVAT's `bbox` is the rectangle before this rotation


class _Annotation(_Record):
    image_id: str
    category_id: str
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = None
    segmentation: Any = None
    attributes: _Attributes | list | None = None


class _Dataset(_Record):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]
    info: Any = None


def open_coco_directory(directory: Path, json_paths: Sequence[Path]) -> ReadersBySplit:
    """Open the files `json_paths` under `directory`, one for each split, which its directory or its name gives."""
    instance_paths = [path for path in json_paths if path.name.startswith("instances_") or path.stem.endswith(".coco")]
    paths_by_split: dict[Split, Path] = {}
    for path in instance_paths or json_paths:
        split = find_split([*path.parent.relative_to(directory).parts, *re.split(r"[\W_]", path.stem)]) or "train"
        if paths_by_split.setdefault(split, path) != path:
            raise InputError(f"expected one COCO file for a split, got {paths_by_split[split]} and {path}. Give one.")
    return {split: partial(read_coco_file, path) for split, path in paths_by_split.items()}


def read_coco_file(path: Path) -> list[RawImage]:
    """A category without annotations, such as the supercategory that Roboflow adds, does not become a class."""
    try:
        dataset = _Dataset.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(
            f"{path}: expected COCO JSON, with `images`, `categories`, and `annotations` that have a `bbox` "
            f"({format_validation_error(error)})."
        ) from None
    is_label_studio = isinstance(dataset.info, dict) and dataset.info.get("contributor") == "Label Studio"
    names, finder = {category.id: category.name for category in dataset.categories}, _ImageFinder(path)
    images: dict[str, RawImage] = {}
    file_names: dict[str, str] = {}
    for image in dataset.images:
        if file_names.setdefault(image.id, image.file_name) != image.file_name:
            raise InputError(f"{path}: '{file_names[image.id]}' and '{image.file_name}' have the same id, {image.id}.")
        size = (image.width, image.height) if image.width and image.height else None
        # Label Studio declares the size before EXIF rotation, but its coordinates refer to the upright image.
        images[image.id] = RawImage(partial(finder.find_image, image.file_name), [], size, is_upright=is_label_studio)
    for index, annotation in enumerate(dataset.annotations):
        for key, value, known in (
            ("image_id", annotation.image_id, images),
            ("category_id", annotation.category_id, names),
        ):
            if value not in known:
                raise InputError(f"{path}: annotation {index} has the {key} {value}, which the file does not define.")
        raw_image, (x, y, width, height) = images[annotation.image_id], annotation.bbox
        rotation = annotation.attributes.rotation if isinstance(annotation.attributes, _Attributes) else 0
        left, top, right, bottom = compute_corners(x, y, x + width, y + height, rotation)
        name = None if annotation.iscrowd else names[annotation.category_id]
        # Label Studio scales a polygon, unlike a rectangle, by the declared size.
        polygon_size = raw_image.declared_size if is_label_studio and annotation.segmentation else None
        x_unit, y_unit = polygon_size or (1, 1)
        corners = left / x_unit, top / y_unit, right / x_unit, bottom / y_unit
        raw_image.objects.append(RawObject(name, corners, is_relative=polygon_size is not None))
    return list(images.values())


class _ImageFinder:
    """Resolves the `file_name` values of the COCO file `json_path`, and never two different ones to one file."""

    def __init__(self, json_path: Path) -> None:
        self._json_path, subset = json_path, json_path.stem.removeprefix("instances_")
        roots = [json_path.absolute().parent]
        if roots[0].name.lower() == "annotations":
            roots.append(roots[0].parent)
        directories = (root / name for name in (f"images/{subset}", subset, ".", "images") for root in roots)
        self._directories = [directory for directory in directories if directory.is_dir()]
        self._file_names: dict[Path, str] = {}

    def find_image(self, file_name: str) -> Path:
        # Label Studio may write a URL, such as /data/local-files/?d=shelf%201/a.jpg.
        url_path = unquote(file_name.rpartition("?d=")[2].partition("?")[0])
        path = find_reference(file_name, self._directories) or find_reference(url_path, self._directories)
        if path is None:
            raise InputError(
                f"{self._json_path}: the image '{file_name}' is missing. Put it beside that file, or in images/."
            )
        if self._file_names.setdefault(path, file_name) != file_name:
            raise InputError(
                f"{self._json_path}: '{self._file_names[path]}' and '{file_name}' both lead to {path}. "
                "Put each image at its own `file_name`."
            )
        return path
