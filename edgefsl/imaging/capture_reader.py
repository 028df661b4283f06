"""Reading an open capture past damaged frames, and counting them."""

import math
import time
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from edgefsl.imaging.camera_mode import MAX_FPS
from edgefsl.imaging.containers import has_broken_matroska_structure, is_avi, is_truncated, read_mp4_video_duration
from edgefsl.imaging.ffmpeg_capture import NETWORK_TIMEOUT
from edgefsl.imaging.timeline import Timeline

# OpenCV fails alike for a damaged packet and for the end of the input. Only retrying tells them apart.
_MIN_RETRY_COUNT, _MAX_RETRY_COUNT = 100, 200_000
_RETRY_TIMEOUT = 0.9 * NETWORK_TIMEOUT  # seconds; a read that timed out is not retried
_MAX_EDIT_ROUNDING_FRAMES = 1  # an MP4 edit list may start or end within a frame
_SEEK_MARGIN = 5.0  # seconds; OpenCV seeks by the average frame rate, so it is inexact


class Capture(Protocol):
    def get(self, key: int, /) -> float: ...
    def grab(self) -> bool: ...
    def retrieve(self) -> tuple[bool, Any]: ...
    def release(self) -> None: ...


class CaptureReader:
    """`path` is that of a local file, and None for any other source."""

    def __init__(self, capture: Capture, path: Path | None) -> None:
        self._capture, self._path = capture, path
        frame_count, fps = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        self.reported_frame_count = int(frame_count) if 0 < frame_count < 1e8 else None  # often an estimate
        self.is_live = path is None and self.reported_frame_count is None
        self.fps = fps if math.isfinite(fps) and 0 < fps <= MAX_FPS else 30.0
        self.index = -1  # of the current frame
        self.damaged_frame_count = 0
        self._timeline = Timeline(self.fps)
        self._has_ended = self._has_seeked = False

    @property
    def time(self) -> float:
        """Seconds: the monotonic clock's for a live source, and from the first frame for a recording."""
        return time.monotonic() if self.is_live else self._timeline.time

    def grab_frame(self) -> bool:
        """Advance to the next intact frame without converting it. Return False at the end of the input."""
        if self._has_ended:
            return False
        deadline = math.inf if self._path else time.monotonic() + _RETRY_TIMEOUT
        remaining_count = (self.reported_frame_count or 0) - self.index
        for failure_count in range(min(max(_MIN_RETRY_COUNT, remaining_count), _MAX_RETRY_COUNT)):
            if self._capture.grab():
                self.index += 1
                self.damaged_frame_count += failure_count
                if not self.is_live:
                    self._timeline.advance_to(self._read_timestamp())
                return True
            if time.monotonic() > deadline:
                break
        self._has_ended = True
        return False

    def retrieve_image(self) -> np.ndarray | None:
        """Return the current frame or, if it does not decode, the next that does. None at the end of the input."""
        for _ in range(_MIN_RETRY_COUNT):
            try:
                is_decoded, image = self._capture.retrieve()
            except cv2.error:  # the V4L2 backend raises on an empty MJPG buffer
                is_decoded, image = False, None
            if is_decoded and image is not None:
                return image
            self.damaged_frame_count += 1
            if not self.grab_frame():
                break
        return None

    def seek_before(self, start_time: float) -> bool:
        """From the first frame, seek to shortly before `start_time`. On False, the file must be opened again."""
        if (
            start_time < 2 * _SEEK_MARGIN
            or not self.reported_frame_count
            or not isinstance(self._capture, cv2.VideoCapture)
        ):
            return True
        self._capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * (start_time - _SEEK_MARGIN))
        if not self._capture.grab():
            return False
        self._timeline.seek_to(self._read_timestamp())
        self.index, self._has_seeked = round(self.time * self.fps), True
        return 0 < self.time <= start_time

    def close(self) -> None:
        """Release the capture, and complete `damaged_frame_count` with the frames that the demuxer dropped."""
        self._capture.release()
        if not self.is_live:
            self.damaged_frame_count = max(self.damaged_frame_count, self._estimate_missing_frames())

    def _estimate_missing_frames(self) -> int:
        """Neither a gap nor a shortfall proves damage: variable rates, edit lists and longer audio cause them too."""
        gap_count = self._timeline.gap_frame_count if self._timeline.is_constant_rate else 0
        if not self._has_ended or self.reported_frame_count is None:
            return gap_count
        shortfall = max(0, self.reported_frame_count - self.index - 1)
        if self._path and shortfall and self._path.exists():
            has_exact_count = is_avi(self._path) and self._timeline.is_constant_rate and not self._has_seeked
            if has_exact_count or is_truncated(self._path) or has_broken_matroska_structure(self._path):
                return shortfall
            if duration := read_mp4_video_duration(self._path):
                tail_count = round((duration - self.time) * self.fps) - 1
                gap_count += tail_count if tail_count > _MAX_EDIT_ROUNDING_FRAMES else 0
        return min(gap_count, shortfall)

    def _read_timestamp(self) -> float:
        return self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
