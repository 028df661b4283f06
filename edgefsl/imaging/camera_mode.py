"""The capture mode of a local camera: resolution, frame rate and pixel format."""

import logging
import re
from dataclasses import dataclass

from edgefsl.errors import InputError

MAX_FPS = 1000
_MAX_SIDE = 16_384  # pixels
_FPS_TOLERANCE = 0.01  # relative; 29.97 frames/s satisfies a request for 30
_PIXEL_FORMAT_ALIASES = {"MJPEG": "MJPG", "YUY2": "YUYV"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CameraMode:
    """A field is None where a request leaves it to the camera, or where the driver does not report it."""

    width: int | None = None
    height: int | None = None
    fps: float | None = None
    pixel_format: str | None = None  # FourCC

    @classmethod
    def parse_options(cls, resolution: str | None, fps: float | None, pixel_format: str | None) -> "CameraMode | None":
        """Validate the user's values. Return None if all three are None."""
        if resolution is None and fps is None and pixel_format is None:
            return None
        width, height = (None, None) if resolution is None else _parse_resolution(resolution)
        if fps is not None and not 0.01 <= fps <= MAX_FPS:
            raise InputError(f"expected fps between 0.01 and {MAX_FPS}, got {fps:g}.")
        return cls(width, height, fps, None if pixel_format is None else _parse_pixel_format(pixel_format))

    def matches_request(self, requested: "CameraMode") -> bool:
        """Return whether this mode has every value that `requested` specifies."""
        return (
            requested.width in (None, self.width)
            and requested.height in (None, self.height)
            and requested.pixel_format in (None, self.pixel_format)
            and (requested.fps is None or abs((self.fps or 0) / requested.fps - 1) <= _FPS_TOLERANCE)
        )

    def __str__(self) -> str:
        resolution = f"{self.width}x{self.height}" if self.width else None
        frame_rate = f"{self.fps:g} fps" if self.fps else None
        return ", ".join(filter(None, (resolution, frame_rate, self.pixel_format))) or "default mode"


def log_camera_mode(camera_name: str, actual: CameraMode, requested: CameraMode | None) -> None:
    if requested is None or actual.matches_request(requested):
        log.info("Mode of %s: %s.", camera_name, actual)
    else:
        log.warning(
            "%s does not provide the requested mode (%s) and uses %s. `v4l2-ctl --list-formats-ext` lists its modes.",
            camera_name,
            requested,
            actual,
        )


def _parse_resolution(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]{0,4}) ?[xX×] ?([1-9][0-9]{0,4})", text.strip())
    if not match or max(map(int, match.groups())) > _MAX_SIDE:
        raise InputError(f"expected resolution as WIDTHxHEIGHT, such as 1280x720, up to {_MAX_SIDE}; got {text!r}.")
    return int(match[1]), int(match[2])


def _parse_pixel_format(text: str) -> str:
    fourcc = _PIXEL_FORMAT_ALIASES.get(text.upper(), text.upper())
    if not re.fullmatch(r"[A-Z0-9]{3,4}", fourcc):
        raise InputError(f"expected pixel format as a FourCC code, such as MJPG or YUYV; got {text!r}.")
    return fourcc
