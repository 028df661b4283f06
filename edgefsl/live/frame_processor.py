"""From one video's frames to events. `run`, `serve` and `edgefsl.Pipeline` all process frames here."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from edgefsl.api import Recognizer
from edgefsl.gallery.store import Gallery, GallerySnapshot
from edgefsl.imaging.geometry import Zone
from edgefsl.imaging.video_source import Frame
from edgefsl.live.events import EventEmitter, get_zone_box
from edgefsl.live.object_counter import ObjectCounter, TrackedObject, ZoneCounts
from edgefsl.live.occlusion import EDGE_CROP_COUNT, make_edge_crops, select_unoccluded_match
from edgefsl.live.settings import Settings
from edgefsl.live.zone_state import ZoneState
from edgefsl.recognizer import Match
from edgefsl.recognizer.detector import FittedDetector
from edgefsl.recognizer.labels import round_score

_IDLE_DELAY_SECONDS = 1.0  # without motion, after which frames may be skipped


@dataclass(frozen=True, eq=False)
class FrameState:
    """A frame with its results. With detection it has `objects` and `counts`, and otherwise `matches`."""

    image: np.ndarray = field(repr=False)  # BGR
    index: int
    time: float  # seconds
    zones: list[Zone]  # empty for the whole frame
    matches: list[Match]  # one for each zone, with its debounced label
    objects: list[TrackedObject]
    counts: dict[str | None, ZoneCounts]  # by zone name


class FrameProcessor:
    """Labels each zone of a video, or with `settings.detect`, counts the objects in it.

    `zones` replaces the stored zones of `source_id`. Only one thread modifies the processor. Others may read `frame`,
    `frame_state` and `zone_states`, which are replaced whole.
    """

    def __init__(
        self, name: str, settings: Settings, zones: list[Zone] | None, source_id: str | None, emit_event: EventEmitter
    ) -> None:
        self.name, self.source_id = name, source_id
        self.frame: Frame | None = None  # None before the first frame and during an outage
        self.frame_state: FrameState | None = None  # of the last frame whose processing is complete
        self.size: tuple[int, int] | None = None  # width, height
        self.zone_states: list[ZoneState] = []
        self.counter = ObjectCounter(name, settings.tracking.left_after, emit_event) if settings.detect else None
        self.frame_count = self.inference_count = 0
        self._configured_zones = zones
        self._snapshot: GallerySnapshot | None = None
        self._class_names: Collection[str] = ()
        self._debounce_settings, self._emit_event = settings.steady, emit_event
        self._frame_index, self._frame_interval = 0, 0.0

    @property
    def zones_are_fixed(self) -> bool:
        return self._configured_zones is not None

    @property
    def is_idle(self) -> bool:
        """Whether the scene and its results have been static for so long that frames may be skipped."""
        if self.frame is None:
            return False
        idle_since = self.frame.time - _IDLE_DELAY_SECONDS
        if self.counter:
            return self.counter.tracker.changed_at < idle_since
        return all(state.is_stable and state.moved_at < idle_since for state in self.zone_states)

    def sync_gallery(self, snapshot: GallerySnapshot) -> None:
        """Take the classes and the stored zones from a new `snapshot`, and match every zone on the next frame."""
        if self._snapshot and self._snapshot.revision == snapshot.revision:
            return
        self._snapshot, self._class_names = snapshot, snapshot.classes.keys()
        self._rebuild_zones()
        for zone_state in self.zone_states:
            zone_state.gallery_changed = True

    def check_frame_size(self, frame: Frame) -> None:
        """Raise InputError if the configured zones cannot apply to `frame`."""
        if (size := (frame.image.shape[1], frame.image.shape[0])) != self.size:
            for zone in self._configured_zones or ():
                zone.scale_to_frame(size)

    def accept_frame(self, frame: Frame, fps: float) -> None:
        """Make `frame` the current frame, for `process_frames`. `fps` gives the duration of a first frame."""
        self._frame_interval = frame.time - self.frame.time if self.frame else 1 / fps
        self.frame, self._frame_index = frame, frame.index
        size = frame.image.shape[1], frame.image.shape[0]
        if size != self.size:
            if self.counter and self.size:
                self.counter.end_objects("camera")
            self.size = size
            self._rebuild_zones(is_resized=True)

    def end_stream(self) -> None:
        """Emit the events that the end of the video causes."""
        if self.counter:
            self.counter.end_objects("end")
        for zone_state in self.zone_states:  # a video shorter than `name_after` still gets a label event
            if zone_state.match and not zone_state.debouncer.is_initialized:
                zone_state.debouncer.set_label(zone_state.match.label)
                self._emit_label_event(zone_state, None, "seen")

    def clear_results(self) -> None:
        """End every label and object, because the camera is lost."""
        self.frame = self.frame_state = None
        if self.counter:
            self.counter.end_objects("camera")
        for zone_state in self.zone_states:
            self._clear_label(zone_state, "camera")
        self.zone_states = [ZoneState(zone_state.zone, self._debounce_settings) for zone_state in self.zone_states]

    def count_objects(self, detector: FittedDetector, gallery: Gallery) -> None:
        """Track the objects of the current frame, and emit object events."""
        assert self.frame
        assert self.counter
        self._complete_frame(self.counter.process_frame(self.frame, detector, gallery))

    def apply_matches(self, matches: dict[ZoneState, Match]) -> None:
        """Debounce the current frame's `matches` and emit label events. A zone without one reuses its last match."""
        assert self.frame
        for zone_state in self.zone_states:
            debouncer, previous_match = zone_state.debouncer, zone_state.match
            previous_label = debouncer.label
            match = zone_state.match = matches.get(zone_state) or previous_match
            assert match
            if zone_state.gallery_changed and self._is_label_outdated(previous_label, previous_match, match):
                if debouncer.set_label(match.label):
                    self._emit_label_event(zone_state, previous_label, "gallery")
                debouncer.clear_previous_label()
            elif debouncer.add_match(
                match, self._frame_interval, zone_state.is_moving(self.frame), zone_state.is_occluded
            ):
                is_returning = zone_state.is_occluded and debouncer.label is not None
                self._emit_label_event(zone_state, previous_label, "returning" if is_returning else "seen")
            zone_state.gallery_changed = False
        self._complete_frame(len(matches))

    def _complete_frame(self, inference_count: int) -> None:
        assert self.frame
        self.frame_count += 1
        self.inference_count += inference_count
        self.frame_state = FrameState(
            self.frame.image,
            self.frame.index,
            self.frame.time,
            [state.zone for state in self.zone_states if state.zone],
            [replace(state.match, label=state.debouncer.label) for state in self.zone_states if state.match],
            self.counter.objects if self.counter else [],
            self.counter.counts if self.counter else {},
        )

    def _is_label_outdated(self, label: str | None, previous_match: Match | None, match: Match) -> bool:
        """Return whether a gallery change requires replacing `label` without debouncing."""
        is_deleted = label is not None and label not in self._class_names
        return previous_match is not None and (is_deleted or match.label != previous_match.label)

    def _select_zones(self, size: tuple[int, int]) -> list[Zone]:
        if self._configured_zones is None:
            return self._snapshot.select_zones(self.source_id, size) if self._snapshot else []
        # Configured zones are in the pixels of the first frame, and are scaled if the resolution changes later.
        self._configured_zones = [zone if zone.frame else zone.scale_to_frame(size) for zone in self._configured_zones]
        return [zone.scale_to_frame(size) for zone in self._configured_zones]

    def _rebuild_zones(self, is_resized: bool = False) -> None:
        if self.size is None:
            return
        zones: Sequence[Zone | None] = self._select_zones(self.size) or [None]
        old_states = {zone_state.zone: zone_state for zone_state in self.zone_states}
        if list(old_states) == list(zones) and not is_resized:
            return
        self.zone_states = [
            old_states.pop(zone) if zone in old_states else ZoneState(zone, self._debounce_settings) for zone in zones
        ]
        for zone_state in old_states.values():
            self._clear_label(zone_state, "zone")
        if self.counter:
            self.counter.set_zones(zones)
        entries = [{"zone": zone_state.name, "box": get_zone_box(zone_state.zone)} for zone_state in self.zone_states]
        self._emit_event("zones", camera=self.name, width=self.size[0], height=self.size[1], zones=entries)

    def _clear_label(self, zone_state: ZoneState, reason: str) -> None:
        if (label := zone_state.debouncer.label) is not None:
            zone_state.match = None
            zone_state.debouncer.set_label(None)
            self._emit_label_event(zone_state, label, reason)

    def _emit_label_event(self, zone_state: ZoneState, previous_label: str | None, reason: str) -> None:
        match = zone_state.match
        self._emit_event(
            "label",
            camera=self.name,
            zone=zone_state.name,
            label=zone_state.debouncer.label,
            previous=previous_label,
            reason=reason,
            nearest=match and match.nearest,
            score=match and round_score(match.score),
            threshold=match and round_score(match.threshold),
            frame=self._frame_index,
        )


