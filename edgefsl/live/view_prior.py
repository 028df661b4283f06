"""Evidence from an object's size and color, for classes that were enrolled as they passed this camera.

A crop is scaled to a square, and the matcher is fitted to ignore color casts, so the open-set score cannot tell a lemon
from an orange that is half as large again. Under one fixed camera both cues are reliable. Each shifts the score's logit
by a log-likelihood ratio: of a Gaussian around the class's shots, against a wider one for other objects.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edgefsl.detection.boxes import convert_to_pixels
from edgefsl.gallery.database import GalleryBusyError
from edgefsl.gallery.shots import Shot, decode_shot
from edgefsl.gallery.store import Gallery
from edgefsl.live import motion
from edgefsl.recognizer import Detection
from edgefsl.recognizer.detector import FittedDetector

# Standard deviations within a class: of the log of a box's diagonal, and of CIELAB's a* and b*.
_DEVIATIONS = np.array([0.12, 10.0, 10.0])
_OTHER_DEVIATION_FACTOR = 3.0
_MAX_SIZE_PENALTY, _MAX_COLOR_PENALTY = 4.0, 1.0  # logits; another side of an object may have another color
_MIN_CLASS_COUNT, _MAX_CLASS_COUNT = 3, 50  # outside this range a score is never raised

# A class passed the camera if its shots moved this far, in box diagonals, at a constant size.
_MIN_SHOT_COUNT, _MIN_TRAVEL, _MAX_LOG_SIZE_DEVIATION = 3, 0.5, 0.1
_MAX_ASPECT_ERROR = 0.02
_VIEW_SIZE = 32  # pixels
_MAX_VIEW_DIFFERENCE = 0.08  # the median difference between two frames of one view, over their mean brightness
_COLOR_GRID_SIZE, _COLOR_FRACTION = 12, 0.7  # samples on each side, over this fraction of the box


@dataclass(frozen=True)
class _ClassModel:
    features: np.ndarray  # (3,)
    aspect_ratio: float  # of the shots
    view: np.ndarray


def measure_features(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the log of the diagonal of `box` in image widths, and the median a* and b* of its middle.

    Unlike the area, the diagonal hardly changes as a thin object turns.
    """
    left, top = np.clip(box[:2] + box[2:] * (1 - _COLOR_FRACTION) / 2, 0, np.array(image.shape[1::-1]) - 1).astype(int)
    width, height = np.maximum(box[2:] * _COLOR_FRACTION, 1).astype(int)
    pixels = cv2.resize(image[top : top + height, left : left + width], (_COLOR_GRID_SIZE,) * 2).astype(np.float32)
    chroma = np.median(cv2.cvtColor(pixels / 255, cv2.COLOR_BGR2Lab)[..., 1:].reshape(-1, 2), axis=0)
    return np.array([math.log(math.hypot(*box[2:]) / image.shape[1]), *chroma])


