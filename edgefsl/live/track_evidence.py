"""What is known about one track's identity, and when another crop of it is worth embedding."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edgefsl.detection.association import convert_to_corners, find_clipped_edges
from edgefsl.detection.boxes import crop_box
from edgefsl.detection.tracking import Track, TrackState
from edgefsl.recognizer import Detection

# A crop's weight in the track's mean embedding.
_WHOLE_WEIGHT, _OVERLAPPED_WEIGHT, _BORDER_WEIGHT, PARTIAL_WEIGHT = 1.0, 0.5, 0.2, 0.02
_MAX_TOTAL_WEIGHT = 8.0  # older crops fade beyond it, so that the label follows a lasting change

_SETTLED_AGREEMENT_COUNT, _SETTLED_SAMPLE_COUNT = 3, 8
_SAMPLE_INTERVAL_SECONDS = 0.2  # until the label is settled, or sooner after `_SAMPLE_DISTANCE`
_SAMPLE_DISTANCE = 0.4  # box sizes
_RECHECK_INTERVAL_SECONDS = 0.5  # between comparisons of a settled track's crop with the last that was embedded
_ENTRY_TIMEOUT_SECONDS = 0.5  # a box that is not whole, and has not grown for this long, is the best that there is
_MIN_GROWTH_RATIO = 1.1
_MAX_STATIC_SPEED = 0.25  # box sizes per second
_MIN_CROSSING_SPEED = 0.3  # toward or away from a border, as a fraction of the speed

_THUMBNAIL_SIZE = 12  # pixels
_MAX_MEAN_DIFFERENCE = 14  # gray levels, between thumbnails of one appearance
_MAX_NOISE_LEVELS = 16  # of any thumbnail pixel, between frames in which nothing has moved

# Evidence that another object has taken the place of the tracked one.
_MAX_FOREIGN_SIMILARITY = 0.5  # cosine
_MIN_FOREIGN_COUNT = 3
_MIN_ESTABLISHED_WEIGHT = 2.5
_MIN_GAP_SECONDS = 0.1

# An object needs this many strong proposals. One without a label has only them for evidence, so it needs more.
_MIN_STRONG_COUNT, _MIN_UNKNOWN_STRONG_COUNT = 3, 6
_MIN_UNKNOWN_SECONDS = 0.4  # replaces `_MIN_UNKNOWN_STRONG_COUNT` at a low frame rate
_MIN_UNKNOWN_STRONG_FRACTION = 0.5  # of its hits
_MIN_ILLUMINATION_FRACTION = 0.3  # of its crops; a seam or an object within a shadow's box hides the others


@dataclass(frozen=True)
class CropSample:
    """One embedded crop, and its own classification."""

    embedding: np.ndarray
    objectness: float
    weight: float
    detection: Detection
    similarity: float  # cosine, to the track's mean embedding
    features: np.ndarray  # size and color, from `measure_features`
    is_illumination_change: bool


class TrackEvidence:
    """Accumulates the crops of one track. Its size does not grow with the track's age."""

    def __init__(self, track: Track, timestamp: float) -> None:
        self.track = track
        self.frame_index = 0  # of the last frame in which it was seen
        self.detection: Detection | None = None  # of `embedding`; None before the first sample
        self.embedding: np.ndarray | None = None  # the weighted mean
        self.objectness = 0.0  # the weighted mean
        self.features = np.zeros(3)  # the weighted mean
        self.best_box = track.box  # of the latest sample among those of the highest weight
        self.sampled_box, self.sampled_at = track.box, -math.inf
        self.sample_count = 0
        self.rotation: int | None = None  # degrees by which its crops are rotated; None until the angles are tried
        self.whole: TrackEvidence | None = None  # the track of the object that this one is a part of
        self.is_replaced = False
        self.is_announced = False
        self._total_weight = self._best_weight = self._illumination_fraction = 0.0
        self._agreement_count = self._foreign_count = 0
        self._thumbnail = np.empty(0, np.uint8)
        self._first_seen_at = self._seen_at = self._grown_at = self._checked_at = self._foreign_since = timestamp
        self._max_area, self._had_gap = 0.0, False

    @property
    def label(self) -> str | None:
        return self.detection.label if self.detection else None

    @property
    def open_set_score(self) -> float:
        return self.detection.score / self.objectness if self.detection and self.objectness else 0.0

    @property
    def is_object(self) -> bool:
        """Whether it has been classified and, if it has no label, is not a shadow or a patch of light."""
        is_illumination = self.label is None and self._illumination_fraction >= _MIN_ILLUMINATION_FRACTION
        return self.detection is not None and not is_illumination

    @property
    def has_whole_view(self) -> bool:
        return self._best_weight > PARTIAL_WEIGHT

    @property
    def has_clear_view(self) -> bool:
        return self._best_weight == _WHOLE_WEIGHT

    @property
    def is_always_overlapped(self) -> bool:
        return self._best_weight == _OVERLAPPED_WEIGHT

    @property
    def needs_rotation_search(self) -> bool:
        """Whether the track has no label, and might have one at another angle."""
        is_unlabeled = self.is_object and self.label is None and self.sample_count >= _SETTLED_AGREEMENT_COUNT
        return self.rotation is None and is_unlabeled and self.has_whole_view

    @property
    def is_settled(self) -> bool:
        """Whether more crops of the same appearance are unlikely to change the label."""
        is_unanimous = self._agreement_count >= _SETTLED_AGREEMENT_COUNT
        return (is_unanimous or self.sample_count >= _SETTLED_SAMPLE_COUNT) and not self._foreign_count

    @property
    def is_static(self) -> bool:
        return math.hypot(*self.track.velocity) < _MAX_STATIC_SPEED * self.track.box[2:].max()

    @property
    def has_enough_proposals(self) -> bool:
        """Whether the track is more than a flicker of the proposal network."""
        track = self.track
        if track.state is TrackState.TENTATIVE:
            return False
        if track.strong_count < _MIN_STRONG_COUNT:
            return self.label is not None and self._agreement_count >= _SETTLED_AGREEMENT_COUNT
        is_long = self._seen_at - self._first_seen_at >= _MIN_UNKNOWN_SECONDS
        is_steady = track.strong_count >= _MIN_UNKNOWN_STRONG_FRACTION * track.hit_count
        return self.label is not None or (is_steady and (is_long or track.strong_count >= _MIN_UNKNOWN_STRONG_COUNT))

    def update_track(self, track: Track, timestamp: float, frame_index: int) -> None:
        was_lost, self.track = self.track.proposal_index is None, track
        if track.proposal_index is None:
            return
        self._had_gap |= was_lost and timestamp - self._seen_at > _MIN_GAP_SECONDS
        self._seen_at, self.frame_index = timestamp, frame_index
        if (area := track.box[2] * track.box[3]) > _MIN_GROWTH_RATIO * self._max_area:
            self._max_area, self._grown_at = area, timestamp

    def predict_box(self, timestamp: float) -> np.ndarray:
        """Return the last box, moved at the track's velocity until `timestamp`."""
        return self.track.box + np.append(self.track.velocity * (timestamp - self._seen_at), (0, 0))

    def get_crop_weight(self, frame_size: tuple[int, int], is_overlapped: bool) -> float:
        """Return how well the current box shows the object, up to 1."""
        track = self.track
        if track.is_partial:
            return PARTIAL_WEIGHT
        if not track.is_clipped:
            return _OVERLAPPED_WEIGHT if is_overlapped else _WHOLE_WEIGHT
        edges = find_clipped_edges(convert_to_corners(track.box[None]), frame_size)[0]
        axis_speeds = abs(track.velocity)[edges[:2] | edges[2:]]
        # An object that moves along a border, as a tall one on a belt does, will never be seen any better.
        is_along_border = not self.is_static and axis_speeds.max() < _MIN_CROSSING_SPEED * math.hypot(*track.velocity)
        return _BORDER_WEIGHT if is_along_border else PARTIAL_WEIGHT

    def needs_sample(self, image: np.ndarray, timestamp: float, weight: float) -> bool:
        """Return whether the current crop, which has `weight`, should be embedded."""
        track = self.track
        if track.strong_count < 2 and track.state is TrackState.TENTATIVE:
            return False
        if weight <= PARTIAL_WEIGHT and (
            self._best_weight > weight or timestamp - self._grown_at < _ENTRY_TIMEOUT_SECONDS
        ):
            return False
        if weight > self._best_weight:
            return True
        if not self.is_settled:
            has_moved = np.linalg.norm(track.box[:2] - self.sampled_box[:2]) > _SAMPLE_DISTANCE * track.box[2:].mean()
            return bool(has_moved) or timestamp - self.sampled_at >= _SAMPLE_INTERVAL_SECONDS
        if self._had_gap or timestamp - self._checked_at < _RECHECK_INTERVAL_SECONDS:
            return self._had_gap
        difference = cv2.norm(_make_thumbnail(image, track.box), self._thumbnail, cv2.NORM_L1) / self._thumbnail.size
        if difference <= _MAX_MEAN_DIFFERENCE:
            self._checked_at = timestamp
        return difference > _MAX_MEAN_DIFFERENCE

    def is_crop_unchanged(self, image: np.ndarray) -> bool:
        """Return whether `image` shows, at `sampled_box`, what it showed when that was embedded."""
        thumbnail = _make_thumbnail(image, self.sampled_box)
        return cv2.norm(thumbnail, self._thumbnail, cv2.NORM_INF) <= _MAX_NOISE_LEVELS

    def add_sample(self, sample: CropSample, image: np.ndarray, timestamp: float, left_after: float) -> None:
        """Add the current crop to the mean, unless it shows something else. If that lasts, set `is_replaced`."""
        self.sampled_box, self._thumbnail = self.track.box, _make_thumbnail(image, self.track.box)
        self.sampled_at = self._checked_at = timestamp
        label, nearest = sample.detection.label, sample.detection.nearest
        is_unlike = sample.similarity < _MAX_FOREIGN_SIMILARITY
        if is_unlike and not (self.is_object or self.is_announced or sample.is_illumination_change):
            self.discard_embedding()  # an object has come into the box of a shadow
        is_established = self.detection is not None and self._total_weight >= _MIN_ESTABLISHED_WEIGHT
        is_same_class = self.detection is not None and nearest == self.detection.nearest
        if is_established and is_unlike and not is_same_class:
            self._foreign_since = self._foreign_since if self._foreign_count else timestamp
            self._foreign_count += 1
            is_swapped = self._had_gap and label is not None
            has_lasted = timestamp - self._foreign_since >= left_after
            self.is_replaced = self._foreign_count >= _MIN_FOREIGN_COUNT and (is_swapped or has_lasted)
            return
        agrees = label is not None and (label == self.label or not self.sample_count)
        self._agreement_count = self._agreement_count + 1 if agrees else 0
        self._foreign_count, self._had_gap = 0, False
        if self._best_weight <= PARTIAL_WEIGHT < sample.weight:
            self.sample_count, self._agreement_count = 0, int(label is not None)  # partial views settle nothing
        if sample.weight >= self._best_weight:
            self.best_box, self._best_weight = self.track.box, sample.weight
        self.sample_count += 1
        self._total_weight = min(self._total_weight + sample.weight, _MAX_TOTAL_WEIGHT)
        rate, mean = sample.weight / self._total_weight, 0 if self.embedding is None else self.embedding
        self.embedding = mean + rate * (sample.embedding - mean)
        self.objectness += rate * (sample.objectness - self.objectness)
        self.features = self.features + rate * (sample.features - self.features)
        self._illumination_fraction += rate * (sample.is_illumination_change - self._illumination_fraction)

    def discard_embedding(self) -> None:
        """Start the mean again. The label stays until the next sample."""
        self.embedding, self._total_weight, self._best_weight = None, 0.0, 0.0
        self.sample_count = self._agreement_count = self._foreign_count = 0


def _make_thumbnail(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    samples = cv2.resize(crop_box(image, box), (4 * _THUMBNAIL_SIZE, 4 * _THUMBNAIL_SIZE))
    return cv2.resize(samples, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
