"""Rectangular regions of a frame: boxes around objects, and named zones."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from edgefsl.errors import InputError

_ZONE_SPEC = re.compile(r"(?:(?P<name>[^=]*)=)?(?P<box>\s*\d{1,6}\s*(?:,\s*\d{1,6}\s*){3})")
_ASPECT_RATIO_TOLERANCE = 0.01  # relative
_MAX_COORDINATE = 1e18  # a box's area must fit float32


@dataclass(frozen=True)
class Box:
    """An object's bounding box. (x, y) is its top left corner. Iteration yields x, y, width and height."""

    x: float
    y: float
    width: float
    height: float

    def __post_init__(self) -> None:
        is_finite = all(isinstance(value, Real) and abs(value) < _MAX_COORDINATE for value in self)
        if not is_finite or min(*self.size) <= 0:
            raise InputError(f"expected a box of four finite numbers with a positive width and height, got {self!r}.")

    def __iter__(self) -> Iterator[float]:
        return iter((self.x, self.y, self.width, self.height))

    @property
    def size(self) -> tuple[float, float]:
        return self.width, self.height

    @property
    def center(self) -> tuple[float, float]:
        return self.x + self.width / 2, self.y + self.height / 2

    def scale_axes(self, x_factor: float, y_factor: float) -> "Box":
        return Box(self.x * x_factor, self.y * y_factor, self.width * x_factor, self.height * y_factor)


@dataclass(frozen=True)
class Zone:
    """A named box in pixels. `frame` is the (width, height) that the coordinates refer to, or None for any size."""

    name: str
    x: int
    y: int
    width: int
    height: int
    frame: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        frame = self.frame if isinstance(self.frame, tuple | list) else ()
        numbers = (self.x, self.y, self.width, self.height, *frame)
        is_frame_valid = self.frame is None or len(frame) == 2
        if not (isinstance(self.name, str) and is_frame_valid and all(isinstance(item, Integral) for item in numbers)):
            raise InputError(
                "expected a zone of a name, then x, y, width and height in whole pixels, and optionally the frame's "
                f"(width, height), got {self!r}."
            )
        for field_name in ("x", "y", "width", "height"):  # SQLite and JSON cannot store NumPy's integers
            object.__setattr__(self, field_name, int(getattr(self, field_name)))
        object.__setattr__(self, "frame", tuple(map(int, frame)) or None)
        if min(self.x, self.y) < 0 or min(self.width, self.height) < 1:
            raise InputError(f"zone {self} needs x and y of 0 or more, and a width and height of 1 or more.")
        if self.frame and (self.x + self.width > self.frame[0] or self.y + self.height > self.frame[1]):
            raise InputError(
                f"zone {self} reaches outside the {self.frame[0]}x{self.frame[1]} image. "
                "A zone is x,y,width,height in pixels, from the top left corner."
            )

    def __str__(self) -> str:
        return f"{self.name}={self.x},{self.y},{self.width},{self.height}"

    @classmethod
    def parse_spec(cls, text: str) -> "Zone":
        """Parse `NAME=x,y,width,height`. The name defaults to "zone"."""
        match = _ZONE_SPEC.fullmatch(text)
        if match is None:
            raise InputError(
                f"'{text}' is not a zone. Write NAME=x,y,width,height in pixels, as in left=20,90,150,240."
            )
        x, y, width, height = map(int, match["box"].split(","))
        return cls((match["name"] or "").strip() or "zone", x, y, width, height)

    def scale_to_frame(self, size: tuple[int, int]) -> "Zone":
        """Return this zone in a frame of `size` (width, height). Raise InputError if it cannot apply to that frame."""
        if self.frame and not self.matches_aspect_ratio(size):
            raise InputError(
                f"zone {self} was set on a {self.frame[0]}x{self.frame[1]} image, and this one has another shape "
                f"({size[0]}x{size[1]}). Set the zone again, with its box."
            )
        (old_width, old_height), (new_width, new_height) = self.frame or size, size
        x, y = self.x * new_width // old_width, self.y * new_height // old_height
        width, height = max(1, self.width * new_width // old_width), max(1, self.height * new_height // old_height)
        return Zone(self.name, x, y, width, height, size)

    def matches_aspect_ratio(self, size: tuple[int, int]) -> bool:
        """Return whether `frame` is set and has the aspect ratio of `size` (width, height)."""
        if self.frame is None:
            return False
        return abs(self.frame[0] * size[1] / (self.frame[1] * size[0]) - 1) < _ASPECT_RATIO_TOLERANCE

    def contains_center(self, box: Box) -> bool:
        """Return whether the center of `box` is in this zone. Both must be in the pixels of the same frame."""
        x, y = box.center
        return self.x <= x < self.x + self.width and self.y <= y < self.y + self.height

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        box = self.scale_to_frame((image.shape[1], image.shape[0]))
        return image[box.y : box.y + box.height, box.x : box.x + box.width]
