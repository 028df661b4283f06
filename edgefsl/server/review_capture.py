"""Capturing what recognition is unsure of: a zone's crop, or several views of a tracked object."""

import math
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import cv2
import numpy as np

from edgefsl.detection.boxes import crop_box
from edgefsl.gallery.shots import encode_shot
from edgefsl.imaging.geometry import Box
from edgefsl.imaging.preprocessing import resize_to_fit
from edgefsl.imaging.quality import find_image_defect
from edgefsl.live import motion
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.debounce import exceeds_odds_ratio
from edgefsl.live.track_evidence import TrackEvidence
from edgefsl.live.zone_state import ZoneState
from edgefsl.matchers.diversity import sample_farthest_points
from edgefsl.matchers.support import l2_normalize
from edgefsl.recognizer import Match
from edgefsl.recognizer.detector import FittedDetector
from edgefsl.server.streams import encode_jpeg

CLOSE_CALL_ODDS_RATIO = 2  # a close call's odds are within this factor of the threshold's

_MIN_UNCERTAIN_SECONDS = 0.4  # a shorter interval is usually motion blur as an object enters or leaves
_CAPTURE_INTERVAL_SECONDS = 2.0  # between two crops of a zone that stays uncertain

_MAX_VIEW_COUNT, _MAX_CANDIDATE_COUNT = 6, 12  # for a track: in the queue, and while it is being collected
_VIEW_INTERVAL_SECONDS = 0.1  # between the frames of a camera that are encoded
_MIN_VIEW_DISTANCE = 0.25  # box sizes from the previous view; or else the crop must differ
_MIN_VIEW_DIFFERENCE = 10  # mean gray levels, between thumbnails
_VIEW_THUMBNAIL_SIZE = 12  # pixels
_STATIC_TRACK_SECONDS, _MAX_TRACK_SECONDS = 2.0, 10.0  # until a track is queued: without a new view, and in all
_MAX_FRAME_SIZE, _FRAME_JPEG_QUALITY = 1920, 92


@dataclass(frozen=True, eq=False)
class View:
    jpeg: bytes  # a zone's crop, or a frame, which the views of several tracks may share
    origin: str
    box: Box | None  # of the object in a frame, in fractions
    thumbnail: np.ndarray  # of the crop


@dataclass(frozen=True, eq=False)
class Capture:
    camera_name: str
    zone_name: str | None
    views: list[View]
    match: Match  # at the time of capture
    track: int | None = None
    # The class that the matcher alone was sure of, although the track was uncertain because of its size or color.
    rejected_class: str | None = None


def is_uncertain(match: Match) -> bool:
    """Return whether `match` is neither clearly above the threshold nor the background, which scores 0."""
    is_background = match.nearest is not None and match.score == 0
    return not is_background and not exceeds_odds_ratio(match, CLOSE_CALL_ODDS_RATIO)


class ZoneCapturer:
    def __init__(self) -> None:
        self._next_capture_times: WeakKeyDictionary[ZoneState, float] = WeakKeyDictionary()  # of uncertain zones

    def capture_zones(self, camera: CameraPipeline) -> list[Capture]:
        """Return the crops that are due in the current frame of `camera`."""
        frame, captures = camera.frame, []
        assert frame
        for zone_state in camera.zone_states:
            match, thumbnail = zone_state.match, zone_state.thumbnail
            if zone_state.matched_at != frame.time or match is None or thumbnail is None:
                continue
            if not is_uncertain(match):
                self._next_capture_times.pop(zone_state, None)
                continue
            if frame.time < self._next_capture_times.setdefault(zone_state, frame.time + _MIN_UNCERTAIN_SECONDS):
                continue
            self._next_capture_times[zone_state] = frame.time + _CAPTURE_INTERVAL_SECONDS
            if not find_image_defect(crop := zone_state.crop_image(frame.image)):
                view = View(encode_shot(crop), f"{camera.name}, frame {frame.index}", None, thumbnail)
                captures.append(Capture(camera.name, zone_state.name, [view], match))
        return captures


@dataclass
class _TrackViews:
    started_at: float  # frame times
    viewed_at: float
    views: list[View] = field(default_factory=list)
    last_box: np.ndarray = field(default_factory=lambda: np.zeros(4))  # of the last view, in pixels
    is_whole: bool = False  # whether `views` show the whole object
    is_counted: bool = False  # whether it has been an object in a zone
    zone_name: str | None = None
    is_queued: bool = False


