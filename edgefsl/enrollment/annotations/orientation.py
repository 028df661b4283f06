"""Mapping annotations to the upright image, whether or not the labeling tool applied its EXIF orientation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgefsl.enrollment.annotations.records import Corners, RawImage, compute_corners
from edgefsl.errors import InputError
from edgefsl.imaging.decoding import read_orientation
from edgefsl.imaging.geometry import Box
from edgefsl.recognizer.shot_loader import AnnotatedImage

_SIZE_TOLERANCE = 0.02  # relative; for aspect ratios, and for a box that reaches over the image's edge
# To make an image upright: whether to transpose it, and then whether to mirror its x and its y.
_STEPS_BY_ORIENTATION = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}

log = logging.getLogger(__name__)

_Size = tuple[float, float]


@dataclass(frozen=True)
class LocatedImage:
    """The annotations `raw` with the header of their image file."""

    raw: RawImage
    path: Path
    stored_size: _Size
    orientation: int

    @classmethod
    def read_header(cls, raw: RawImage) -> "LocatedImage":
        """Raise InputError if the image is missing or unreadable, or if its shape is not the declared one."""
        path = raw.find_path()
        image = cls(raw, path, *read_orientation(path))
        declared, actual = raw.declared_size, image.upright_size
        if declared and not (_has_same_shape(declared, actual) or _has_same_shape(declared, image.stored_size)):
            is_rotated = _has_same_shape(declared, actual[::-1])
            cause = "was rotated, or lost its EXIF orientation," if is_rotated else "was cropped or replaced"
            raise InputError(
                f"{path} is {actual[0]}x{actual[1]}, but its annotations are for {declared[0]:g}x{declared[1]:g}. "
                f"It {cause} after it was labeled. Use the image that was labeled."
            )
        return image

    @property
    def upright_size(self) -> _Size:
        return self.stored_size[::-1] if _STEPS_BY_ORIENTATION[self.orientation][0] else self.stored_size

    def infer_is_upright(self) -> bool | None:
        """Return whether the coordinates refer to the upright image rather than the stored one; None if unknown."""
        if self.raw.is_upright:
            return True
        if self.orientation == 1 or _has_same_shape(self.stored_size, self.upright_size):
            return None
        if self.raw.declared_size and _has_same_shape(self.raw.declared_size, self.upright_size):
            return True
        fits_upright, fits_stored = (self._contains_boxes(self._get_labeled_size(flag)) for flag in (True, False))
        if fits_upright != fits_stored:
            return fits_upright
        return False if self.raw.declared_size else None

    def convert_boxes(self, is_upright: bool) -> AnnotatedImage:
        labeled_width, labeled_height = self._get_labeled_size(is_upright)
        image = AnnotatedImage(self.path, [])
        for raw_object in self.raw.objects:
            left, top, right, bottom = corners = raw_object.corners
            if not raw_object.is_relative:
                corners = left / labeled_width, top / labeled_height, right / labeled_width, bottom / labeled_height
            left, top, right, bottom = corners if is_upright else _make_upright(corners, self.orientation)
            width, height = self.upright_size
            # Rounding removes the floating-point error of the conversion to fractions.
            values = left * width, top * height, (right - left) * width, (bottom - top) * height
            box = Box(*(round(value, 6) for value in values))
            if raw_object.name is None:
                image.ignored_boxes.append(box)
            else:
                image.objects.append((raw_object.name, box))
        return image

    def _get_labeled_size(self, is_upright: bool) -> _Size:
        """Return the size that the coordinates refer to. The file may have been scaled since."""
        size, declared = self.upright_size if is_upright else self.stored_size, self.raw.declared_size
        if declared is None:
            return size
        return declared if _has_same_shape(declared, size) else declared[::-1]

    def _contains_boxes(self, size: _Size) -> bool:
        max_right, max_bottom = (side * (1 + _SIZE_TOLERANCE) for side in size)
        return all(raw.corners[2] <= max_right and raw.corners[3] <= max_bottom for raw in self.raw.objects)


def convert_to_upright(images: Sequence[LocatedImage]) -> list[AnnotatedImage]:
    """Return the boxes of `images` in upright pixels.

    A rotation by 180 degrees, a mirroring and a square image leave the size unchanged. Such an image follows the
    convention that the others show.
    """
    inferred = [image.infer_is_upright() for image in images]
    conventions = set(inferred) - {None}
    ambiguous_paths = [
        image.path
        for image, is_upright in zip(images, inferred, strict=True)
        if is_upright is None and image.orientation != 1 and image.raw.objects
    ]
    if ambiguous_paths and len(conventions) != 1:
        cause = (
            f"{ambiguous_paths[0]} has an EXIF orientation, and its declared size does not show whether the labeling "
            f"tool applied it (images affected: {len(ambiguous_paths)})."
        )
        advice = "Rotate the pixels of those that were labeled upright, and remove the EXIF orientation from all."
        if conventions:
            raise InputError(f"{cause} Of the other images, some were labeled upright and some as stored. {advice}")
        log.warning("%s Its boxes were read as upright; `edgefsl gallery check` draws the enrolled shots.", cause)
    default = conventions != {False}
    return [
        image.convert_boxes(default if is_upright is None else is_upright)
        for image, is_upright in zip(images, inferred, strict=True)
    ]


def _has_same_shape(first: _Size, second: _Size) -> bool:
    return min(*first) > 0 and abs(first[0] * second[1] / (first[1] * second[0]) - 1) < _SIZE_TOLERANCE


def _make_upright(corners: Corners, orientation: int) -> Corners:
    """Convert `corners` from fractions of the stored image to fractions of the upright one."""
    transposes, mirrors_x, mirrors_y = _STEPS_BY_ORIENTATION[orientation]
    left, top, right, bottom = corners
    if transposes:
        left, top, right, bottom = top, left, bottom, right
    if mirrors_x:
        left, right = 1 - left, 1 - right
    if mirrors_y:
        top, bottom = 1 - top, 1 - bottom
    return compute_corners(left, top, right, bottom)
