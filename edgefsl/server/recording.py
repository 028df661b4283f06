"""Enrollment from a camera that the monitor is reading, between a start request and a finish request."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from edgefsl.api import Recognizer
from edgefsl.enrollment.frame_selection import FrameSampler
from edgefsl.enrollment.guided import build_locator, can_propose_objects, enroll_take
from edgefsl.enrollment.object_location import ObjectLocator
from edgefsl.errors import EdgeFSLError, SourceError
from edgefsl.imaging.geometry import Box, Zone
from edgefsl.imaging.video_source import Frame
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.frame_reader import CapturedFrame
from edgefsl.recognizer import EnrollReport

MAX_SECONDS = 30.0
_FINISH_TIMEOUT_SECONDS = 60.0  # after MAX_SECONDS; a disconnected client's recording is then discarded
_SAMPLING_FPS = 15.0
_PREVIEW_PAUSE_SECONDS = 0.15


class LiveRecording:
    """Samples a camera's frames, cropped to `zone`, for the class `name`. No zone is stored.

    It starts with `earlier_frames`. Frames before `start_time`, a time.monotonic() value, are omitted.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        name: str | None,
        camera: CameraPipeline,
        zone: Zone | None,
        shot_count: int,
        earlier_frames: Sequence[CapturedFrame],
        start_time: float,
    ) -> None:
        self.camera = camera
        self.object_box: Box | None = None  # in the pixels of a recent frame, while a preview is requested
        self._recognizer, self._name, self._zone = recognizer, name, zone
        self._sampler: FrameSampler | None = FrameSampler(camera.name, shot_count)  # None once it has expired
        self._failed_at, self._failure = math.inf, ""
        self._stopped = threading.Event()
        self._preview_thread = threading.Thread(target=self._locate_object, name="recording preview", daemon=True)
        self._thread = threading.Thread(
            target=self._sample_frames, args=(list(earlier_frames), start_time), name="recording", daemon=True
        )
        self._thread.start()

    def request_preview(self) -> None:
        """Keep `object_box` up to date until the recording ends. Call it from one thread only."""
        if self._name is not None and self._preview_thread.ident is None:
            self._preview_thread.start()

    def finish_enrollment(self, end_time: float | None) -> EnrollReport:
        """Stop recording, and enroll the best of the frames up to `end_time`, a time.monotonic() value."""
        self.close()
        end_time = time.monotonic() if end_time is None else end_time
        if (sampler := self._sampler) is None:
            raise SourceError("the recording was not finished in time. Nothing was enrolled.")
        if self._failed_at <= end_time:
            raise SourceError(f"{self._failure} Nothing was enrolled.")
        sampler.drop_frames_after(end_time)
        if not sampler.candidate_count:
            raise SourceError(f"no frame of {self.camera.name} was recorded. Nothing was enrolled. Record for longer.")
        can_locate = self._name is not None and can_propose_objects(self._recognizer)
        return enroll_take(self._recognizer, self._name, sampler, self.camera.name, can_locate=can_locate)[0]

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()
        if self._preview_thread.is_alive():
            self._preview_thread.join()

    def _sample_frames(self, pending_frames: list[CapturedFrame], start_time: float) -> None:
        deadline, last_index = time.monotonic() + MAX_SECONDS, -1
        assert self._sampler
        try:
            while time.monotonic() < deadline:
                current = self.camera.captured_frame
                for captured in filter(None, [*pending_frames, current]):
                    if captured.frame.index > last_index and captured.captured_at >= start_time:
                        last_index = captured.frame.index
                        self._sampler.add_frame(self._crop_frame(captured), None)
                pending_frames.clear()
                if current is None:
                    raise SourceError(f"{self.camera.name} stopped during the recording.")
                if self._stopped.wait(1 / _SAMPLING_FPS):
                    return
        except EdgeFSLError as error:
            self._failed_at, self._failure = time.monotonic(), str(error)
        if not self._stopped.wait(_FINISH_TIMEOUT_SECONDS):
            self._sampler = None
            self._stopped.set()

    def _crop_frame(self, captured: CapturedFrame) -> Frame:
        image = captured.frame.image
        return Frame(self._zone.crop_image(image) if self._zone else image, captured.frame.index, captured.captured_at)

    def _locate_object(self) -> None:
        locator: ObjectLocator | None = None
        left, top = (self._zone.x, self._zone.y) if self._zone else (0, 0)
        with suppress(EdgeFSLError):  # `finish_enrollment` reports what prevents enrollment
            while (captured := self.camera.captured_frame) and not self._stopped.is_set():
                image = self._crop_frame(captured).image
                locator = locator or build_locator(self._recognizer, [image], [])
                fractions = locator.locate_in_frame(image)
                box = fractions and fractions.scale_axes(image.shape[1], image.shape[0])
                self.object_box = box and Box(left + box.x, top + box.y, *box.size)
                self._stopped.wait(_PREVIEW_PAUSE_SECONDS)