class TrackCapturer:
    """Collects the views of one camera's uncertain tracks. Each track is captured at most once."""

    def __init__(self, camera: CameraPipeline) -> None:
        self._camera = camera
        self._tracks: dict[TrackEvidence, _TrackViews] = {}
        self._encoded_at = -math.inf

    def capture_tracks(self, detector: FittedDetector, threshold: float) -> list[Capture]:
        """Add views from the current frame. Return the uncertain tracks that have ended, or have stayed long enough."""
        frame, counter = self._camera.frame, self._camera.counter
        assert frame and counter
        tracks, counted_boxes = counter.tracker.tracks, {tracked.track: tracked.box for tracked in counter.objects}
        uncertain = [e for e in tracks.values() if e.is_object and is_uncertain(_get_track_match(e, threshold))]
        self._add_views([evidence for evidence in uncertain if evidence.track.proposal_index is not None])
        captures = []
        for evidence, state in list(self._tracks.items()):
            if (box := counted_boxes.get(evidence.track.id)) and not state.is_counted:
                zones = (zone_state.zone for zone_state in self._camera.zone_states)
                state.zone_name = next((zone.name for zone in zones if zone and zone.contains_center(box)), None)
                state.is_counted = True
            has_ended = tracks.get(evidence.track.id) is not evidence
            is_static = frame.time - state.viewed_at >= _STATIC_TRACK_SECONDS
            is_due = has_ended or is_static or frame.time - state.started_at >= _MAX_TRACK_SECONDS
            match = _get_track_match(evidence, threshold)
            if is_due and state.is_counted and state.views and is_uncertain(match):
                views, rejected_class = _select_views(state.views), _find_rejected_class(evidence, detector, threshold)
                captures.append(
                    Capture(self._camera.name, state.zone_name, views, match, evidence.track.id, rejected_class)
                )
                state.views, state.is_queued = [], True
            if has_ended:
                del self._tracks[evidence]
        return captures

    def _add_views(self, visible_tracks: list[TrackEvidence]) -> None:
        frame, jpeg = self._camera.frame, b""
        assert frame
        if 0 <= frame.time - self._encoded_at < _VIEW_INTERVAL_SECONDS:
            return
        height, width = frame.image.shape[:2]
        for evidence in visible_tracks:
            state, track = self._tracks.setdefault(evidence, _TrackViews(frame.time, frame.time)), evidence.track
            is_whole = not (track.is_clipped or track.is_partial)
            if state.is_queued or (state.is_whole and not is_whole):
                continue
            if is_whole and not state.is_whole:
                state.views, state.is_whole = [], True
            thumbnail = motion.make_thumbnail(crop_box(frame.image, track.box), _VIEW_THUMBNAIL_SIZE)
            if state.views and not _is_new_view(state, track.box, thumbnail):
                continue
            jpeg, self._encoded_at = jpeg or _encode_frame(frame.image), frame.time
            box = Box(*track.box.tolist()).scale_axes(1 / width, 1 / height)
            state.views.append(View(jpeg, f"{self._camera.name}, frame {frame.index}", box, thumbnail))
            state.last_box, state.viewed_at = track.box, frame.time
            if len(state.views) > _MAX_CANDIDATE_COUNT:
                state.views = [*_select_views(state.views[:-1]), state.views[-1]]


def measure_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean absolute difference of two thumbnails, in gray levels."""
    return cv2.norm(first, second, cv2.NORM_L1) / first.size


def _get_track_match(evidence: TrackEvidence, threshold: float) -> Match:
    nearest = evidence.detection.nearest if evidence.detection else None
    score = min(max(evidence.open_set_score, 1e-9), 1.0)  # only a zone's background scores 0
    return Match(evidence.label, nearest, score, threshold)


def _find_rejected_class(evidence: TrackEvidence, detector: FittedDetector, threshold: float) -> str | None:
    if evidence.embedding is None:
        return None
    embeddings = evidence.embedding[None].astype(np.float32)
    (detection,) = detector.classify_boxes(evidence.track.box[None], np.ones(1), embeddings)
    return None if is_uncertain(Match(None, detection.nearest, detection.score, threshold)) else detection.label


def _is_new_view(state: _TrackViews, box: np.ndarray, thumbnail: np.ndarray) -> bool:
    has_moved = np.linalg.norm(box[:2] - state.last_box[:2]) >= _MIN_VIEW_DISTANCE * box[2:].mean()
    return bool(has_moved) or measure_difference(thumbnail, state.views[-1].thumbnail) >= _MIN_VIEW_DIFFERENCE


def _select_views(views: list[View]) -> list[View]:
    """Return up to _MAX_VIEW_COUNT of `views` whose thumbnails differ most, in their order."""
    pixels = np.array([view.thumbnail.ravel() for view in views], np.float32)
    indices, _ = sample_farthest_points(l2_normalize(pixels - pixels.mean()), _MAX_VIEW_COUNT)
    return [views[index] for index in sorted(indices)]


def _encode_frame(image: np.ndarray) -> bytes:
    if max(image.shape) > _MAX_FRAME_SIZE:
        image = resize_to_fit(image, _MAX_FRAME_SIZE, _MAX_FRAME_SIZE)
    return encode_jpeg(image, _FRAME_JPEG_QUALITY)
