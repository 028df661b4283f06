"""An in-memory queue of recent unknown and near-threshold crops and tracks, for a user to label."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from fastapi import HTTPException

from edgefsl.gallery.shots import decode_shot
from edgefsl.imaging.geometry import Box
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.debounce import exceeds_odds_ratio
from edgefsl.live.events import get_utc_timestamp
from edgefsl.live.monitor import Monitor
from edgefsl.matchers.classifier import Classifier
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer import EnrollReport, Match
from edgefsl.recognizer.labels import round_score
from edgefsl.recognizer.object_views import crop_fraction_box
from edgefsl.recognizer.shot_loader import CroppedImage
from edgefsl.server.expiring_store import generate_ids
from edgefsl.server.review_capture import (
    CLOSE_CALL_ODDS_RATIO,
    Capture,
    TrackCapturer,
    View,
    ZoneCapturer,
    is_uncertain,
    measure_difference,
)
from edgefsl.server.schemas import ReviewItem
from edgefsl.server.streams import encode_preview

MAX_ITEMS = 48
_CANDIDATE_COUNT = 3
_MIN_THUMBNAIL_DIFFERENCE = 6  # mean absolute difference in gray levels, below which two crops are duplicates
_PREVIEW_SIZE = 224  # pixels, on the longer side of a track's crop

RevertStep = Callable[[], None]


@dataclass(frozen=True)
class _Scorer:
    """The matcher that the live loop uses, for one revision of the gallery."""

    revision: int
    model: EmbeddingModel
    classifier: Classifier | None
    names: list[str]


@dataclass(eq=False)
class _ReviewEntry:
    id: int
    time: str
    capture: Capture
    match: Match
    scored_revision: int | None = None
    is_resolved: bool = False  # hidden and not removed, so that an undo brings it back
    embedding: tuple[EmbeddingModel, np.ndarray] | None = None  # the mean (1, D) over its views


class ReviewQueue:
    """A monitor observer that keeps up to MAX_ITEMS items. It evicts resolved ones first, and then the oldest."""

    def __init__(self, monitor: Monitor) -> None:
        self.revision = 0
        self._monitor, self._recognizer = monitor, monitor.recognizer
        self._zone_capturer = ZoneCapturer()
        self._track_capturers = {camera: TrackCapturer(camera) for camera in monitor.cameras.values()}
        self._entries: dict[int, _ReviewEntry] = {}
        self._dismissed_thumbnails: deque[list[np.ndarray]] = deque(maxlen=MAX_ITEMS)
        self._item_ids, self._lock, self._scoring_lock = generate_ids(), threading.Lock(), threading.Lock()

    def __call__(self, camera: CameraPipeline) -> None:
        if camera.counter:
            threshold = self._recognizer.threshold
            captures = self._track_capturers[camera].capture_tracks(self._monitor.get_detector(), threshold)
        else:
            captures = self._zone_capturer.capture_zones(camera)
        for capture in captures:
            if not self._is_duplicate(capture):
                self._add_entry(_ReviewEntry(next(self._item_ids), get_utc_timestamp(), capture, capture.match))

    def list_items(self) -> list[ReviewItem]:
        """Return the items, newest first, scored with the gallery's current shots and settings."""
        with self._scoring_lock:
            scorer = self._get_scorer()
            for entry in self._list_entries():
                if entry.scored_revision != scorer.revision:
                    self._score_entry(entry, scorer)
            return [
                _build_item(entry)
                for entry in self._list_entries()
                if entry.scored_revision is not None and not entry.is_resolved
            ]

    def get_item_image(self, item_id: int, view_index: int) -> bytes:
        views = self._get_entry(item_id).capture.views
        if view_index >= len(views):
            raise HTTPException(404, f"expected `view` to be less than {len(views)}, got {view_index}.")
        view = views[view_index]
        return encode_preview(_decode_crop(view), _PREVIEW_SIZE) if view.box else view.jpeg

    def enroll_item(self, item_id: int, name: str | None) -> tuple[EnrollReport, RevertStep]:
        """Enroll the item in the class `name`, or in the background for None. On failure it stays in the queue.

        The second result puts the item back.
        """
        entry = self._pop_entry(item_id)  # first, so that a repeated request cannot enroll it twice
        try:
            return self._enroll_views(entry.capture.views, name), lambda: self._add_entry(entry)
        except Exception:
            self._add_entry(entry)
            raise

    def dismiss_item(self, item_id: int) -> RevertStep:
        """Remove an item, and suppress later duplicates of it. The result puts it back."""
        entry = self._pop_entry(item_id)
        self._dismissed_thumbnails.append(_list_thumbnails(entry.capture))
        return lambda: self._add_entry(entry)

    def _enroll_views(self, views: list[View], name: str | None) -> EnrollReport:
        if name is None:  # one view, since the detector's fit takes only a few background shots
            view = views[len(views) // 2]
            image = _isolate_box(decode_shot(view.jpeg), view.box) if view.box else decode_shot(view.jpeg)
            return self._recognizer.enroll_many({None: [CroppedImage(image, view.origin)]})[0]
        images = [CroppedImage(decode_shot(view.jpeg), view.origin) for view in views]
        scenes = [
            (image, [(name, view.box.scale_axes(*image.image.shape[1::-1]))])
            for image, view in zip(images, views, strict=True)
            if view.box
        ]
        if scenes:  # incomplete, since a frame may hold other objects
            return self._recognizer.enroll_scenes(scenes, complete=False)[0]
        return self._recognizer.enroll_many({name: images})[0]

    def _get_scorer(self) -> _Scorer:
        if self._monitor.detect:
            detector = self._monitor.get_detector()
            return _Scorer(detector.snapshot.revision, detector.model, detector.fit.classifier, detector.names)
        fitted = self._recognizer.get_classifier()
        return _Scorer(fitted.snapshot.revision, fitted.model, fitted.classifier, fitted.names)

    def _score_entry(self, entry: _ReviewEntry, scorer: _Scorer) -> None:
        match, capture = Match(None, None, 0.0, self._recognizer.threshold), entry.capture
        if scorer.classifier:
            if entry.embedding is None or entry.embedding[0] is not scorer.model:
                embeddings = scorer.model.embed_images([_decode_crop(view) for view in capture.views])
                entry.embedding = scorer.model, embeddings.mean(axis=0, keepdims=True)
            embedding = entry.embedding[1]
            (indices,), (similarities,) = scorer.classifier.find_candidates(embedding, _CANDIDATE_COUNT)
            names, score = (
                [scorer.names[index] for index in indices],
                scorer.classifier.classify_embeddings(embedding)[1].item(),
            )
            match = replace(
                match, nearest=names[0], score=score, candidates=list(zip(names, similarities.tolist(), strict=True))
            )
            if capture.track is not None:
                is_rejected = match.nearest == capture.rejected_class
                match = replace(match, score=max(min(score, capture.match.score) if is_rejected else score, 1e-9))
        entry.match, entry.is_resolved, entry.scored_revision = match, not is_uncertain(match), scorer.revision

    def _list_entries(self) -> list[_ReviewEntry]:
        with self._lock:
            return [self._entries[item_id] for item_id in sorted(self._entries, reverse=True)]

    def _add_entry(self, entry: _ReviewEntry) -> None:
        with self._lock:
            if len(self._entries) >= MAX_ITEMS:
                del self._entries[min(self._entries, key=lambda key: (not self._entries[key].is_resolved, key))]
            self._entries[entry.id] = entry
            self.revision += 1

    def _pop_entry(self, item_id: int) -> _ReviewEntry:
        with self._lock:
            entry = self._get_entry(item_id)
            del self._entries[item_id]
            self.revision += 1
        return entry

    def _get_entry(self, item_id: int) -> _ReviewEntry:
        if (entry := self._entries.get(item_id)) is None:
            raise HTTPException(404, "this item is no longer in the review queue.")
        return entry

    def _is_duplicate(self, capture: Capture) -> bool:
        """Return whether every view of `capture` is like a view of one queued or dismissed item."""
        queued = [_list_thumbnails(entry.capture) for entry in self._list_entries() if not entry.is_resolved]
        return any(
            all(
                any(measure_difference(thumbnail, other) < _MIN_THUMBNAIL_DIFFERENCE for other in others)
                for thumbnail in _list_thumbnails(capture)
            )
            for others in (*self._dismissed_thumbnails.copy(), *queued)
        )


def _list_thumbnails(capture: Capture) -> list[np.ndarray]:
    return [view.thumbnail for view in capture.views]


def _decode_crop(view: View) -> np.ndarray:
    image = decode_shot(view.jpeg)
    return crop_fraction_box(image, view.box) if view.box else image


def _isolate_box(frame: np.ndarray, box: Box) -> np.ndarray:
    """Fade `frame` to a plain color around `box`, in fractions. The box keeps its scale, and other objects vanish."""
    mask = np.zeros(frame.shape[:2], np.float32)
    (region := crop_fraction_box(mask, box))[:] = 1
    kernel_size = max(1, min(region.shape) // 8)
    weights = cv2.blur(mask, (kernel_size, kernel_size))[..., None]
    return (frame * weights + np.median(frame[::8, ::8], axis=(0, 1)) * (1 - weights)).round().astype(np.uint8)


def _build_item(entry: _ReviewEntry) -> ReviewItem:
    capture, match = entry.capture, entry.match
    return ReviewItem(
        id=entry.id,
        kind="close-call" if exceeds_odds_ratio(match, 1 / CLOSE_CALL_ODDS_RATIO) else "unknown",
        time=entry.time,
        camera=capture.camera_name,
        zone=capture.zone_name,
        nearest=match.nearest,
        score=round_score(match.score),
        candidates=[name for name, _ in match.candidates],
        track=capture.track,
        views=len(capture.views),
    )
