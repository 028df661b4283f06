"""Cross-validating a whole gallery, to find confused classes and suspect shots."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from edgefsl.errors import GalleryError
from edgefsl.gallery.shots import Shot
from edgefsl.matchers.classifier import Classifier
from edgefsl.matchers.diversity import count_distinct_views
from edgefsl.matchers.support import l2_normalize
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer import BaseRecognizer, ShotWarning
from edgefsl.recognizer.assessment import MIN_DISTINCT_VIEWS, ShotQuality, find_shot_defects
from edgefsl.recognizer.detector.objects import ObjectCache, ShotDeletedError, decode_stored_image
from edgefsl.recognizer.embedding_cache import GalleryEmbeddings, build_support_set, normalize_unaugmented_embeddings
from edgefsl.recognizer.object_views import embed_objects

_FOLD_COUNT = 5
# A repeated check of a large gallery cross-validates only the changed classes, against their nearest neighbors.
_MIN_INCREMENTAL_CLASS_COUNT, _MAX_CHANGED_CLASS_COUNT, _NEIGHBOR_COUNT = 100, 8, 12


@dataclass(frozen=True)
class ClassCheck:
    name: str
    shots: list[Shot]
    distinct_views: int
    tested: int  # the number of shots that were held out; 0 for a class with one distinct shot
    named: int  # the number of those that got the correct label
    confused_with: dict[str, int] = field(default_factory=dict)  # the number that were nearest to each other class
    doubts: list[ShotWarning] = field(default_factory=list)

    @property
    def few_views(self) -> bool:
        return self.distinct_views < MIN_DISTINCT_VIEWS


@dataclass(frozen=True)
class _Prediction:
    nearest: str
    is_accepted: bool  # the open-set score reached the threshold


@dataclass(frozen=True)
class _ClassContents:
    """The part of a check that does not depend on the other classes."""

    view_count: int
    defects: list[str | None]  # for each shot
    mean: np.ndarray  # (D,), of unit length


def check_gallery(recognizer: BaseRecognizer) -> list[ClassCheck]:
    """Return one check for each class. Every shot is classified by a matcher that was fitted without it."""
    return GalleryChecker(recognizer).check_classes()


class GalleryChecker:
    """Checks a gallery repeatedly, and reads the images of only those classes that have changed. Not thread-safe.

    With `detect`, it compares the objects' crops, as detection does, and otherwise the whole shots.
    """

    def __init__(self, recognizer: BaseRecognizer, detect: bool = False) -> None:
        self._recognizer, self._detect = recognizer, detect
        self._model: EmbeddingModel | None = None
        self._contents: dict[tuple[int, ...], _ClassContents] = {}  # by the class's shot ids
        self._objects: ObjectCache | None = None
        self._predictions: dict[int, _Prediction] = {}  # by shot id
        self._predicted_keys: dict[str, tuple[int, ...]] = {}  # the shot ids, by class, that `_predictions` are for
        self._predicted_context: object = None  # everything else that they depend on
        self._is_canceled = False

    def cancel_checks(self) -> None:
        """From any thread: make the check in progress raise GalleryError before it reads another class."""
        self._is_canceled = True

    def check_classes(self) -> list[ClassCheck]:
        while True:
            embeddings = self._recognizer.get_embeddings()
            try:
                return self._check_snapshot(embeddings)
            except ShotDeletedError:
                gallery = self._recognizer.gallery
                if gallery.get_revision() == embeddings.snapshot.revision:
                    message = f"{gallery.path} is damaged: a shot has no image. Restore it from a copy."
                    raise GalleryError(message) from None

    def _check_snapshot(self, embeddings: GalleryEmbeddings) -> list[ClassCheck]:
        recognizer, classes = self._recognizer, embeddings.snapshot.classes
        if self._model is not recognizer.model:
            self._model, self._contents, self._objects = recognizer.model, {}, None
        if self._detect:
            embeddings = self._embed_object_crops(embeddings)
        keys = {name: tuple(shot.id for shot in shots) for name, shots in classes.items()}
        for name, key in keys.items():
            if self._is_canceled:
                raise GalleryError("the check was canceled.")
            if key not in self._contents:
                self._contents[key] = self._measure_class(classes[name], embeddings)
        self._contents = {key: self._contents[key] for key in keys.values()}
        self._update_predictions(embeddings, keys)
        return [_check_class(name, classes[name], self._contents[key], self._predictions) for name, key in keys.items()]

    def _update_predictions(self, embeddings: GalleryEmbeddings, keys: dict[str, tuple[int, ...]]) -> None:
        recognizer, snapshot, old_keys = self._recognizer, embeddings.snapshot, self._predicted_keys
        context = recognizer.model, recognizer.matcher, recognizer.threshold, snapshot.background
        changed_names = {name for name in (*keys, *old_keys) if keys.get(name) != old_keys.get(name)}
        kept = {shot_id: old for shot_id, old in self._predictions.items() if old.nearest not in changed_names}
        outdated_ids = self._predictions.keys() - kept.keys()
        outdated_names = {name for name, key in keys.items() if name in changed_names or outdated_ids.intersection(key)}
        is_small_change = len(keys) >= _MIN_INCREMENTAL_CLASS_COUNT and len(outdated_names) <= _MAX_CHANGED_CLASS_COUNT
        if context != self._predicted_context or (changed_names and not is_small_change):
            self._predictions = _classify_held_out_shots(recognizer, embeddings)
        else:
            names, means = list(keys), np.array([self._contents[key].mean for key in keys.values()])
            nearest = (np.argsort(-means @ means[names.index(name)])[: 1 + _NEIGHBOR_COUNT] for name in outdated_names)
            subset = outdated_names.union(names[index] for indices in nearest for index in indices)
            subset_snapshot = replace(snapshot, classes={name: snapshot.classes[name] for name in sorted(subset)})
            predictions = _classify_held_out_shots(recognizer, replace(embeddings, snapshot=subset_snapshot))
            # A neighbor's own rivals may be outside the subset, so only its confusions with a changed class count.
            outdated_ids = {shot_id for name in outdated_names for shot_id in keys[name]}
            self._predictions = {
                shot_id: old
                for shot_id, old in kept.items()
                if shot_id in snapshot.shots_by_id and shot_id not in outdated_ids
            } | {
                shot_id: new
                for shot_id, new in predictions.items()
                if shot_id in outdated_ids or new.nearest in changed_names
            }
        self._predicted_keys, self._predicted_context = keys, context

    def _embed_object_crops(self, embeddings: GalleryEmbeddings) -> GalleryEmbeddings:
        """Return the embeddings of the class shots' objects, without the background."""
        recognizer = self._recognizer
        network = recognizer.get_detector().network  # the fit stores the objects in the gallery's cache
        self._objects = self._objects or ObjectCache(recognizer.gallery, network, recognizer.model)
        objects = self._objects.get_objects(embeddings, store=False)
        vectors = {shot_id: shot_object.embeddings for shot_id, shot_object in objects.items()}
        return GalleryEmbeddings(replace(embeddings.snapshot, background=[]), vectors)

    def _measure_class(self, shots: list[Shot], embeddings: GalleryEmbeddings) -> _ClassContents:
        gallery, model = self._recognizer.gallery, self._recognizer.model
        qualities = [ShotQuality.measure_image(decode_stored_image(gallery.read_shot_image(shot.id))) for shot in shots]
        views = normalized = normalize_unaugmented_embeddings(model, (embeddings.vectors[shot.id] for shot in shots))
        if not self._detect:
            if not (object_embeddings := embed_objects(gallery, model, embeddings, shots)):
                raise ShotDeletedError
            views = model.normalize_embeddings(np.array(object_embeddings, np.float32))
        return _ClassContents(
            count_distinct_views(views), find_shot_defects(qualities, normalized), l2_normalize(normalized.mean(axis=0))
        )


