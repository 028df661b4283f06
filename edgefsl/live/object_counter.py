"""Object events and counts for each zone of one camera."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgefsl.gallery.snapshot import GallerySnapshot
from edgefsl.gallery.store import Gallery
from edgefsl.imaging.geometry import Box, Zone
from edgefsl.imaging.video_source import Frame
from edgefsl.live.events import EventEmitter
from edgefsl.live.object_tracker import ObjectTracker
from edgefsl.live.track_evidence import TrackEvidence
from edgefsl.recognizer import Detection
from edgefsl.recognizer.detector import FittedDetector
from edgefsl.recognizer.labels import round_score

_EXIT_MARGIN = 0.25  # box sizes by which a center must leave a zone, so that jitter on its border counts once
_MAX_LISTED_CLASS_COUNT = 50  # in a larger gallery, a class is listed only once it has been seen


@dataclass(frozen=True)
class TrackedObject(Detection):
    track: int  # the same in every frame and event of one object

    def to_dict(self) -> dict[str, Any]:
        box, score = [round(value, 1) for value in self.box], round_score(self.score)
        return {"track": self.track, "label": self.label, "nearest": self.nearest, "score": score, "box": box}


@dataclass(frozen=True)
class ZoneCounts:
    """The counts of one zone, by label. Both dictionaries have the same keys; None is for unknown objects."""

    current: dict[str | None, int] = field(default_factory=dict)  # objects that have appeared and not left
    total: dict[str | None, int] = field(default_factory=dict)  # objects that have left, by their final label

    def to_dict(self) -> dict[str, Any]:
        classes = [
            {"label": label, "current": count, "total": self.total[label]} for label, count in self.current.items()
        ]
        return {"current": sum(self.current.values()), "total": sum(self.total.values()), "classes": classes}


@dataclass
class _Visit:
    """A track's stay in a zone. Its events wait until the track is announced."""

    is_inside: bool = True
    has_appeared: bool = False


class ObjectCounter:
    """Only one thread modifies it. Others may read `objects` and `counts`, which are replaced whole."""

    def __init__(self, camera_name: str, left_after: float, emit_event: EventEmitter) -> None:
        self.objects: list[TrackedObject] = []  # those that the last frame shows in any zone, highest score first
        self.counts: dict[str | None, ZoneCounts] = {}  # by zone name
        self._emitted_counts: dict[str | None, ZoneCounts] = {}
        self.tracker = ObjectTracker(left_after)
        self._camera_name, self._emit_event = camera_name, emit_event
        self._snapshot: GallerySnapshot | None = None
        self._zones: list[Zone | None] = []
        self._visits: dict[TrackEvidence, dict[Zone | None, _Visit]] = {}
        self._centers: dict[TrackEvidence, np.ndarray] = {}  # in the last frame that showed the track
        self._totals: dict[str | None, Counter[str | None]] = {}  # by zone name

    def set_zones(self, zones: Sequence[Zone | None]) -> None:
        """End the visits to zones that are moved or removed. A moved zone keeps its totals."""
        for evidence, visits in self._visits.items():
            for zone in [zone for zone in visits if zone not in zones]:
                self._end_visit(evidence, zone, "zone")
        self._zones = list(zones)
        self._emitted_counts = {}  # every zone's counts follow the `zones` event, changed or not

    def process_frame(self, frame: Frame, detector: FittedDetector, gallery: Gallery) -> int:
        """Emit the events of `frame`. Return the number of images that went through a network."""
        new_names = self._follow_renames(detector.snapshot)
        self.tracker.set_detector(detector, gallery, new_names)
        ended_tracks, inference_count = self.tracker.process_frame(frame)
        if inference_count or not self._emitted_counts:
            self._end_tracks(ended_tracks, "gone")
            for evidence in self.tracker.tracks.values():
                self._update_visits(evidence)
            self._publish_state()
        return inference_count

    def end_objects(self, reason: str) -> None:
        """Emit `left` for every object."""
        self._end_tracks(self.tracker.end_tracks(), reason)
        self._publish_state()

    def _follow_renames(self, snapshot: GallerySnapshot) -> dict[str, str]:
        """Move the totals of the classes that are renamed or merged in `snapshot`. Return the new names, by old."""
        previous, self._snapshot = self._snapshot, snapshot
        if previous is None or previous is snapshot:
            return {}
        new_names = find_renamed_classes(previous, snapshot)
        for zone_name, totals in self._totals.items():
            renamed_totals: Counter[str | None] = Counter()
            self._totals[zone_name] = renamed_totals
            for label, count in totals.items():
                renamed_totals[new_names.get(label or "", label)] += count
        return new_names

    def _update_visits(self, evidence: TrackEvidence) -> None:
        visits, box = self._visits.setdefault(evidence, {}), evidence.track.box
        center = box[:2] + box[2:] / 2
        previous_center, self._centers[evidence] = self._centers.get(evidence, center), center
        for zone in self._zones:
            visit = visits.get(zone)
            if visit is None and (zone is None or _intersects_segment(zone, previous_center, center)):
                visit = visits[zone] = _Visit()
            if visit is None:
                continue
            visit.is_inside = zone is None or _contains_point(zone, center, _EXIT_MARGIN * box[2:])
            self._start_visit(evidence, zone)
            if visit.has_appeared and not visit.is_inside and evidence.is_settled:
                self._end_visit(evidence, zone, "zone")

    def _end_tracks(self, tracks: Sequence[TrackEvidence], reason: str) -> None:
        for evidence in tracks:
            for zone, visit in list(self._visits.get(evidence, {}).items()):
                self._start_visit(evidence, zone)
                self._end_visit(evidence, zone, reason if visit.is_inside else "zone")
            self._visits.pop(evidence, None)
            self._centers.pop(evidence, None)

    def _start_visit(self, evidence: TrackEvidence, zone: Zone | None) -> None:
        visit = self._visits[evidence][zone]
        if evidence.is_announced and not visit.has_appeared:
            visit.has_appeared = True
            self._emit_object_event(evidence, zone, "appeared", "seen")

    def _end_visit(self, evidence: TrackEvidence, zone: Zone | None, reason: str) -> None:
        if self._visits[evidence].pop(zone).has_appeared:
            self._totals.setdefault(_get_name(zone), Counter())[evidence.label] += 1
            self._emit_object_event(evidence, zone, "left", reason)

    def _emit_object_event(self, evidence: TrackEvidence, zone: Zone | None, state: str, reason: str) -> None:
        self._emit_event(
            "object",
            state=state,
            camera=self._camera_name,
            zone=_get_name(zone),
            **_build_object(evidence).to_dict(),
            frame=evidence.frame_index,
            reason=reason,
        )

    def _publish_state(self) -> None:
        """Replace `objects` and `counts`, and emit the counts that have changed."""
        current: dict[Zone | None, Counter[str | None]] = {zone: Counter() for zone in self._zones}
        objects = []
        for evidence, visits in self._visits.items():
            zones = [zone for zone, visit in visits.items() if visit.has_appeared]
            for zone in zones:
                current[zone][evidence.label] += 1
            if evidence.track.proposal_index is not None and any(visits[zone].is_inside for zone in zones):
                objects.append(_build_object(evidence))
        self.objects = sorted(objects, key=lambda tracked: -tracked.score)
        self.counts = {_get_name(zone): self._build_counts(zone, current[zone]) for zone in self._zones}
        for zone_name, counts in self.counts.items():
            if counts != self._emitted_counts.get(zone_name):
                self._emit_event("counts", camera=self._camera_name, zone=zone_name, **counts.to_dict())
        self._emitted_counts = self.counts

    def _build_counts(self, zone: Zone | None, current: Counter[str | None]) -> ZoneCounts:
        totals, classes = self._totals.get(_get_name(zone), Counter()), self._snapshot.classes if self._snapshot else {}
        names = {*current, *totals, *(classes if len(classes) <= _MAX_LISTED_CLASS_COUNT else ())}
        labels = [*sorted(name for name in names if name is not None), None]
        return ZoneCounts({label: current[label] for label in labels}, {label: totals[label] for label in labels})


