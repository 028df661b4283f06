"""Cameras, streams, GStreamer pipelines and video files, behind one reader."""

import logging
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgefsl.errors import InputError, SourceError
from edgefsl.imaging import gstreamer
from edgefsl.imaging.camera_mode import CameraMode, log_camera_mode
from edgefsl.imaging.capture_reader import Capture, CaptureReader
from edgefsl.imaging.conversion import convert_to_bgr
from edgefsl.imaging.ffmpeg_capture import open_stream, open_video_file
from edgefsl.imaging.opencv_logging import silence_opencv_logs
from edgefsl.imaging.redaction import redact_credentials as redact_credentials
from edgefsl.imaging.source_spec import get_source_id, is_file, parse_camera_index, parse_csi_sensor_id, validate_mode
from edgefsl.imaging.usb_camera import find_cameras as find_cameras
from edgefsl.imaging.usb_camera import open_usb_camera

VIDEO_SUFFIXES = frozenset(
    """.264 .265 .3gp .asf .avi .flv .h264 .h265 .hevc .m2t .m2ts .m4v .mjpeg .mjpg .mkv .mov .mp4 .mpeg .mpg .mts .ogv
    .ts .webm .wmv""".split()
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Frame:
    image: np.ndarray  # (height, width, 3), BGR
    index: int
    time: float  # seconds: the clock's for a live source, the frame's own timestamp for a file


class VideoSource:
    """An open source of frames.

    `spec` is a camera number, /dev/videoN, csi://N, a URL, a GStreamer pipeline or a video file.
    `mode` is the request for a local camera; the attribute `mode` is what the camera provides, and None for others.
    A file starts at `start_time` seconds. Damaged frames are skipped, and with `log_damage`, `close` logs their count.
    `source_id` identifies the source as the owner of stored zones.
    """

    source_id: str | None = None  # None in a subclass whose frames come from no identifiable source

    def __init__(
        self,
        spec: int | str | os.PathLike[str],
        mode: CameraMode | None = None,
        *,
        start_time: float | None = None,
        log_damage: bool = True,
    ) -> None:
        text = str(spec) if isinstance(spec, int) else os.fspath(spec)
        validate_mode(text, mode)
        silence_opencv_logs()
        if start_time is not None and not 0 <= start_time < math.inf:
            raise InputError(f"expected a start time of 0 seconds or more, got {start_time:g}.")
        self._path = Path(text).absolute() if not isinstance(spec, int) and is_file(text) else None
        if self._path:
            self.name = text
        else:
            camera_index = parse_camera_index(text)
            self.name = redact_credentials(text) if camera_index is None else f"camera {camera_index}"
        self.source_id = get_source_id(spec)
        self._spec, self._requested_mode = text, mode
        self._start_time, self._log_damage = start_time, log_damage
        self._reader, self.mode = self._open_reader()
        self.is_live, self.fps = self._reader.is_live, self._reader.fps
        self.reported_frame_count = self._reader.reported_frame_count
        if self.is_live and start_time is not None:
            self.close()
            raise InputError(f"a start time applies only to a video file, and {self.name} is live. Remove it.")
        if self.mode:
            log_camera_mode(self.name, self.mode, mode)

    @property
    def damaged_frame_count(self) -> int:
        """Frames skipped as damaged or missing. For a file, the count is complete after `close`."""
        return self._reader.damaged_frame_count

    def __iter__(self) -> Iterator[Frame]:
        has_frame = self._reader.grab_frame() and self._skip_to_start()
        if not has_frame or (image := self._reader.retrieve_image()) is None:
            cause = "another program may be using it" if self.is_live else "it is empty or damaged"
            raise SourceError(f"{self.name} opened but gave no frame: {cause}.")
        while image is not None:
            yield Frame(convert_to_bgr(image), self._reader.index, self._reader.time)
            image = self._reader.retrieve_image() if self._reader.grab_frame() else None

    def skip_frame(self) -> bool:
        """Advance by one frame without converting it, which is much of the cost of reading. False at the end."""
        return self._reader.grab_frame()

    def close(self) -> None:
        self._reader.close()
        if self._log_damage and self.damaged_frame_count:
            self._log_damage = False
            log_damaged_frames(self.name, self.damaged_frame_count)

    def _open_reader(self) -> tuple[CaptureReader, CameraMode | None]:
        if self._path:
            return CaptureReader(open_video_file(encode_opencv_path(self._path), self.name), self._path), None
        capture, mode = _open_capture(self._spec, self.name, self._requested_mode or CameraMode())
        return CaptureReader(capture, None), mode

    def _skip_to_start(self) -> bool:
        """From the first frame, advance to the first at or after the start time. False if none decodes."""
        if not self._start_time:
            return True
        if not self._reader.seek_before(self._start_time):
            self._reader.close()
            self._reader, _ = self._open_reader()
            if not self._reader.grab_frame():
                return False
        while self._reader.time < self._start_time:
            if not self._reader.grab_frame():
                raise SourceError(
                    f"the start time is {self._start_time:g} s, but the last frame of {self.name} is at "
                    f"{self._reader.time:.2f} s. Give an earlier one."
                )
        return True

    def __enter__(self) -> "VideoSource":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def log_damaged_frames(source_name: str, frame_count: int) -> None:
    log.warning("%s: skipped %d damaged or missing frame%s.", source_name, frame_count, "" if frame_count == 1 else "s")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_network_source(spec: str) -> bool:
    return bool(re.match(r"(?!csi:|file:)\w+://", spec))


def encode_opencv_path(path: Path) -> str:
    """OpenCV crashes on a path that is not valid UTF-8."""
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError:
        raise SourceError(f"the path {str(path)!a} is not valid UTF-8, which video needs. Rename it.") from None


def _open_capture(spec: str, name: str, requested: CameraMode) -> tuple[Capture, CameraMode | None]:
    """Open a source other than a file. Return the capture and, for a local camera, its actual mode."""
    if (camera_index := parse_camera_index(spec)) is not None:
        return open_usb_camera(camera_index, requested)
    if (sensor_id := parse_csi_sensor_id(spec)) is not None:
        return gstreamer.open_csi_camera(sensor_id, requested)
    if re.match(r"\w+://", spec):
        return _open_url(spec, name), None
    if "!" in spec:
        return gstreamer.open_pipeline(spec, name), None
    raise SourceError(
        f"{name}: no such video file. Give a video, a camera number, a URL, csi://0 or a GStreamer pipeline."
    )


def _open_url(url: str, name: str) -> Capture:
    if url.startswith(("http://", "https://")):
        from edgefsl.imaging.http_camera import open_http_camera  # importing httpx would slow every other command

        return open_http_camera(url, name) or open_stream(url, name)
    if not gstreamer.supports_hardware_decoding(url):
        return open_stream(url, name)
    if (capture := gstreamer.open_hardware_rtsp(url)) is not None:
        log.info("Decoding %s with the hardware decoder.", name)
        return capture
    capture = open_stream(url, name)  # raises if the stream is down, which is no fault of the decoder
    log.warning("The hardware decoder (H.264, H.265) failed on %s. Decoding with FFmpeg on the CPU.", name)
    return capture
