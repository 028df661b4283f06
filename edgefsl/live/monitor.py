"""The live loop: one frame from each camera, one batch through the engine, and events to the sinks."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from edgefsl.api import Recognizer
from edgefsl.errors import EdgeFSLError
from edgefsl.imaging.video_source import log_damaged_frames
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.detector_refitter import DetectorRefitter
from edgefsl.live.events import get_utc_timestamp
from edgefsl.live.frame_processor import process_frames
from edgefsl.live.frame_reader import CapturedFrame, ConnectionState, FrameReader
from edgefsl.live.settings import Settings
from edgefsl.live.sinks.base import Sink
from edgefsl.recognizer.detector import FittedDetector

if TYPE_CHECKING:
    from edgefsl.live.follower import GalleryFollower

_POLL_INTERVAL_SECONDS = 0.1  # between checks for a gallery change or a stop request
_REPORT_INTERVAL_SECONDS = 10.0  # minimum between two reports of dropped events, or of damaged frames
_STALL_TIMEOUT_SECONDS = 10.0
_WATCHDOG_INTERVAL_SECONDS = 0.5
_SINK_SHUTDOWN_TIMEOUT_SECONDS = 3.0
_READER_SHUTDOWN_TIMEOUT_SECONDS = 1.0

log = logging.getLogger(__name__)

Observer = Callable[[CameraPipeline], None]  # called on the monitor's thread after each frame


class Monitor:
    """Recognizes the cameras of `settings` until `stop` is called or every file has ended."""

    def __init__(
        self, recognizer: Recognizer, settings: Settings, sinks: Sequence[Sink] = (), wait_for_devices: bool = False
    ) -> None:
        self.recognizer, self.name, self.sinks = recognizer, settings.name, list(sinks)
        self.detect = settings.detect
        self.observers: list[Observer] = []
        self.revision = -1  # of the gallery
        self.gallery_id: str | None = None  # its `content_id`
        self.follower: GalleryFollower | None = None
        self.detector_refitter: DetectorRefitter | None = None  # None: a refit pauses the loop
        self._reported_follow_problem: str | None = ""  # empty until the first report
        self.last_poll_time = time.monotonic()
        self.stopping = False
        self.has_blocked_reader = False  # after `run_loop`: whether a capture thread is still blocked in its driver
        self._is_looping = False
        self._item_available, self._loop_ended = threading.Event(), threading.Event()
        self._watchdog = threading.Thread(target=self._report_stalls, name="watchdog", daemon=True)
        self._sequence_numbers, self._event_lock = itertools.count(1), threading.Lock()
        self._reported_drop_counts: dict[Sink, int] = {}
        self._reported_damage_counts: dict[CameraPipeline, int] = {}
        self._next_drop_report_time = self._next_damage_report_time = -math.inf
        self.cameras: dict[str, CameraPipeline] = {}
        for name, camera_settings in settings.cameras.items():
            reader = FrameReader(camera_settings, self._item_available, wait_for_devices)
            self.cameras[name] = CameraPipeline(name, settings, reader, self._emit_event)

    @property
    def is_stalled(self) -> bool:
        """Whether the loop has not iterated for `_STALL_TIMEOUT_SECONDS`. False during start-up and shutdown."""
        return self._is_looping and time.monotonic() - self.last_poll_time > _STALL_TIMEOUT_SECONDS

    def get_detector(self) -> FittedDetector:
        """Return the detector that frames go through. Thread-safe."""
        return (self.detector_refitter or self.recognizer).get_detector()

    def stop(self) -> None:
        """Request the end of `run_loop`. Safe in a signal handler, since it takes no lock."""
        self.stopping = True

    def run_loop(self) -> None:
        """Run until stopped. Afterwards, raise EdgeFSLError if a write to a local file lost an event."""
        cameras = list(self.cameras.values())
        for sink in self.sinks:
            sink.start()
        self._watchdog.start()
        start_time = time.monotonic()
        try:
            self._emit_event(
                "started", cameras=list(self.cameras), model=self.recognizer.model.manifest.name, detect=self.detect
            )
            # The first match may embed the whole gallery, which is start-up time and not a stall.
            blank_image = np.zeros((1, 1, 3), np.uint8)
            if self.detect:
                self.recognizer.detect(blank_image)
            else:
                self.recognizer.match_many([(blank_image, None)])
            self._sync_gallery()
            self._report_follow_state()
            for camera in cameras:
                camera.reader.start()
            self.last_poll_time, self._is_looping = time.monotonic(), True
            while not self.stopping and any(camera.state is not ConnectionState.ENDED for camera in cameras):
                self._run_iteration(cameras)
        finally:
            self._is_looping = False
            self._stop_workers(cameras, time.monotonic() - start_time)
        for sink in self.sinks:
            if sink.write_error:
                raise EdgeFSLError(f"cannot write {sink.name}: {sink.write_error} Events lost: {sink.dropped_count}.")

    def _run_iteration(self, cameras: Sequence[CameraPipeline]) -> None:
        self._item_available.clear()
        if not self._process_frames(cameras):
            self._item_available.wait(_POLL_INTERVAL_SECONDS)
        if time.monotonic() - self.last_poll_time >= _POLL_INTERVAL_SECONDS:
            self._sync_gallery()
            self._report_follow_state()
            if time.monotonic() >= self._next_drop_report_time:
                self._report_drops()
            if time.monotonic() >= self._next_damage_report_time:
                self._report_damage()
            self.last_poll_time = time.monotonic()

    def _process_frames(self, cameras: Sequence[CameraPipeline]) -> bool:
        """Process one frame or status change of each camera. Return False if no camera had any."""
        items = [camera.poll_reader() for camera in cameras]
        pending_cameras = [
            camera for camera, item in zip(cameras, items, strict=True) if isinstance(item, CapturedFrame)
        ]
        process_frames(self.recognizer, pending_cameras, self.revision, self.get_detector)
        for camera in pending_cameras:
            for observer in self.observers:
                observer(camera)
        return any(items)

    def _sync_gallery(self) -> None:
        """Pass a new revision, which includes a change of stored settings, to the cameras."""
        snapshot = self.get_detector().snapshot if self.detect else self.recognizer.get_classifier().snapshot
        if snapshot.revision == self.revision:
            return
        self.revision, self.gallery_id = snapshot.revision, snapshot.content_id
        self._emit_event("gallery", revision=snapshot.revision, id=self.gallery_id, classes=len(snapshot.classes))
        for camera in self.cameras.values():
            camera.sync_gallery(snapshot)

    def _emit_event(self, kind: str, **fields: object) -> None:
        with self._event_lock:  # the watchdog emits too, and sinks must receive events in sequence order
            sequence_number = next(self._sequence_numbers)
            event = {"event": kind, "time": get_utc_timestamp(), "device": self.name, "sequence": sequence_number}
            event |= fields
            for sink in self.sinks:
                sink.send_event(event)

    def _report_stalls(self) -> None:
        """On the watchdog thread: emit a `health` event whenever `is_stalled` changes."""
        was_stalled = False
        while not self._loop_ended.wait(_WATCHDOG_INTERVAL_SECONDS):
            if self.is_stalled != was_stalled:
                was_stalled = not was_stalled
                self._emit_event("health", stalled=was_stalled)
                if was_stalled:
                    log.warning("Recognition has stalled for %g s, so labels may be outdated.", _STALL_TIMEOUT_SECONDS)
                else:
                    log.info("Recognition has resumed.")

    def _report_follow_state(self) -> None:
        follower = self.follower
        if follower and follower.poll_count and (problem := follower.problem) != self._reported_follow_problem:
            self._reported_follow_problem = problem
            self._emit_event("follow", source=follower.source_name, problem=problem)

    def _report_drops(self) -> None:
        for sink in self.sinks:
            total = sink.dropped_count
            if event_count := total - self._reported_drop_counts.get(sink, 0):
                self._reported_drop_counts[sink] = total
                self._next_drop_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
                log.warning("%s is not keeping up. Events dropped so far: %d.", sink.name, total)
                self._emit_event("dropped", sink=sink.kind, count=event_count, total=total)

    def _report_damage(self) -> None:
        for camera in self.cameras.values():
            total = camera.reader.damaged_frame_count
            if frame_count := total - self._reported_damage_counts.get(camera, 0):
                self._reported_damage_counts[camera] = total
                self._next_damage_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
                log_damaged_frames(camera.name, frame_count)
                self._emit_event("damaged", camera=camera.name, count=frame_count, total=total)

    def _drain_sink(self, sink: Sink, deadline: float) -> None:
        """Wait for `sink` until `deadline`. Unless `stop` was called, each delivery extends the deadline."""
        while not sink.wait_until_drained(_POLL_INTERVAL_SECONDS):
            if not self.stopping:
                progress_time = time.monotonic() if sink.blocks_shutdown else sink.delivered_at
                deadline = max(deadline, progress_time + _SINK_SHUTDOWN_TIMEOUT_SECONDS)
            if time.monotonic() > deadline:
                return

    def _stop_workers(self, cameras: Sequence[CameraPipeline], elapsed_seconds: float) -> None:
        self._loop_ended.set()
        self._watchdog.join(_READER_SHUTDOWN_TIMEOUT_SECONDS)
        for camera in cameras:
            camera.reader.stop()
        counts = [entry for camera in cameras for entry in _end_counting(camera)]
        self._report_damage()
        self._emit_event(
            "stopped",
            seconds=round(elapsed_seconds, 3),
            frames=sum(camera.frame_count for camera in cameras),
            skipped=sum(camera.reader.skipped_frame_count for camera in cameras),
            damaged=sum(camera.reader.damaged_frame_count for camera in cameras),
            inferences=sum(camera.inference_count for camera in cameras),
            dropped={sink.kind: sink.dropped_count for sink in self.sinks if sink.dropped_count},
            **({"counts": counts} if self.detect else {}),
        )
        end_time = time.monotonic()
        for sink in self.sinks:
            sink.request_shutdown()
        for sink in self.sinks:
            self._drain_sink(sink, end_time + _SINK_SHUTDOWN_TIMEOUT_SECONDS)
            if lost_count := sink.discard_pending_events():
                log.warning("Events that never reached %s: %d.", sink.name, lost_count)
        join_results = [camera.reader.join(end_time + _READER_SHUTDOWN_TIMEOUT_SECONDS) for camera in cameras]
        self.has_blocked_reader = not all(join_results)
        self.stopping = True
        if self.detector_refitter:
            self.detector_refitter.close()


def _end_counting(camera: CameraPipeline) -> list[dict[str, object]]:
    """End the objects of `camera`, and return each zone's totals, with the current counts of the last frame."""
    if camera.counter is None:
        return []
    camera.counter.end_objects("end")
    last_counts, entries = camera.frame_state.counts if camera.frame_state else {}, []
    for zone_name, counts in camera.counter.counts.items():
        last_current = last_counts.get(zone_name, counts).current
        counts = replace(counts, current={label: last_current.get(label, 0) for label in counts.current})
        entries.append({"camera": camera.name, "zone": zone_name, **counts.to_dict()})
    return entries
