"""Converting a caller's images to shots and to network input."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgefsl.detection.boxes import crop_box
from edgefsl.errors import InputError, format_failures
from edgefsl.gallery.shots import (
    SHOT_SIZE,
    NewScene,
    NewShot,
    encode_scene,
    encode_shot,
    normalize_name,
    redact_origin,
    sanitize_text,
)
from edgefsl.imaging.conversion import ImageLike, convert_to_bgr
from edgefsl.imaging.decoding import find_images
from edgefsl.imaging.geometry import Box, Zone
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.recognizer.arguments import iterate_batch
from edgefsl.recognizer.shot_spool import ShotSpool


@dataclass(frozen=True)
class CroppedImage:
    """An image that is already cropped to `zone`, with its shot's `origin`."""

    image: np.ndarray
    origin: str
    zone: Zone | None = None
    box: Box | None = None  # the object, in fractions of `image`


ShotInputs = ImageLike | Iterable[ImageLike | CroppedImage]
LabeledBox = tuple[str, Box]  # a class name, and a box in the pixels of the upright image


@dataclass(frozen=True)
class AnnotatedImage:
    """An image file with its annotations. It unpacks as `(path, objects)`."""

    path: Path
    objects: list[LabeledBox]
    ignored_boxes: list[Box] = field(default_factory=list)  # crowds and difficult objects: neither shots nor background

    def __iter__(self) -> Iterator[Any]:
        return iter((self.path, self.objects))


@dataclass(frozen=True)
class LabeledScene:
    """A validated SceneInput."""

    image: ImageLike | CroppedImage
    objects: list[LabeledBox]  # empty for a background shot
    is_complete: bool


SceneInput = tuple[ImageLike | CroppedImage, Iterable[LabeledBox]] | AnnotatedImage


def expand_shot_inputs(shots: ShotInputs) -> Iterable[ImageLike | CroppedImage]:
    """Flatten an image, a directory or an iterable of those to single images. Only an iterator stays lazy."""
    return _iterate_images(shots) if isinstance(shots, Iterator) else list(_iterate_images(shots))


def _iterate_images(shots: ShotInputs) -> Iterator[ImageLike | CroppedImage]:
    is_single_array = isinstance(shots, np.ndarray) and shots.ndim < 4
    if is_single_array or isinstance(shots, str | bytes | os.PathLike | Image.Image) or not isinstance(shots, Iterable):
        shots = [shots]  # type: ignore[list-item]
    for shot in shots:
        if isinstance(shot, str | os.PathLike) and os.path.isdir(shot):  # noqa: PTH112  (Path raises on a long name)
            if not (image_paths := find_images(Path(shot))):
                raise InputError(f"{shot} holds no photos.")
            yield from image_paths
        else:
            yield shot


def load_region(image: ImageLike, zone: Zone | None, size: int) -> np.ndarray:
    """Decode, crop and resize `image` to the network input, of shape (size, size, 3)."""
    return resize_to_square(_load_crop(image, zone, size)[0], size)


def load_shot(name: str | None, image: ImageLike, zone: Zone | None) -> NewShot:
    """Return the shot that enrolling `image`, cropped to `zone`, would store."""
    return _build_shot(name, _load_cropped_image(image, 1, zone))


def load_shots(
    images_by_class: Iterable[tuple[str | None, Iterable[ImageLike | CroppedImage]]],
    zone: Zone | None,
    spool: ShotSpool,
) -> list[Zone]:
    """Crop every image to `zone`, and add its shot to `spool`. Return the zones used, scaled to their images.

    Raise one InputError that lists the images that cannot be read.
    """
    zones_by_name: dict[str, Zone] = {}
    failures: list[str] = []
    for name, images in images_by_class:
        image_count = 0
        for image_count, image in enumerate(images, 1):
            try:
                cropped = _load_cropped_image(image, image_count, zone)
            except InputError as error:
                failures.append(str(error))
                continue
            spool.add_shots([_build_shot(name, cropped)])
            if cropped.zone:
                zones_by_name[cropped.zone.name] = cropped.zone
        if image_count == 0:
            target = "the background" if name is None else repr(name)
            raise InputError(f"no shots were given for {target}. Give at least one.")
    _raise_failures(failures)
    return list(zones_by_name.values())


