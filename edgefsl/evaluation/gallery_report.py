"""Evaluate a gallery on labeled images, and advise a tolerance for a target false accept or false reject rate.

The field names of the dataclasses are the keys of `evaluate --gallery --json`.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgefsl.datasets.open_set import find_labeled_images
from edgefsl.errors import GalleryError, InputError
from edgefsl.evaluation.metrics import LabeledPredictions, compute_percentage
from edgefsl.evaluation.threshold_advice import (
    MIN_HELD_OUT_CLASS_COUNT,
    find_max_tolerance,
    find_min_tolerance,
    score_held_out_classes,
)
from edgefsl.gallery.shots import decode_shot, normalize_name, sanitize_text
from edgefsl.imaging.geometry import Zone
from edgefsl.matchers.open_set import convert_tolerance_to_threshold
from edgefsl.progress import ProgressTracker, track_silently
from edgefsl.recognizer import BaseRecognizer, Match
from edgefsl.recognizer.labels import format_label
from edgefsl.recognizer.shot_loader import load_shot

DEFAULT_FALSE_REJECT_RATE = 0.05  # applies only without images of unknown classes
_ONE_SIDED_95_Z_SCORE = 1.645

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Misclassification:
    source: str
    label: str | None
    nearest: str | None
    score: float


@dataclass(frozen=True)
class DirectoryResult:
    name: str
    taught: bool  # whether `name` is an enrolled class; if not, the correct label is None
    photos: int  # the image count
    named: int  # images labeled `name`
    unknown: int  # images with no label
    confused_with: dict[str, int]  # the image count of every other label
    mistakes: list[Misclassification]


@dataclass(frozen=True)
class OperatingPoint:
    """The rates at one tolerance, in percent."""

    tolerance: float
    threshold: float
    named: float | None  # true accept rate
    unknown: float | None  # false reject rate
    misnamed: float | None  # misclassification rate
    accepted: float | None  # false accept rate, on unknown classes
    accepted_at_most: float | None  # its 95% upper bound, assuming independent images
    unknown_at_most: float | None  # the same bound on the false reject rate
    held_out_accepted: float | None  # false accept rate on classes that were removed from the gallery in turn


@dataclass(frozen=True)
class GalleryReport:
    taught_photos: int  # the image count of enrolled classes
    stranger_photos: int  # the image count of unknown classes
    error: float | None
    auroc: float | None
    now: OperatingPoint  # at the recognizer's tolerance
    false_accept: float
    false_reject: float | None
    advised: OperatingPoint | None  # see `advise_tolerance`
    folders: list[DirectoryResult]
    enrolled_photos: int  # the count of images excluded because they are shots of the gallery
    unreadable: list[str]  # error messages


def evaluate_gallery(
    recognizer: BaseRecognizer,
    data_directory: Path,
    false_accept_rate: float,
    zone: Zone | None = None,
    track: ProgressTracker = track_silently,
    false_reject_rate: float | None = None,
) -> GalleryReport:
    """Match each image, or its `zone`. A subdirectory holds the class of its name, or else unknown classes."""
    for kind, rate in {"accept": false_accept_rate, "reject": false_reject_rate}.items():
        if rate is not None and not 0 <= rate <= 1:
            raise InputError(f"expected a false {kind} rate from 0 to 1, got {rate!r}.")
    snapshot = recognizer.gallery.read_snapshot()
    if not snapshot.classes:
        raise GalleryError.create_empty_error(recognizer.gallery.path)
    labeled_paths = [
        (normalize_name(sanitize_text(name)), path)
        for name, paths in find_labeled_images(data_directory).items()
        for path in paths
    ]
    shot_digests = {shot.digest for shot in snapshot.shots}
    holds_out_classes = (
        len(snapshot.classes) >= MIN_HELD_OUT_CLASS_COUNT
        and all(name in snapshot.classes for name, _ in labeled_paths)
        and not recognizer.model.manifest.adapter  # its embeddings depend on all classes
    )

    matches: dict[str, dict[Path, Match]] = {}
    embeddings: dict[str, list[np.ndarray]] = {}
    excluded_count, errors = 0, []
    for name, path in track(labeled_paths, "Images"):
        try:
            match = recognizer.match(path, zone=zone)
            shot = load_shot(None, path, zone)
        except InputError as error:
            errors.append(sanitize_text(str(error) if str(path) in str(error) else f"{path}: {error}"))
            continue
        if shot.digest in shot_digests:
            excluded_count += 1
        else:
            matches.setdefault(name, {})[path] = match
            if holds_out_classes:
                embeddings.setdefault(name, []).extend(recognizer.model.embed_images([decode_shot(shot.jpeg)]))
    if not matches:
        reason = errors[0] if errors else "All are shots of the gallery: pass images that were not enrolled."
        raise InputError(f"{data_directory} has no image to evaluate. {reason}")
    if excluded_count:
        log.warning("Left out %d of the images: they are shots of the gallery.", excluded_count)
    _warn_about_directory_names(snapshot.classes, matches)

    labeled_matches = [(name, match) for name, by_path in matches.items() for match in by_path.values()]
    predictions = LabeledPredictions(
        known=[(name, match) for name, match in labeled_matches if name in snapshot.classes],
        unknown=[match for name, match in labeled_matches if name not in snapshot.classes],
    )
    held_out_scores = score_held_out_classes(recognizer, embeddings) if embeddings else []
    if false_reject_rate is None and not predictions.unknown:
        false_reject_rate = DEFAULT_FALSE_REJECT_RATE
    tolerance = advise_tolerance(predictions, false_accept_rate, false_reject_rate, held_out_scores)
    return GalleryReport(
        taught_photos=len(predictions.known),
        stranger_photos=len(predictions.unknown),
        error=predictions.compute_error_rate(),
        auroc=predictions.compute_auroc(),
        now=compute_operating_point(predictions, recognizer.tolerance, held_out_scores),
        false_accept=false_accept_rate,
        false_reject=false_reject_rate,
        advised=None if tolerance is None else compute_operating_point(predictions, tolerance, held_out_scores),
        folders=[_summarize_directory(name, name in snapshot.classes, by_path) for name, by_path in matches.items()],
        enrolled_photos=excluded_count,
        unreadable=errors,
    )


def advise_tolerance(
    predictions: LabeledPredictions,
    false_accept_rate: float,
    false_reject_rate: float | None = None,
    held_out_scores: Sequence[float] = (),
) -> float | None:
    """Return the highest tolerance that meets `false_accept_rate`, or a lower one that meets `false_reject_rate`.

    Without unknown images, `held_out_scores` stand in for them. Return None if no tolerance meets the false accept
    rate, or if there is no score to go by.
    """
    correct_scores = [match.score for name, match in predictions.known if match.nearest == name]
    tolerances = []
    if unknown_scores := [match.score for match in predictions.unknown] or held_out_scores:
        if (max_tolerance := find_max_tolerance(unknown_scores, correct_scores, false_accept_rate)) is None:
            return None
        tolerances.append(max_tolerance)
    if false_reject_rate is not None and correct_scores:
        tolerances.append(find_min_tolerance(correct_scores, false_reject_rate))
    return min(tolerances, default=None)


def compute_operating_point(
    predictions: LabeledPredictions, tolerance: float, held_out_scores: Sequence[float] = ()
) -> OperatingPoint:
    threshold = convert_tolerance_to_threshold(tolerance)
    accepted, unknown = (
        predictions.compute_false_accept_rate(threshold),
        predictions.compute_false_reject_rate(threshold),
    )
    return OperatingPoint(
        tolerance=tolerance,
        threshold=threshold,
        named=predictions.compute_true_accept_rate(threshold),
        unknown=unknown,
        misnamed=predictions.compute_misclassification_rate(threshold),
        accepted=accepted,
        accepted_at_most=_compute_wilson_upper_bound(accepted, len(predictions.unknown)),
        unknown_at_most=_compute_wilson_upper_bound(unknown, len(predictions.known)),
        held_out_accepted=compute_percentage(score >= threshold for score in held_out_scores),
    )


def _compute_wilson_upper_bound(percentage: float | None, sample_count: int) -> float | None:
    """Return the upper end of the Wilson score interval in percent, which is valid for a `percentage` of 0 too."""
    if percentage is None:
        return None
    fraction, correction = percentage / 100, _ONE_SIDED_95_Z_SCORE**2 / sample_count
    half_width = (correction * fraction * (1 - fraction) + correction**2 / 4) ** 0.5
    return 100 * (fraction + correction / 2 + half_width) / (1 + correction)


def _summarize_directory(name: str, is_enrolled: bool, matches: Mapping[Path, Match]) -> DirectoryResult:
    label_counts = Counter(match.label for match in matches.values())
    expected_label = name if is_enrolled else None
    confusions = {label: count for label, count in label_counts.most_common() if label and label != name}
    mistakes = [
        Misclassification(str(path), match.label, match.nearest, match.score)
        for path, match in matches.items()
        if match.label != expected_label
    ]
    return DirectoryResult(
        name, is_enrolled, len(matches), label_counts[name], label_counts[None], confusions, mistakes
    )


def _warn_about_directory_names(class_names: Collection[str], directory_names: Collection[str]) -> None:
    """Report names that could be meant either as a class or as unknown classes, and classes that have no images."""
    untested_names = {name.casefold(): name for name in class_names if name not in directory_names}
    for name in directory_names:
        if name in class_names and format_label(name) != name:
            log.warning(
                "The gallery has a class named '%s', so the directory '%s' counts as that class, not as unknown "
                "classes. If it holds images that must get no label, rename it.",
                name,
                name,
            )
        elif similar_name := untested_names.get(name.casefold()):
            log.warning(
                "The directory '%s' counts as unknown classes. If it shows the class '%s', give it exactly that name.",
                name,
                similar_name,
            )
    if untested_names:
        log.info("There are no images of %d of the gallery's %d classes.", len(untested_names), len(class_names))