def _check_class(
    name: str, shots: list[Shot], contents: _ClassContents, predictions: dict[int, _Prediction]
) -> ClassCheck:
    tested = {shot.id: predictions[shot.id] for shot in shots if shot.id in predictions}
    competitors = {shot_id: prediction.nearest for shot_id, prediction in tested.items() if prediction.nearest != name}
    warnings = []
    for shot, defect in zip(shots, contents.defects, strict=True):
        reasons = [defect] if defect else []
        if shot.id in competitors:
            reasons.append(f"looks more like '{competitors[shot.id]}'")
        if reasons:
            warnings.append(ShotWarning(shot.id, shot.origin, " and ".join(reasons)))
    correct_count = sum(prediction.nearest == name and prediction.is_accepted for prediction in tested.values())
    confusion_counts = dict(Counter(competitors.values()).most_common())
    return ClassCheck(name, shots, contents.view_count, len(tested), correct_count, confusion_counts, warnings)


def _classify_held_out_shots(recognizer: BaseRecognizer, embeddings: GalleryEmbeddings) -> dict[int, _Prediction]:
    """Run k-fold cross-validation. Return the prediction for each shot id that has a fold."""
    classes, background = embeddings.snapshot.classes, embeddings.get_group(embeddings.snapshot.background)
    names = list(classes)
    fold_by_shot_id: dict[int, int] = {}
    for shots in classes.values():
        digest_indices = {digest: index for index, digest in enumerate(dict.fromkeys(shot.digest for shot in shots))}
        if len(digest_indices) > 1:  # folds are contiguous, since consecutive frames are near duplicates
            for shot in shots:
                fold_by_shot_id[shot.id] = digest_indices[shot.digest] * _FOLD_COUNT // len(digest_indices)
    predictions = {}
    for fold in set(fold_by_shot_id.values()):
        support_groups = (
            embeddings.get_group(shot for shot in shots if fold_by_shot_id.get(shot.id) != fold)
            for shots in classes.values()
        )
        classifier = Classifier.fit(recognizer.matcher, build_support_set(support_groups, background, recognizer.model))
        held_out_ids = [shot_id for shot_id, shot_fold in fold_by_shot_id.items() if shot_fold == fold]
        queries = np.array([embeddings.vectors[shot_id][0] for shot_id in held_out_ids], np.float32)
        for shot_id, class_index, score in zip(held_out_ids, *classifier.classify_embeddings(queries), strict=True):
            predictions[shot_id] = _Prediction(names[class_index], bool(score >= recognizer.threshold))
    return predictions
