"""From frames to labeled objects: proposals, tracks, and a bounded number of crop embeddings per frame."""

import math
from dataclasses import replace

import numpy as np

from edgefsl.detection.association import OUTWARD_SIGNS, convert_to_boxes, convert_to_corners
from edgefsl.detection.boxes import compute_areas, compute_intersections, compute_ious
from edgefsl.detection.proposals import MAX_OVERLAP, MIN_OBJECTNESS, Proposals, suppress_duplicates
from edgefsl.detection.rotation import list_rotations, rotate_box
from edgefsl.detection.shadows import is_illumination_change
from edgefsl.detection.tracking import Tracker, TrackState
from edgefsl.gallery.store import Gallery
from edgefsl.imaging.video_source import Frame
from edgefsl.live import motion
from edgefsl.live.track_evidence import PARTIAL_WEIGHT, CropSample, TrackEvidence
from edgefsl.live.view_prior import ViewPrior, measure_features
from edgefsl.recognizer import Detection
from edgefsl.recognizer.detector import FittedDetector

_MAX_URGENT_CROP_COUNT, _MAX_CROP_COUNT = 16, 4  # per frame: while objects wait for their first event, and otherwise
_MIN_SAMPLE_COUNT, _MIN_UNKNOWN_SAMPLE_COUNT = 2, 3  # before an object is announced
# A part's objectness over its object's: if it has no label, if its box also overlaps, and if it has a label.
_MAX_PART_RATIO, _MAX_OVERLAPPING_PART_RATIO, _MAX_LABELED_PART_RATIO = 0.7, 0.9, 0.85
_UNION_SCORE_MARGIN = 0.03  # by which the box around an object and its part may score below the object
_MIN_PART_OVERLAP, _MIN_LABELED_PART_OVERLAP = 0.4, 0.5  # of the smaller box: without a label, and with one
_MAX_PART_GAP = 0.15  # between two parts of one object, in the smaller one's sizes
_MIN_OVERLAP_FRACTION = 0.15  # of a box, covered by others, from which its crop counts as overlapped
_THUMBNAIL_SIZE = 96  # pixels; finer than for a zone, since an object may be small and thin
_REFRESH_INTERVAL_SECONDS = 2.0  # between proposals for a static scene
_HELD_OBJECTNESS = 0.9 * MIN_OBJECTNESS  # continues a track, and starts none
_MIN_SAME_IOU = 0.5
# Each angle is one more chance for an unknown object, so the best must be clearly better than the upright crop.
_MIN_ROTATED_ODDS_RATIO = 5.0


