"""Evaluate a gallery's detections on labeled scenes.

The field names of the dataclasses are keys of `evaluate --annotations --json`.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefsl.errors import GalleryError, InputError
from edgefsl.evaluation.detection import (
    DetectionMetrics,
    SceneDetections,
    compute_detection_metrics,
    count_objects,
    drop_ignored_detections,
)
from edgefsl.gallery.shots import NewScene, encode_scene, sanitize_text
from edgefsl.gallery.snapshot import GallerySnapshot
from edgefsl.imaging.geometry import Zone
from edgefsl.progress import ProgressTracker, track_silently
from edgefsl.recognizer import BaseRecognizer
from edgefsl.recognizer.file_inference import FileFailure, detect_files
from edgefsl.recognizer.shot_loader import AnnotatedImage, load_shot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Miscount:
    """A scene with a wrong count. Both dictionaries hold only the classes whose count is wrong."""

    source: str
    expected: dict[str, int]
    found: dict[str, int]


@dataclass(frozen=True)
class SceneReport:
    metrics: DetectionMetrics
    tolerance: float
    miscounts: list[Miscount]
    enrolled_scenes: int  # the count of scenes excluded because the gallery holds them
    unreadable: list[str]  # error messages


def evaluate_scenes(
    recognizer: BaseRecognizer,
    annotated_images: Sequence[AnnotatedImage],
    zone: Zone | None = None,
    track: ProgressTracker = track_silently,
) -> SceneReport:
    """Detect in each image that is not enrolled. With `zone`, only the objects whose center it contains count."""
    snapshot = recognizer.gallery.read_snapshot()
    if not snapshot.classes:
        raise GalleryError.create_empty_error(recognizer.gallery.path)
    enrolled_images = _EnrolledImages(snapshot)
    paths = [annotated.path for annotated in annotated_images]
    results = detect_files(recognizer, paths, [zone] if zone else [], keep_images=True)
    scenes, miscounts, errors, excluded_count = [], [], [], 0
    for annotated, result in zip(track(annotated_images, "Scenes"), results, strict=True):
        if isinstance(result, FileFailure):
            errors.append(sanitize_text(result.message))
            continue
        assert result.image is not None
        if enrolled_images.contains_image(result.image):
            excluded_count += 1
            continue
        objects = [
            pair for pair in annotated.objects if all(region.contains_center(pair[1]) for region in result.zones)
        ]
        scene = drop_ignored_detections(SceneDetections(objects, result.detections), annotated.ignored_boxes)
        scenes.append(scene)
        expected, found = count_objects(scene, snapshot.classes)
        if names := sorted(name for name in expected | found if expected[name] != found[name]):
            expected_counts, found_counts = ({name: counts[name] for name in names} for counts in (expected, found))
            miscounts.append(Miscount(str(annotated.path), expected_counts, found_counts))
    if not scenes:
        reason = errors[0] if errors else "All are enrolled in the gallery: pass other scenes, or another --split."
        raise InputError(f"the annotations have no scene to evaluate. {reason}")
    if excluded_count:
        log.warning("Left out %d of the %d scenes: they are enrolled in the gallery.", excluded_count, len(paths))
    metrics = compute_detection_metrics(scenes, snapshot.classes)
    if not metrics.boxes:
        log.warning("No annotated object belongs to an enrolled class. The names must be exactly the gallery's.")
    return SceneReport(metrics, recognizer.tolerance, miscounts, excluded_count, errors)


class _EnrolledImages:
    """Identifies the images that a gallery holds whole, as a scene or as a shot, under any file name."""

    def __init__(self, snapshot: GallerySnapshot) -> None:
        self._scene_digests = {shot.scene.digest for shot in snapshot.shots if shot.scene}
        self._shot_digests = {shot.digest for shot in snapshot.shots if not shot.scene}

    def contains_image(self, image: np.ndarray) -> bool:
        if self._scene_digests and NewScene(encode_scene(image), True).digest in self._scene_digests:
            return True
        return bool(self._shot_digests) and load_shot(None, image, None).digest in self._shot_digests
