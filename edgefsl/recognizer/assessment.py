"""Assessing new shots against a gallery, at a cost that is nearly independent of the gallery's size."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from edgefsl.detection.boxes import crop_fraction_box
from edgefsl.gallery.shots import NewShot, decode_shot
from edgefsl.gallery.store import Gallery
from edgefsl.imaging.quality import find_image_defect, measure_sharpness
from edgefsl.matchers.classifier import Classifier
from edgefsl.matchers.diversity import DUPLICATE_VIEW_DISTANCE, count_distinct_views, find_outliers
from edgefsl.matchers.support import l2_normalize
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer.embedding_cache import (
    EmbeddingsByDigest,
    GalleryEmbeddings,
    build_support_set,
    normalize_unaugmented_embeddings,
)
from edgefsl.recognizer.object_views import embed_objects, get_frame_box, read_object_crop
from edgefsl.recognizer.results import EnrollReport, ShotWarning, Verdict

MIN_DISTINCT_VIEWS = 3
_MAX_COMPETITOR_COUNT = 4  # the nearest classes, against which new shots are classified
_MAX_SHOTS_PER_COMPETITOR = 12
_MAX_CROPS_PER_COMPETITOR = 4  # each is embedded in every augmentation
_MIN_RELATIVE_SHARPNESS = 0.45  # as a fraction of the median of the shots
# The cosine similarity from which another class or a background shot is evidence of rejection. On the tuning sets,
# it is exceeded by over 90% of the class pairs within a data set, and by under 20% of the pairs across data sets.
_MIN_CONTRAST_SIMILARITY = 0.2
# Fractions of the new shots from which a verdict applies.
_MIN_OVERLAP_FRACTION = 0.3  # twice the false accept rate of the default tolerance
_MIN_WARNING_FRACTION = 1 / 3


@dataclass(frozen=True)
class ShotQuality:
    defect: str | None
    sharpness: float

    @classmethod
    def measure_image(cls, image: np.ndarray) -> "ShotQuality":
        return cls(find_image_defect(image), measure_sharpness(image))


@dataclass(frozen=True)
class _AssessedShot:
    index: int  # among the new shots of all classes
    origin: str
    quality: ShotQuality
    embedding: np.ndarray  # (D,)
    crop_embedding: np.ndarray | None  # (D,), if it is a boxed frame


def find_shot_defects(qualities: Sequence[ShotQuality], normalized_embeddings: np.ndarray) -> list[str | None]:
    """Return a warning reason, or None, for each of the shots of one class that `qualities` describes.

    The first rows of `normalized_embeddings` (N, D) belong to those; any further rows are the class's other shots.
    """
    min_sharpness = _MIN_RELATIVE_SHARPNESS * np.median([quality.sharpness for quality in qualities])
    reasons: list[str | None] = []
    for quality, is_outlier in zip(qualities, find_outliers(normalized_embeddings), strict=False):
        if quality.defect:
            reasons.append(quality.defect)
        elif quality.sharpness < min_sharpness:
            reasons.append("is blurred")
        else:
            reasons.append("is unlike the class's other shots" if is_outlier else None)
    return reasons


class EnrollmentAssessor:
    """Assesses adding the shots `new`, of one or more classes, to `gallery`, whose contents are `before`."""

    def __init__(
        self,
        gallery: Gallery,
        model: EmbeddingModel,
        matcher: str,
        threshold: float,
        before: GalleryEmbeddings,
        new: Iterable[NewShot],
        new_embeddings: Sequence[np.ndarray],
    ) -> None:
        self._gallery, self._model, self._matcher, self._threshold = gallery, model, matcher, threshold
        self._before, self._groups_before = before, before.get_groups()
        self._groups_after = {name: dict(group) for name, group in self._groups_before.items()}
        shots_by_class: dict[str | None, list[_AssessedShot]] = {}
        for index, (shot, vectors) in enumerate(zip(new, new_embeddings, strict=True)):
            self._groups_after.setdefault(shot.name, {})[shot.digest] = vectors
            image, box = decode_shot(shot.jpeg), get_frame_box(shot)
            crop_embedding = model.embed_images([crop_fraction_box(image, box)])[0] if box else None
            assessed = _AssessedShot(index, shot.origin, ShotQuality.measure_image(image), vectors[0], crop_embedding)
            shots_by_class.setdefault(shot.name, []).append(assessed)
        self._class_names = [name for name in self._groups_after if name is not None]
        class_means = [self._normalize_group(self._groups_after[name]).mean(axis=0) for name in self._class_names]
        self._class_means = l2_normalize(np.array(class_means, np.float32).reshape(-1, len(model.center)))
        self._background = self._normalize_group(self._groups_after[None])  # (background shots, D)
        # Built before the shots are stored, so that no read of the gallery can fail after the commit.
        self._reports = [self._build_report(name, shots) for name, shots in shots_by_class.items()]

    def get_reports(self, shot_ids: Sequence[int]) -> list[EnrollReport]:
        """Return a report for each class, in order of first appearance. The new shots were stored as `shot_ids`."""
        return [
            replace(report, doubts=tuple(replace(warning, shot=shot_ids[warning.shot]) for warning in report.doubts))
            for report in self._reports
        ]

    def _build_report(self, name: str | None, shots: Sequence[_AssessedShot]) -> EnrollReport:
        """Return the report on the new `shots` of class `name` (None: the background). Warnings hold shot indices."""
        embeddings = np.array([shot.embedding for shot in shots], np.float32)
        normalized = self._model.normalize_embeddings(embeddings)  # (new shots, D)
        groups = self._select_competitors(name, normalized)
        competitor, confused_fraction = self._find_confusable_class(name, groups, embeddings)
        are_frames_confused = confused_fraction >= _MIN_OVERLAP_FRACTION
        crop_embeddings = [shot.crop_embedding for shot in shots if shot.crop_embedding is not None]
        if are_frames_confused and 2 * len(crop_embeddings) > len(shots):
            crop_groups = {other: self._embed_crops(other) or group for other, group in groups.items()}
            crop_competitor, confused_fraction = self._find_confusable_class(
                name, crop_groups, np.array(crop_embeddings)
            )
            competitor = crop_competitor if confused_fraction >= _MIN_OVERLAP_FRACTION else competitor
        view_count = self._count_views(name, shots)
        is_background = (1 - normalized @ self._background.T).min(axis=1, initial=1) < DUPLICATE_VIEW_DISTANCE
        warnings = () if name is None else self._build_warnings(name, shots, normalized, is_background)

        verdict: Verdict = "good"
        if confused_fraction > 0.5:
            verdict = "looks-like"
        elif name is None:
            pass  # background shots may be dark, blank, repeated and mixed
        elif is_background.mean() > 0.5:
            verdict = "looks-like-background"
        elif len(warnings) / len(shots) >= _MIN_WARNING_FRACTION:
            verdict = "doubtful-shots"
        elif view_count < MIN_DISTINCT_VIEWS:
            verdict = "few-views"
        elif confused_fraction >= _MIN_OVERLAP_FRACTION:
            verdict = "overlaps"
        elif are_frames_confused:
            verdict = "similar-scene"
        elif not self._has_related_contrast(name):
            verdict = "unverified"
        shot_count = len(self._before.snapshot.get_shots(name)) + len(shots)
        looks_like = competitor if verdict in ("looks-like", "overlaps", "similar-scene") else None
        return EnrollReport(name, len(shots), shot_count, view_count, verdict, looks_like, warnings)

    def _count_views(self, name: str | None, shots: Sequence[_AssessedShot]) -> int:
        """Count the distinct views of the object, among the new `shots` and the earlier ones of class `name`."""
        embeddings = embed_objects(self._gallery, self._model, self._before, self._before.snapshot.get_shots(name))
        embeddings += [shot.embedding if shot.crop_embedding is None else shot.crop_embedding for shot in shots]
        return count_distinct_views(self._model.normalize_embeddings(np.array(embeddings, np.float32)))

    def _embed_crops(self, name: str) -> EmbeddingsByDigest:
        """Return the embeddings of the crops of an even sample of the earlier boxed frames of class `name`."""
        shots = list(filter(get_frame_box, self._before.snapshot.get_shots(name)))
        sample = shots[:: 1 + (len(shots) - 1) // _MAX_CROPS_PER_COMPETITOR] if shots else []
        crops = {shot.digest: read_object_crop(self._gallery, shot) for shot in sample}
        return {digest: self._model.embed_augmentations(crop) for digest, crop in crops.items() if crop is not None}

    def _has_related_contrast(self, name: str) -> bool:
        """Return whether another class or a background shot shares enough with class `name` to test its rejection."""
        class_index = self._class_names.index(name)
        contrasts = np.concatenate([np.delete(self._class_means, class_index, axis=0), self._background])
        return bool((contrasts @ self._class_means[class_index] >= _MIN_CONTRAST_SIMILARITY).any())

    def _build_warnings(
        self, name: str, shots: Sequence[_AssessedShot], normalized: np.ndarray, is_background: np.ndarray
    ) -> tuple[ShotWarning, ...]:
        class_embeddings = np.concatenate([normalized, self._normalize_group(self._groups_before.get(name, {}))])
        reasons = find_shot_defects([shot.quality for shot in shots], class_embeddings)
        if is_background.mean() <= 0.5:  # otherwise the verdict reports it, once
            for index in np.flatnonzero(is_background):
                reasons[index] = "looks like the background"
        return tuple(
            ShotWarning(shot.index, shot.origin, reason) for shot, reason in zip(shots, reasons, strict=True) if reason
        )

    def _select_competitors(self, name: str | None, normalized: np.ndarray) -> dict[str, EmbeddingsByDigest]:
        """Return the classes nearest to the new shots' `normalized` embeddings, then the earlier shots of `name`."""
        ranked_names = (self._class_names[index] for index in np.argsort(-self._class_means @ normalized.mean(axis=0)))
        competitors = islice((other for other in ranked_names if other != name), _MAX_COMPETITOR_COUNT)
        groups = {competitor: self._groups_after[competitor] for competitor in competitors}
        if groups and name is not None and name in self._groups_before:
            groups[name] = self._groups_before[name]
        return groups

    def _find_confusable_class(
        self, name: str | None, groups: Mapping[str, EmbeddingsByDigest], embeddings: np.ndarray
    ) -> tuple[str | None, float]:
        """Classify the new shots' `embeddings` (N, D) with a matcher that is fitted to `groups`, which lack them.

        Return the most frequent label other than `name`, and the fraction of the shots that got it.
        """
        if not groups:
            return None, 0.0
        subsampled = (dict(islice(sorted(group.items()), _MAX_SHOTS_PER_COMPETITOR)) for group in groups.values())
        classifier = Classifier.fit(self._matcher, build_support_set(subsampled, {}, self._model))
        class_indices, scores = classifier.classify_embeddings(embeddings)
        labels = (list(groups)[index] for index in class_indices[scores >= self._threshold])
        label_counts = Counter(label for label in labels if label != name)
        if not label_counts:
            return None, 0.0
        competitor, shot_count = label_counts.most_common(1)[0]
        return competitor, shot_count / len(embeddings)

    def _normalize_group(self, group: EmbeddingsByDigest) -> np.ndarray:
        return normalize_unaugmented_embeddings(self._model, group.values())
