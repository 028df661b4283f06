"""Opening USB cameras and capture boards, and negotiating their mode."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import cv2

from edgefsl.errors import SourceError
from edgefsl.imaging.camera_mode import CameraMode

# With CAP_ANY, JetPack's OpenCV selects GStreamer, which sets no size, and a webcam's largest mode can be very slow.
_CAMERA_API = cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY
# Tried in order. MJPG is first because two uncompressed cameras can exceed the bandwidth of one USB 2 bus.
# The last two are for capture boards that accept OpenCV's initial 640x480 and then deliver no frame.
_DEFAULT_MODES = (
    CameraMode(pixel_format="MJPG"),
    CameraMode(),
    CameraMode(1920, 1080, pixel_format="MJPG"),
    CameraMode(1280, 720, pixel_format="MJPG"),
)


def find_cameras() -> list[int]:
    """Return the indices of the cameras that open."""
    return [index for index in range(10) if cv2.VideoCapture(index, _CAMERA_API).isOpened()]


def open_usb_camera(index: int, requested: CameraMode) -> tuple[cv2.VideoCapture, CameraMode]:
    """Return a capture that delivers frames, and its actual mode. Defaults fill the unset fields of `requested`."""
    specified = {field: value for field, value in vars(requested).items() if value is not None}
    failed_modes: list[CameraMode] = []
    for candidate in dict.fromkeys(replace(default, **specified) for default in _DEFAULT_MODES):
        capture = _open_device(index)
        actual = _apply_mode(capture, candidate)
        if actual not in failed_modes:
            if capture.grab():  # the driver reserves bus bandwidth only when streaming starts
                return capture, actual
            failed_modes.append(actual)
        capture.release()
    raise SourceError(
        f"camera {index} opened but gave no frame in these modes: {'; '.join(map(str, failed_modes))}. "
        "Close other programs that use it, or move it to another USB bus, or select a mode from "
        f"`v4l2-ctl -d {index} --list-formats-ext` with --resolution, --fps and --pixel-format."
    )


def _apply_mode(capture: cv2.VideoCapture, mode: CameraMode) -> CameraMode:
    """Return the mode that the driver selected. The format limits the sizes, and the size limits the frame rates."""
    if mode.pixel_format:
        capture.set(cv2.CAP_PROP_FOURCC, int.from_bytes(mode.pixel_format.ljust(4).encode(), "little"))
    if mode.width and mode.height:
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, mode.width)
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, mode.height)
    if mode.fps:
        capture.set(cv2.CAP_PROP_FPS, mode.fps)
    return read_capture_mode(capture)


def read_capture_mode(capture: cv2.VideoCapture) -> CameraMode:
    width, height, fps, fourcc = (
        max(0, capture.get(key))
        for key in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FPS, cv2.CAP_PROP_FOURCC)
    )
    pixel_format = int(fourcc).to_bytes(8, "little").decode("ascii", "ignore").strip("\0 ")
    return CameraMode(int(width) or None, int(height) or None, round(fps, 3) or None, pixel_format or None)


def _open_device(index: int) -> cv2.VideoCapture:
    capture = cv2.VideoCapture(index, _CAMERA_API)
    if capture.isOpened():
        return capture
    device = Path(f"/dev/video{index}")
    if device.exists() and not os.access(device, os.R_OK | os.W_OK):
        advice = f"You may not use {device}. Run `sudo usermod -aG video $USER`, then log in again."
    elif available_indices := find_cameras():
        advice = f"Cameras found: {', '.join(map(str, available_indices))}. Try --camera {available_indices[0]}."
    else:
        advice = (
            "No free camera was found. Plug one in and close programs that use it, "
            "or use --source csi://0 for a Jetson's ribbon camera, or --source VIDEO."
        )
    raise SourceError(f"camera {index} did not open. {advice}")