def find_renamed_classes(previous: GallerySnapshot, current: GallerySnapshot) -> dict[str, str]:
    """Return the new name of each class of `previous` whose remaining shots are all in other classes of `current`."""
    names_by_shot = {shot.id: name for name, shots in current.classes.items() for shot in shots}
    new_names = {}
    for old_name, shots in previous.classes.items():
        names = Counter(names_by_shot[shot.id] for shot in shots if shot.id in names_by_shot)
        if names and old_name not in names:
            new_names[old_name] = names.most_common(1)[0][0]
    return new_names


def _get_name(zone: Zone | None) -> str | None:
    return zone.name if zone else None


def _build_object(evidence: TrackEvidence) -> TrackedObject:
    detection, box = evidence.detection, Box(*evidence.track.box.tolist())
    nearest, score = (detection.nearest, float(detection.score)) if detection else (None, 0.0)
    return TrackedObject(box, evidence.label, nearest, score, evidence.track.id)


def _contains_point(zone: Zone, point: np.ndarray, margins: np.ndarray) -> bool:
    (x, y), (x_margin, y_margin) = point.tolist(), margins.tolist()
    return -x_margin <= x - zone.x < zone.width + x_margin and -y_margin <= y - zone.y < zone.height + y_margin


def _intersects_segment(zone: Zone, start: np.ndarray, end: np.ndarray) -> bool:
    """Return whether the line from `start` to `end` meets `zone`. A fast object may cross it between two frames."""
    entry, exit_ = 0.0, 1.0
    for origin, target, low, length in zip(
        start.tolist(), end.tolist(), (zone.x, zone.y), (zone.width, zone.height), strict=True
    ):
        if max(origin, target) < low or min(origin, target) >= low + length:
            return False
        if origin != target:
            first, second = sorted(((low - origin) / (target - origin), (low + length - origin) / (target - origin)))
            entry, exit_ = max(entry, first), min(exit_, second)
    return entry <= exit_