class ViewPrior:
    """The size and color of a detector's classes, read from the gallery when they are first needed."""

    def __init__(self) -> None:
        self._detector: FittedDetector | None = None
        self._gallery: Gallery | None = None
        self._models: dict[str, _ClassModel | None] = {}
        self._view, self._aspect_ratio = np.zeros((_VIEW_SIZE, _VIEW_SIZE, 3), np.float32), 0.0

    def set_detector(self, detector: FittedDetector, gallery: Gallery) -> None:
        self._detector, self._gallery, self._models = detector, gallery.create_nonblocking_view(), {}

    def set_view(self, image: np.ndarray) -> None:
        self._view, self._aspect_ratio = _make_view(image), image.shape[1] / image.shape[0]

    def adjust_detection(
        self, detection: Detection, objectness: float, embedding: np.ndarray, features: np.ndarray
    ) -> Detection:
        """Return `detection`, which is that of `embedding`, with a score and label that also account for `features`."""
        assert self._detector
        if detection.nearest is None or not detection.score:
            return detection
        name, names = detection.nearest, self._detector.snapshot.classes
        if (ratio := self._compute_log_ratio(name, features)) is None:
            return detection
        candidates = names if len(names) <= _MAX_CLASS_COUNT else ()
        all_ratios = {candidate: self._compute_log_ratio(candidate, features) for candidate in candidates}
        ratios = {candidate: value for candidate, value in all_ratios.items() if value is not None} | {name: ratio}
        score, threshold = _shift_score(detection.score / objectness, name, ratios), self._detector.threshold
        best_name = max(ratios, key=ratios.__getitem__)
        if score < threshold and best_name != name:  # of two similar classes, the matcher may prefer the wrong size
            best_score = _shift_score(self._compute_class_score(embedding, best_name), best_name, ratios)
            name, score = (best_name, best_score) if best_score >= threshold else (name, score)
        return Detection(detection.box, name if score >= threshold else None, name, float(objectness * score))

    def _compute_class_score(self, embedding: np.ndarray, name: str) -> float:
        """Return the open-set score of `embedding` for the class `name`, which need not be its nearest."""
        assert self._detector
        classifier, class_indices = self._detector.fit.classifier, np.array([self._detector.names.index(name)])
        assert classifier
        normalized = classifier.normalize_embeddings(embedding[None].astype(np.float32))
        return classifier.open_set_scorer.compute_scores(normalized, class_indices).item()

    def _compute_log_ratio(self, name: str, features: np.ndarray) -> float | None:
        """Return the evidence of `features` for the class `name`, or None unless it was enrolled in this view."""
        assert self._detector
        if name not in self._models:
            try:
                self._models[name] = self._read_model(self._detector.snapshot.classes[name])
            except GalleryBusyError:
                return None
        model = self._models[name]
        if model is None or abs(model.aspect_ratio / self._aspect_ratio - 1) > _MAX_ASPECT_ERROR:
            return None
        if np.median(abs(model.view - self._view)) > _MAX_VIEW_DIFFERENCE:
            return None
        penalties = np.square((features - model.features) / _DEVIATIONS) / 2 * (1 - _OTHER_DEVIATION_FACTOR**-2)
        size_ratio, *color_ratios = (math.log(_OTHER_DEVIATION_FACTOR) - penalties).tolist()
        return max(size_ratio, -_MAX_SIZE_PENALTY) + max(sum(color_ratios), -_MAX_COLOR_PENALTY)

    def _read_model(self, shots: list[Shot]) -> _ClassModel | None:
        assert self._gallery
        boxes = np.array([[*shot.box] for shot in shots if shot.box and not (shot.scene and shot.scene.is_complete)])
        if len(boxes) < max(len(shots), _MIN_SHOT_COUNT):
            return None
        diagonals = np.hypot(*boxes[:, 2:].T)
        travel = np.ptp(boxes[:, :2] + boxes[:, 2:] / 2, axis=0).max() / np.median(diagonals)
        if travel < _MIN_TRAVEL or np.log(diagonals).std() > _MAX_LOG_SIZE_DEVIATION:
            return None
        features = []
        for index in np.linspace(0, len(shots) - 1, _MIN_SHOT_COUNT).astype(int):
            shot = shots[index]  # the console files a track as boxes in incomplete scenes
            jpeg = (
                self._gallery.read_scene_image(shot.scene.id) if shot.scene else self._gallery.read_shot_image(shot.id)
            )
            if jpeg is None:
                return None
            image = decode_shot(jpeg)
            features.append(measure_features(image, convert_to_pixels(boxes[index], image.shape)))
        return _ClassModel(np.median(features, axis=0), image.shape[1] / image.shape[0], _make_view(image))


def _shift_score(score: float, name: str, log_ratios: dict[str, float]) -> float:
    """Add the evidence for the class `name` to the logit of `score`. What fits another class as well adds nothing."""
    shift = log_ratios[name]
    if shift > 0:
        rival_ratios = [ratio for rival, ratio in log_ratios.items() if rival != name]
        shift = max(0, shift - max(0, *rival_ratios)) if len(log_ratios) >= _MIN_CLASS_COUNT else 0
    return score / (score + max(1 - score, 0) * math.exp(-shift))


def _make_view(image: np.ndarray) -> np.ndarray:
    thumbnail = motion.make_thumbnail(image, _VIEW_SIZE).astype(np.float32)
    return thumbnail / max(float(thumbnail.mean()), 1.0)
