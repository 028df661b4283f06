"""The live pipeline as a library: the caller's thread does what the monitor's does in `run`."""

import os
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from numbers import Integral, Real
from typing import Any, cast

from edgefsl.api import Recognizer
from edgefsl.errors import InputError
from edgefsl.imaging.conversion import ImageLike, convert_to_bgr
from edgefsl.imaging.geometry import Zone
from edgefsl.imaging.source_spec import get_source_id
from edgefsl.imaging.video_source import Frame, log_damaged_frames
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.frame_processor import FrameProcessor, FrameState, poll_snapshot, process_frames
from edgefsl.live.frame_reader import CapturedFrame, ConnectionState, FrameReader
from edgefsl.live.object_counter import ZoneCounts
from edgefsl.live.settings import CameraSettings, Settings, build_camera_settings
from edgefsl.live.typed_events import PipelineEvent, build_typed_event
from edgefsl.recognizer.arguments import check_flag, check_type, iterate_batch

Source = int | str | os.PathLike[str]
Frames = Iterable[ImageLike | tuple[ImageLike, float]]

_CAMERA_NAME = "camera"
_DEFAULT_FPS = 30.0
_MAX_NUMBER = 1e12  # excludes infinity, and a timestamp in milliseconds or less since 1970
_READER_SHUTDOWN_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.1


