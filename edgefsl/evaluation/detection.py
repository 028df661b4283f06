"""Detection metrics on labeled scenes. Rates are in percent, and None if they have no samples.

The field names of `ClassMetrics` and `DetectionMetrics` are keys of `evaluate --annotations --json`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from edgefsl.detection.boxes import compute_areas, compute_intersections, compute_ious
from edgefsl.imaging.geometry import Box
from edgefsl.recognizer.results import Detection

MIN_IOU = 0.5
_MIN_IGNORED_FRACTION = 0.5  # of a detection's area inside an ignored box


@dataclass(frozen=True)
class SceneDetections:
    objects: Sequence[tuple[str, Box]]  # the ground truth: class names and boxes
    detections: Sequence[Detection]


@dataclass(frozen=True)
class ClassMetrics:
    """Each ground-truth box counts in exactly one of `correct`, `confused_with`, `unknown` and `missed`."""

    name: str
    enrolled: bool  # if not, its objects should get no label, and the rates are None
    boxes: int  # the ground-truth box count
    labeled: int  # the count of detections with this label
    correct: int
    confused_with: dict[str, int]  # boxes detected with another label, by that label
    unknown: int  # boxes detected without a label
    missed: int  # boxes not detected
    ap50: float | None
    precision: float | None
    recall: float | None
    exact_counts: float | None  # of the scenes that have this class in their ground truth or their labels


@dataclass(frozen=True)
class DetectionMetrics:
    scenes: int
    boxes: int  # the ground-truth box count of enrolled classes
    ap50: float | None  # the mean over the enrolled classes that have boxes
    precision: float | None
    recall: float | None
    exact_counts: float | None  # of all scenes: the label count of every enrolled class is exact
    classes: list[ClassMetrics]  # sorted by name


@dataclass
class _ClassTally:
    ranked: list[tuple[float, bool]] = field(default_factory=list)  # (score, is true positive), by `nearest`
    found_labels: Counter[str | None] = field(default_factory=Counter)  # of the detected ground-truth boxes
    box_count: int = 0
    label_count: int = 0
    exact_count_flags: list[bool] = field(default_factory=list)


def compute_detection_metrics(scenes: Sequence[SceneDetections], enrolled_names: Collection[str]) -> DetectionMetrics:
    """AP50 ranks all detections by `score`, as their `nearest` class. The other metrics use `label`."""
    tallies: dict[str, _ClassTally] = defaultdict(_ClassTally)
    exact_scene_count = 0
    for scene in scenes:
        _tally_boxes(scene, tallies)
        true_counts, label_counts = count_objects(scene, enrolled_names)
        exact_scene_count += true_counts == label_counts
        for name in true_counts | label_counts:
            tallies[name].label_count += label_counts[name]
            tallies[name].exact_count_flags.append(true_counts[name] == label_counts[name])
    classes = [
        _summarize_class(name, name in enrolled_names, tally)
        for name, tally in sorted(tallies.items())
        if tally.box_count or tally.label_count
    ]
    box_count = sum(metrics.boxes for metrics in classes if metrics.enrolled)
    correct_count = sum(metrics.correct for metrics in classes)
    average_precisions = [metrics.ap50 for metrics in classes if metrics.ap50 is not None]
    return DetectionMetrics(
        scenes=len(scenes),
        boxes=box_count,
        ap50=float(np.mean(average_precisions)) if average_precisions else None,
        precision=_compute_percentage(correct_count, sum(metrics.labeled for metrics in classes)),
        recall=_compute_percentage(correct_count, box_count),
        exact_counts=_compute_percentage(exact_scene_count, len(scenes)),
        classes=classes,
    )


def drop_ignored_detections(scene: SceneDetections, ignored_boxes: Sequence[Box]) -> SceneDetections:
    """Drop the detections that are mostly inside one of `ignored_boxes`, unless they overlap a ground-truth box."""
    boxes = _stack_boxes(detection.box for detection in scene.detections)
    ignored_areas = compute_intersections(boxes, _stack_boxes(ignored_boxes)).max(axis=1, initial=0)
    best_ious = compute_ious(boxes, _stack_boxes(box for _, box in scene.objects)).max(axis=1, initial=0)
    is_kept = (ignored_areas < _MIN_IGNORED_FRACTION * compute_areas(boxes)) | (best_ious >= MIN_IOU)
    return SceneDetections(scene.objects, list(compress(scene.detections, is_kept)))


def count_objects(scene: SceneDetections, enrolled_names: Collection[str]) -> tuple[Counter[str], Counter[str]]:
    """Return the ground-truth count and the label count of each enrolled class in `scene`."""
    true_counts = Counter(name for name, _ in scene.objects if name in enrolled_names)
    return true_counts, Counter(detection.label for detection in scene.detections if detection.label is not None)


def compute_average_precision(ranked: Iterable[tuple[float, bool]], box_count: int) -> float | None:
    """Return the all-point interpolated area under the precision-recall curve of (score, is true positive) pairs.

    Among equal scores the false positives rank first, so the result does not depend on the order of `ranked`.
    """
    is_true = np.array([flag for _, flag in sorted(ranked, key=lambda pair: (-pair[0], pair[1]))], bool)
    precisions = is_true.cumsum() / np.arange(1, len(is_true) + 1)
    interpolated = np.maximum.accumulate(precisions[::-1])[::-1]
    return _compute_percentage(float(interpolated[is_true].sum()), box_count)


def _tally_boxes(scene: SceneDetections, tallies: dict[str, _ClassTally]) -> None:
    """Match the detections of `scene` to its ground truth, and add the outcomes to `tallies`."""
    detections = sorted(scene.detections, key=lambda detection: -detection.score)
    names = np.array([name for name, _ in scene.objects], object)
    labels = np.array([detection.label for detection in detections], object)
    nearest_names = np.array([detection.nearest for detection in detections], object)
    boxes = _stack_boxes(detection.box for detection in detections)
    ious = compute_ious(boxes, _stack_boxes(box for _, box in scene.objects))  # (detections, objects)

    nearest_matches = _match_greedily(ious * (nearest_names[:, None] == names))
    for index, detection in enumerate(detections):
        if detection.nearest is not None:
            tallies[detection.nearest].ranked.append((detection.score, index in nearest_matches))

    # Correct labels are matched first, so that a wrong duplicate cannot take their box.
    correct_matches = _match_greedily(ious * (labels[:, None] == names))
    ious[list(correct_matches)] = 0
    ious[:, list(correct_matches.values())] = 0
    for detection_index, object_index in (correct_matches | _match_greedily(ious)).items():
        tallies[names[object_index]].found_labels[labels[detection_index]] += 1
    for name in names:
        tallies[name].box_count += 1


def _stack_boxes(boxes: Iterable[Box]) -> np.ndarray:
    return np.array([tuple(box) for box in boxes], float).reshape(-1, 4)


def _match_greedily(ious: np.ndarray) -> dict[int, int]:
    """Assign to each row of `ious`, in order, the unassigned column of the highest IoU, if that reaches MIN_IOU."""
    is_unassigned, columns_by_row = np.ones(ious.shape[1], bool), {}
    for row_index, row in enumerate(ious):
        candidates = row * is_unassigned
        if candidates.max(initial=0) >= MIN_IOU:
            columns_by_row[row_index] = column_index = int(candidates.argmax())
            is_unassigned[column_index] = False
    return columns_by_row


def _summarize_class(name: str, is_enrolled: bool, tally: _ClassTally) -> ClassMetrics:
    found_labels, positive_count = tally.found_labels, tally.box_count if is_enrolled else 0
    return ClassMetrics(
        name=name,
        enrolled=is_enrolled,
        boxes=tally.box_count,
        labeled=tally.label_count,
        correct=found_labels[name],
        confused_with={label: count for label, count in found_labels.most_common() if label and label != name},
        unknown=found_labels[None],
        missed=tally.box_count - found_labels.total(),
        ap50=compute_average_precision(tally.ranked, positive_count),
        precision=_compute_percentage(found_labels[name], tally.label_count),
        recall=_compute_percentage(found_labels[name], positive_count),
        exact_counts=_compute_percentage(sum(tally.exact_count_flags), len(tally.exact_count_flags)),
    )


def _compute_percentage(numerator: float, denominator: int) -> float | None:
    return 100 * numerator / denominator if denominator else None