class ObjectTracker:
    """Tracks and labels the objects of one video. An object is a track with `is_announced`, which never resets."""

    def __init__(self, left_after: float) -> None:
        self.tracks: dict[int, TrackEvidence] = {}  # by id, oldest first
        self.changed_at = -math.inf  # the time of the last frame with motion or pending work
        self._tracker, self._left_after = Tracker(MIN_OBJECTNESS, left_after), left_after
        self._detector: FittedDetector | None = None
        self._view_prior = ViewPrior()
        self._thumbnail: np.ndarray | None = None  # of the last frame that went through the network
        self._proposed_at, self._is_stable = -math.inf, False

    def set_detector(self, detector: FittedDetector, gallery: Gallery, new_names: dict[str, str]) -> None:
        """Relabel every track with `detector`. `new_names` maps renamed classes."""
        previous, self._detector = self._detector, detector
        if previous is detector:
            return
        self._is_stable = False
        self._view_prior.set_detector(detector, gallery)
        for evidence in self.tracks.values():
            evidence.rotation = evidence.rotation or None  # a new class may match at another angle
            if previous and previous.model is not detector.model:
                evidence.discard_embedding()
            if detection := evidence.detection:
                label, nearest = (
                    _find_class(name, new_names, detector) for name in (detection.label, detection.nearest)
                )
                evidence.detection = replace(detection, label=label, nearest=nearest)
        self._classify_tracks([evidence for evidence in self.tracks.values() if evidence.embedding is not None])

    def process_frame(self, frame: Frame) -> tuple[list[TrackEvidence], int]:
        """Update `tracks`. Return the tracks that ended, and the number of images that went through a network."""
        assert self._detector
        thumbnail = motion.make_thumbnail(frame.image, _THUMBNAIL_SIZE)
        if not self._is_stable or self._thumbnail is None or motion.has_changed(thumbnail, self._thumbnail):
            self.changed_at = frame.time
        elif frame.time - self._proposed_at < _REFRESH_INTERVAL_SECONDS:
            self._tracker.skip_frame(frame.time)
            for evidence in self.tracks.values():
                evidence.frame_index = frame.index
            return [], 0
        self._thumbnail, self._proposed_at = thumbnail, frame.time

        proposals = self._detector.propose_boxes(frame.image)
        boxes, objectness = self._add_held_boxes(frame.image, *self._suppress_nested(proposals, frame.time))
        hosts = {evidence: self.tracks.get(evidence.track.host_id or 0) for evidence in self.tracks.values()}
        previous_tracks, self.tracks = self.tracks, {}
        for track in self._tracker.update_tracks(boxes, objectness, frame.time, _get_size(frame)):
            previous = previous_tracks.pop(track.id, None)
            evidence = self.tracks[track.id] = previous or TrackEvidence(track, frame.time)
            evidence.update_track(track, frame.time, frame.index)
        for evidence, host in hosts.items():  # a duplicate that leaves the frame with its object may outlast it
            is_leaving = evidence.track.is_clipped and not evidence.is_static
            if host and host.is_announced and host.track.id in previous_tracks and is_leaving:
                evidence.whole = host
        crop_count = self._sample_crops(frame, objectness)
        crop_count += self._announce_tracks(frame.image)
        for evidence in previous_tracks.values():
            evidence.is_announced |= self._is_ready(evidence, is_ending=True)
        replaced = self._remove_tracks([evidence for evidence in self.tracks.values() if evidence.is_replaced])
        self._is_stable = not replaced and all(
            evidence.track.state is TrackState.CONFIRMED and evidence.is_settled and evidence.is_static
            for evidence in self.tracks.values()
        )
        return [*previous_tracks.values(), *replaced], 1 + crop_count

    def end_tracks(self) -> list[TrackEvidence]:
        """End and return every track, as at the end of the video."""
        for evidence in self.tracks.values():
            evidence.is_announced |= self._is_ready(evidence, is_ending=True)
        self._thumbnail = None
        return self._remove_tracks(list(self.tracks.values()))

    def _remove_tracks(self, tracks: list[TrackEvidence]) -> list[TrackEvidence]:
        if tracks:
            self._tracker.remove_tracks([evidence.track.id for evidence in tracks])
        return [self.tracks.pop(evidence.track.id) for evidence in tracks]

    def _suppress_nested(self, proposals: Proposals, timestamp: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes and objectness of `proposals`, without those inside or around a stronger one.

        As in `detect`, scores decide, so that a tray does not hide what lies on it. A score needs a crop, so a nested
        proposal is tracked too if the stronger one's track has no label, and a score that it could exceed.
        """
        boxes, objectness = proposals.boxes, proposals.objectness
        scores, is_candidate = np.full(len(boxes), np.inf), objectness >= MIN_OBJECTNESS
        if tracks := [evidence for evidence in self.tracks.values() if evidence.detection]:
            ious = compute_ious(boxes, np.array([evidence.predict_box(timestamp) for evidence in tracks]))
            for index in np.flatnonzero(ious.max(axis=1) >= _MIN_SAME_IOU):
                evidence = tracks[ious[index].argmax()]
                if evidence.label is None:
                    scores[index] = objectness[index] * evidence.open_set_score
                else:
                    is_candidate[index] = True  # a weak proposal still continues a labeled track
        may_outscore = is_candidate & (objectness > scores[:, None])  # (stronger, weaker)
        indices = suppress_duplicates(boxes, np.where(may_outscore, np.inf, MAX_OVERLAP))
        return boxes[indices], objectness[indices]

    def _add_held_boxes(
        self, image: np.ndarray, boxes: np.ndarray, objectness: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add a proposal for each labeled object that the network misses, although its pixels are unchanged."""
        static = [e for e in self.tracks.values() if e.is_announced and e.label is not None and e.is_static]
        if not static:
            return boxes, objectness
        ious = compute_ious(np.array([e.sampled_box for e in static]), boxes[objectness >= _HELD_OBJECTNESS])
        missed = [static[index] for index in np.flatnonzero(ious.max(axis=1, initial=0) < _MIN_SAME_IOU)]
        held_boxes = [evidence.sampled_box for evidence in missed if evidence.is_crop_unchanged(image)]
        return np.vstack([boxes, *held_boxes]), np.append(objectness, [_HELD_OBJECTNESS] * len(held_boxes))

    def _sample_crops(self, frame: Frame, objectness: np.ndarray) -> int:
        """Embed the crops that are needed most, and relabel their tracks. Return the number of crops."""
        assert self._detector
        requests = self._select_crops(frame)
        if not requests:
            return 0
        tracks, model = [evidence for evidence, _ in requests], self._detector.model
        boxes = np.array([evidence.track.box for evidence in tracks])
        objectness = objectness[np.array([evidence.track.proposal_index for evidence in tracks])]
        embeddings = self._embed_boxes(frame.image, boxes, [evidence.rotation or 0 for evidence in tracks])
        detections = self._detector.classify_boxes(boxes, objectness, embeddings)
        means = [new if e.embedding is None else e.embedding for e, new in zip(tracks, embeddings, strict=True)]
        similarities = (model.normalize_embeddings(embeddings) * model.normalize_embeddings(np.array(means))).sum(1)
        self._view_prior.set_view(frame.image)
        for index, (evidence, weight) in enumerate(requests):
            detection, features = detections[index], measure_features(frame.image, boxes[index])
            if weight > PARTIAL_WEIGHT:
                detection = self._view_prior.adjust_detection(detection, objectness[index], embeddings[index], features)
            is_illumination = not evidence.is_announced and is_illumination_change(frame.image, boxes[index])
            sample = CropSample(
                embeddings[index], objectness[index], weight, detection, similarities[index], features, is_illumination
            )
            evidence.add_sample(sample, frame.image, frame.time, self._left_after)
        self._classify_tracks(tracks)
        unlabeled = next((evidence for evidence in tracks if evidence.needs_rotation_search), None)
        return len(requests) + (self._search_rotations(frame.image, unlabeled) if unlabeled else 0)

    def _embed_boxes(self, image: np.ndarray, boxes: np.ndarray, rotations: list[int]) -> np.ndarray:
        """Return the embeddings of `boxes` (N, 4), each rotated by its angle in `rotations`."""
        assert self._detector
        if not any(rotations):
            return self._detector.embed_boxes(image, boxes)
        views = (
            rotate_box(image, box, angle) if angle else (image, box)
            for box, angle in zip(boxes, rotations, strict=True)
        )
        return np.concatenate([self._detector.embed_boxes(patch, box[None]) for patch, box in views])

    def _classify_views(
        self, image: np.ndarray, boxes: np.ndarray, rotations: list[int], features: list[np.ndarray]
    ) -> list[Detection]:
        """Classify `boxes` (N, 4), which are not proposals. Each result's score is its open-set score."""
        assert self._detector
        embeddings = self._embed_boxes(image, boxes, rotations)
        detections = self._detector.classify_boxes(boxes, np.ones(len(boxes)), embeddings)
        return [
            self._view_prior.adjust_detection(detection, 1, embedding, box_features)
            for detection, embedding, box_features in zip(detections, embeddings, features, strict=True)
        ]

    def _search_rotations(self, image: np.ndarray, evidence: TrackEvidence) -> int:
        """Continue `evidence` at the angle at which it matches a class, if any. Return the number of crops."""
        rotations = list_rotations(evidence.track.box)
        boxes = np.tile(evidence.track.box, (len(rotations), 1))
        adjusted = self._classify_views(image, boxes, rotations, [evidence.features] * len(rotations))
        scores = [detection.score for detection in adjusted]
        best_score, upright_score = max(scores), evidence.open_set_score
        evidence.rotation = 0
        is_better = best_score * (1 - upright_score) > _MIN_ROTATED_ODDS_RATIO * upright_score * (1 - best_score)
        if is_better and adjusted[scores.index(best_score)].label is not None:
            evidence.rotation = rotations[scores.index(best_score)]
            evidence.discard_embedding()
        return len(rotations)

    def _select_crops(self, frame: Frame) -> list[tuple[TrackEvidence, float]]:
        """Return the tracks to sample in this frame, each with its crop's weight."""
        seen = [evidence for evidence in self.tracks.values() if evidence.track.proposal_index is not None]
        if not seen:
            return []
        boxes = np.array([evidence.track.box for evidence in seen])
        covered_fractions = compute_intersections(boxes, boxes).sum(axis=1) / compute_areas(boxes) - 1
        requests = []
        for evidence, covered_fraction in zip(seen, covered_fractions.tolist(), strict=True):
            weight = evidence.get_crop_weight(_get_size(frame), covered_fraction > _MIN_OVERLAP_FRACTION)
            if evidence.needs_sample(frame.image, frame.time, weight):
                requests.append((evidence, weight))
        requests.sort(key=lambda request: (min(request[0].sample_count, _MIN_SAMPLE_COUNT), request[0].sampled_at))
        urgent_count = sum(evidence.sample_count < _MIN_SAMPLE_COUNT for evidence, _ in requests)
        return requests[: min(max(urgent_count, _MAX_CROP_COUNT), _MAX_URGENT_CROP_COUNT)]

    def _classify_tracks(self, tracks: list[TrackEvidence]) -> None:
        assert self._detector
        if not tracks:
            return
        detections = self._detector.classify_boxes(
            np.array([evidence.best_box for evidence in tracks]),
            np.array([evidence.objectness for evidence in tracks]),
            np.array([evidence.embedding for evidence in tracks], np.float32),
        )
        for evidence, detection in zip(tracks, detections, strict=True):
            if evidence.has_whole_view and evidence.embedding is not None:
                detection = self._view_prior.adjust_detection(
                    detection, evidence.objectness, evidence.embedding, evidence.features
                )
            evidence.detection = detection

    def _is_ready(self, evidence: TrackEvidence, is_ending: bool = False) -> bool:
        """Return whether the track is an object, as far as its own crops and its host show."""
        min_sample_count = _MIN_SAMPLE_COUNT if evidence.label is not None else _MIN_UNKNOWN_SAMPLE_COUNT
        if is_ending and evidence.has_clear_view:  # otherwise it may be a part, and it is too late to test
            min_sample_count = 1
        if evidence.sample_count < min_sample_count or evidence.whole or not evidence.is_object:
            return False
        host = self.tracks.get(evidence.track.host_id or 0)
        # A box inside or around an object's is a part of it or a group, unless it is clearly of another class.
        if host and host.is_object and not (evidence.is_settled and evidence.label not in (None, host.label)):
            return False
        return evidence.has_enough_proposals

    def _has_pending_contents(self, evidence: TrackEvidence) -> bool:
        """Return whether `evidence` has no label and hosts a labeled track that `_find_whole` cannot test yet."""
        return evidence.label is None and any(
            other.track.host_id == evidence.track.id and other.label and not (other.is_announced and _are_seen(other))
            for other in self.tracks.values()
        )

    def _announce_tracks(self, image: np.ndarray) -> int:
        """Announce the tracks that are ready, unless they are parts. Return the number of crops that this embeds."""
        crop_count = 0
        for evidence in sorted(self.tracks.values(), key=lambda evidence: -evidence.open_set_score):
            whole = self.tracks.get(evidence.whole.track.id) if evidence.whole else None
            # The frame's border may cut off the region where a part touches its object.
            if whole and _are_seen(evidence, whole) and not (evidence.track.is_clipped or whole.track.is_clipped):
                evidence.whole = whole if _are_touching(evidence, whole) else None
            if evidence.is_announced or not self._is_ready(evidence) or self._has_pending_contents(evidence):
                continue
            neighbors = [other for other in self.tracks.values() if _may_be_part(evidence, other)]
            if neighbors and crop_count >= _MAX_CROP_COUNT:
                continue
            if neighbors:
                evidence.whole = self._find_whole(image, evidence, neighbors)
                crop_count += len(neighbors)
            evidence.is_announced = evidence.whole is None
        return crop_count

    def _find_whole(
        self, image: np.ndarray, part: TrackEvidence, neighbors: list[TrackEvidence]
    ) -> TrackEvidence | None:
        """Return the one of `neighbors` that `part` belongs to, if any.

        A large overlap suffices, or a weaker proposal without a label. Otherwise both must match one class together.
        """
        strongest = max(neighbors, key=lambda other: other.objectness)
        max_ratio = _MAX_OVERLAPPING_PART_RATIO if part.is_always_overlapped else _MAX_PART_RATIO
        if part.label is None and part.objectness < max_ratio * strongest.objectness:
            return strongest
        boxes = np.array([evidence.track.box for evidence in (part, *neighbors)])
        areas, corners = compute_areas(boxes), convert_to_corners(boxes)
        overlaps = compute_intersections(boxes[:1], boxes[1:])[0] / np.minimum(areas[0], areas[1:])
        if part.label is not None:
            overlaps *= [other.label == part.label for other in neighbors]  # one without a label may be a tray
        if overlaps.max() >= (_MIN_PART_OVERLAP if part.label is None else _MIN_LABELED_PART_OVERLAP):
            return neighbors[overlaps.argmax()]
        unions = convert_to_boxes(OUTWARD_SIGNS * np.maximum(OUTWARD_SIGNS * corners[0], OUTWARD_SIGNS * corners[1:]))
        rotations, features = [other.rotation or 0 for other in neighbors], [measure_features(image, u) for u in unions]
        for other, union in zip(neighbors, self._classify_views(image, unions, rotations, features), strict=True):
            is_same_class = union.label and other.detection and union.label == other.detection.nearest
            if is_same_class and union.score > max(part.open_set_score, other.open_set_score - _UNION_SCORE_MARGIN):
                return other
        return None


def _are_seen(*tracks: TrackEvidence) -> bool:
    return all(evidence.track.proposal_index is not None for evidence in tracks)


def _are_touching(first: TrackEvidence, second: TrackEvidence) -> bool:
    (x, y, width, height), (other_x, other_y, other_width, other_height) = (
        first.track.box.tolist(),
        second.track.box.tolist(),
    )
    gap = max(x - other_x - other_width, other_x - x - width, y - other_y - other_height, other_y - y - height)
    return gap < _MAX_PART_GAP * min(max(width, height), max(other_width, other_height))


def _may_be_part(part: TrackEvidence, other: TrackEvidence) -> bool:
    """Return whether `part` touches the object `other`, and is not clearly an object itself."""
    if not other.is_announced or other.detection is None or part.label not in (None, other.detection.nearest):
        return False
    if part.label is not None and part.objectness > _MAX_LABELED_PART_RATIO * other.objectness:
        return False  # two objects of one class
    return _are_seen(other) and _are_touching(part, other)


def _get_size(frame: Frame) -> tuple[int, int]:
    return frame.image.shape[1], frame.image.shape[0]


def _find_class(name: str | None, new_names: dict[str, str], detector: FittedDetector) -> str | None:
    """Return the current name of the class `name`, or None if it is deleted."""
    name = new_names.get(name or "", name)
    return name if name in detector.snapshot.classes else None