class Pipeline:
    """Turns the frames of one video at a time into events, as `edgefsl run` does. Use it from one thread.

    `zones` are zones or names of stored ones. None means a source's stored zones, and [] the whole frame.
    `name_after`, `unknown_after` and `left_after` are in seconds; None means the default of the settings file.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        *,
        detect: bool = False,
        zones: Iterable[Zone | str] | None = None,
        name_after: float | None = None,
        unknown_after: float | None = None,
        allow_for_hands: bool = True,
        left_after: float | None = None,
    ) -> None:
        check_type("recognizer", recognizer, Recognizer, "a Recognizer")
        check_flag("detect", detect)
        check_flag("allow_for_hands", allow_for_hands)
        for parameter, seconds in {
            "name_after": name_after,
            "unknown_after": unknown_after,
            "left_after": left_after,
        }.items():
            if seconds is not None:
                _check_number(parameter, seconds)
        self._recognizer = recognizer
        self._zones = None if zones is None else list(iterate_batch("zones", zones))
        for zone in self._zones or ():
            check_type("zones", zone, (Zone, str), "a list of zones or names of stored zones")
        steady = {"name_after": name_after, "unknown_after": unknown_after, "allow_for_hands": bool(allow_for_hands)}
        self._settings = Settings(name=_CAMERA_NAME).apply_overrides(
            {"detect": bool(detect), "steady": steady, "tracking": {"left_after": left_after}}
        )
        self._processor: FrameProcessor | None = None  # of the current video, or of the last one
        self._is_active = self._is_iterating = False
        self._events: list[PipelineEvent] = []

    @property
    def frame_state(self) -> FrameState | None:
        """The last frame with its results; None before the first, and while the camera is lost."""
        return self._processor.frame_state if self._processor else None

    @property
    def counts(self) -> dict[str | None, ZoneCounts]:
        """With `detect`, the counts of the current or last video, by zone name. None is the whole frame."""
        return self._processor.counter.counts if self._processor and self._processor.counter else {}

    def process_frame(self, image: ImageLike, timestamp: float | None = None) -> list[PipelineEvent]:
        """Process the next frame, and return its events. `timestamp` is in seconds; the default is the clock's time."""
        self._check_not_iterating()
        self._process_image(image, time.monotonic() if timestamp is None else timestamp)
        return self._pop_events()

    def end_video(self) -> list[PipelineEvent]:
        """Return the events of the video's end: every object leaves. The next frame starts a new video."""
        self._check_not_iterating()
        self._end_video()
        return self._pop_events()

    def iterate_events(
        self, source: Source | Frames, *, fps: float | None = None, with_frames: bool = False
    ) -> Generator[PipelineEvent | FrameState, None, None]:
        """Process a whole video, and yield its events. With `with_frames`, a FrameState follows each frame's events.

        `source` is as for `run --source`, or is an iterable of images or of (image, timestamp) pairs. Images without a
        timestamp are `fps` per second, by default 30. Closing the iterator closes the source.
        """
        check_flag("with_frames", with_frames)
        if fps is not None:
            _check_number("fps", fps)
            if not 0 < fps <= 1000:
                raise InputError(f"expected `fps` to be above 0 and at most 1000, got {fps}.")
        if isinstance(source, Integral | str | os.PathLike) and not isinstance(source, bool):
            if fps is not None:
                raise InputError("`fps` applies only to a list of images, since a source has timestamps. Remove it.")
            spec = str(source) if isinstance(source, Integral) else os.fsdecode(source)
            steps = self._read_source(build_camera_settings(spec, self._resolve_zones(get_source_id(spec))))
        else:
            steps = self._read_frames(iterate_batch("source", source), fps or _DEFAULT_FPS)
        return self._generate_events(steps, with_frames)

    def _generate_events(
        self, steps: Generator[bool, None, None], with_frames: bool
    ) -> Generator[PipelineEvent | FrameState, None, None]:
        """Yield the events after each of `steps`, which says whether it processed a frame."""
        self._check_not_iterating()
        if self._is_active:
            raise InputError(
                "the frames given to `process_frame` are still a video in progress. Call `end_video` first."
            )
        self._is_iterating = True
        try:
            with closing(steps):
                for has_frame in steps:
                    yield from self._pop_events()
                    if has_frame and with_frames and self.frame_state:
                        yield self.frame_state
        finally:
            self._end_video()  # completes `counts` if the caller stops early
            final_events, self._is_iterating = self._pop_events(), False
        yield from final_events

    def _read_frames(self, frames: Iterator[Any], fps: float) -> Generator[bool, None, None]:
        self._processor = None
        for index, item in enumerate(frames):
            image, timestamp = item if isinstance(item, tuple | list) and len(item) == 2 else (item, index / fps)
            self._process_image(image, timestamp, fps)
            yield True

    def _read_source(self, camera_settings: CameraSettings) -> Generator[bool, None, None]:
        item_available = threading.Event()
        reader = FrameReader(camera_settings, item_available, wait_for_device=False)
        settings = self._settings.model_copy(update={"cameras": {_CAMERA_NAME: camera_settings}})
        self._processor = camera = CameraPipeline(_CAMERA_NAME, settings, reader, self._emit_event)
        self._is_active = True
        self._sync_gallery(camera)  # a slow first fit must not delay the first frame
        reader.start()
        try:
            while camera.state is not ConnectionState.ENDED:
                item_available.clear()
                revision, item = self._sync_gallery(camera), camera.poll_reader()
                if isinstance(item, CapturedFrame):
                    process_frames(self._recognizer, [camera], revision)
                elif item is None:
                    item_available.wait(_POLL_INTERVAL_SECONDS)
                yield isinstance(item, CapturedFrame)
        finally:
            reader.stop()
            reader.join(time.monotonic() + _READER_SHUTDOWN_TIMEOUT_SECONDS)
            if reader.damaged_frame_count:
                log_damaged_frames(reader.name, reader.damaged_frame_count)

    def _process_image(self, image: ImageLike, timestamp: float, fps: float = _DEFAULT_FPS) -> None:
        _check_number("timestamp", timestamp)
        processor = self._processor if self._is_active else None
        if processor and processor.frame and timestamp < processor.frame.time:
            raise InputError(
                f"expected `timestamp` to be at least the previous frame's, {processor.frame.time}, got {timestamp}. "
                "Call `end_video` before another video."
            )
        if processor is None:
            zones = build_camera_settings(_CAMERA_NAME, self._resolve_zones(None)).zones
            processor = FrameProcessor(_CAMERA_NAME, self._settings, zones, None, self._emit_event)
        frame = Frame(convert_to_bgr(image), processor.frame_count, float(timestamp))
        processor.check_frame_size(frame)
        revision = self._sync_gallery(processor)
        self._processor, self._is_active = processor, True
        processor.accept_frame(frame, fps)
        process_frames(self._recognizer, [processor], revision)

    def _end_video(self) -> None:
        if self._processor and self._is_active:
            self._is_active = False
            self._processor.end_stream()

    def _sync_gallery(self, processor: FrameProcessor) -> int:
        snapshot = poll_snapshot(self._recognizer, self._settings.detect)
        processor.sync_gallery(snapshot)
        return snapshot.revision

    def _resolve_zones(self, source_id: str | None) -> list[Zone] | None:
        if self._zones is None:
            return None
        snapshot = self._recognizer.get_current_snapshot()
        return [snapshot.get_zone(zone, source_id) if isinstance(zone, str) else zone for zone in self._zones]

    def _check_not_iterating(self) -> None:
        if self._is_iterating:
            raise InputError(
                "this pipeline has an open `iterate_events`. Close it, or use one pipeline for each video."
            )

    def _emit_event(self, kind: str, **values: Any) -> None:
        if event := build_typed_event(kind, values):
            self._events.append(event)

    def _pop_events(self) -> list[PipelineEvent]:
        events, self._events = self._events, []
        return events


def _check_number(parameter: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(cast(float, value)) < _MAX_NUMBER:
        raise InputError(f"expected `{parameter}` to be a number below {_MAX_NUMBER:g}, got {value!r:.40}.")