def validate_scenes(scenes: Iterable[SceneInput], is_complete: bool) -> list[LabeledScene]:
    """Return `scenes` with normalized class names. One with ignored boxes is incomplete, and never background."""
    validated = []
    for scene in iterate_batch("scenes", scenes):
        if not (isinstance(scene, AnnotatedImage) or (isinstance(scene, tuple | list) and len(scene) == 2)):
            raise InputError(f"expected `scenes` to hold (image, objects) pairs, got {type(scene).__name__}.")
        image, objects = scene
        objects = _validate_objects(objects)
        has_ignored_boxes = isinstance(scene, AnnotatedImage) and bool(scene.ignored_boxes)
        if not objects and not is_complete:
            raise InputError("expected at least one box with `complete=False`, got none.")
        if objects or not has_ignored_boxes:
            validated.append(LabeledScene(image, objects, is_complete and not has_ignored_boxes))
    return validated


def _validate_objects(objects: Iterable[LabeledBox]) -> list[LabeledBox]:
    expectation = "expected a list of (name, Box) pairs, such as [('mug', Box(x, y, width, height))]"
    if isinstance(objects, str | np.ndarray) or not isinstance(objects, Iterable):
        raise InputError(f"{expectation}, got {type(objects).__name__}.")
    pairs = []
    for pair in objects:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Box)):
            raise InputError(f"{expectation}, got the element {pair!r:.80}.")
        pairs.append((normalize_name(pair[0]), pair[1]))
    return pairs


def load_scene_shots(scenes: Iterable[LabeledScene], spool: ShotSpool) -> None:
    """Add to `spool` a shot for each box of `scenes`, and a background shot for each scene without boxes.

    Raise one InputError that lists the images that cannot be read, and those with a box that lies outside them.
    """
    failures: list[str] = []
    for image_number, scene in enumerate(scenes, 1):
        try:
            spool.add_shots(_crop_scene(scene.image, image_number, scene.objects, scene.is_complete))
        except InputError as error:
            failures.append(str(error))
    _raise_failures(failures)


def _crop_scene(
    image: ImageLike | CroppedImage, image_number: int, objects: Sequence[LabeledBox], is_complete: bool
) -> list[NewShot]:
    if not objects:
        return [_build_shot(None, _load_cropped_image(image, image_number, None))]
    source = (
        image
        if isinstance(image, CroppedImage)
        else CroppedImage(convert_to_bgr(image), _get_origin(image, image_number))
    )
    pixels, origin = source.image, source.origin
    size = np.array(pixels.shape[1::-1])
    scene, shots = NewScene(encode_scene(pixels), is_complete), []
    for name, box in objects:
        start, end = np.clip([(box.x, box.y), (box.x + box.width, box.y + box.height)], 0, size).astype(float)
        if (end <= start).any():
            raise InputError(
                f"{origin}: the box {','.join(f'{float(value):g}' for value in box)} of '{name}' lies outside the "
                f"{size[0]}x{size[1]} image. A box is x,y,width,height in pixels, from the top left corner."
            )
        clipped = np.concatenate([start, end - start])
        fractions = Box(*(clipped / np.tile(size, 2)).tolist())
        shots.append(_build_shot(name, CroppedImage(crop_box(pixels, clipped), origin, box=fractions), scene))
    return shots


def _build_shot(name: str | None, cropped: CroppedImage, scene: NewScene | None = None) -> NewShot:
    origin = sanitize_text(redact_origin(cropped.origin))
    return NewShot(name, encode_shot(cropped.image), origin, box=cropped.box, scene=scene)


def _raise_failures(failures: Sequence[str]) -> None:
    if failures:
        raise InputError(f"{format_failures(failures)}\nNothing was enrolled.")


def _get_origin(image: ImageLike, image_number: int) -> str:
    return Path(image).name if isinstance(image, str | os.PathLike) else f"image {image_number}"


def _load_cropped_image(image: ImageLike | CroppedImage, image_number: int, zone: Zone | None) -> CroppedImage:
    if isinstance(image, CroppedImage):
        return image
    pixels, scaled_zone = _load_crop(image, zone, SHOT_SIZE)
    return CroppedImage(pixels, _get_origin(image, image_number), scaled_zone)


def _load_crop(image: ImageLike, zone: Zone | None, min_side: int) -> tuple[np.ndarray, Zone | None]:
    """Return the pixels of `image` inside `zone`, and `zone` scaled to `image`."""
    if zone is None:
        return convert_to_bgr(image, min_side), None
    pixels = convert_to_bgr(image)
    return zone.crop_image(pixels), zone.scale_to_frame((pixels.shape[1], pixels.shape[0]))