def poll_snapshot(recognizer: Recognizer, detect: bool) -> GallerySnapshot:
    """Return the snapshot that the next frame will use, refitting if it is new. This never waits for the database."""
    return recognizer.get_detector().snapshot if detect else recognizer.get_classifier().snapshot


def process_frames(
    recognizer: Recognizer,
    processors: Sequence[FrameProcessor],
    revision: int,
    get_detector: Callable[[], FittedDetector] | None = None,
) -> None:
    """Process the current frame of each of `processors`, which were last given the gallery's `revision`.

    `get_detector` replaces the recognizer's method.
    """
    pending_zones = {}
    for processor in processors:
        if processor.counter:
            processor.count_objects((get_detector or recognizer.get_detector)(), recognizer.gallery)
        elif frame := processor.frame:
            pending_zones[processor] = [state for state in processor.zone_states if state.needs_matching(frame)]
    matches = _match_zones(recognizer, pending_zones) if any(pending_zones.values()) else {}
    if matches and recognizer.get_classifier().snapshot.revision != revision:
        for zone_state in matches:
            zone_state.gallery_changed = True
    for processor, zone_states in pending_zones.items():
        processor.apply_matches({zone_state: matches[zone_state] for zone_state in zone_states})


def _match_zones(
    recognizer: Recognizer, pending_zones: Mapping[FrameProcessor, Sequence[ZoneState]]
) -> dict[ZoneState, Match]:
    """Match all zones in one batch, then the edge crops of possibly occluded zones in a second."""
    frames = {
        state: processor.frame for processor, states in pending_zones.items() if processor.frame for state in states
    }
    regions = [(frame.image, state.zone) for state, frame in frames.items()]
    matches = dict(zip(frames, recognizer.match_many(regions), strict=True))
    candidates = []
    for state, match in matches.items():
        state.is_occluded = False
        if match.label is None and state.debouncer.may_be_occluded(match, state.is_moving(frames[state])):
            candidates.append(state)
    crops = [crop for state in candidates for crop in make_edge_crops(state.crop_image(frames[state].image))]
    crop_matches = iter(recognizer.match_many([(crop, None) for crop in crops]) if crops else ())
    for state in candidates:
        match = select_unoccluded_match(matches[state], list(itertools.islice(crop_matches, EDGE_CROP_COUNT)))
        matches[state], state.is_occluded = match, match.label is not None
    return matches
