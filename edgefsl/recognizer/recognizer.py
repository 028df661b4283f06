"""Enrolling classes from a few images, and matching images against them."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from operator import length_hint
from typing import Any, TypeVar

import numpy as np

from edgefsl.detection.proposals import Proposals
from edgefsl.errors import GalleryError, InputError
from edgefsl.gallery.following import check_editable
from edgefsl.gallery.shots import NewShot, describe_class, normalize_name
from edgefsl.gallery.store import Gallery, GallerySnapshot, check_limits
from edgefsl.imaging.conversion import ImageLike, convert_to_bgr
from edgefsl.imaging.geometry import Zone
from edgefsl.imaging.source_spec import get_source_id
from edgefsl.matchers.open_set import convert_tolerance_to_threshold
from edgefsl.models.embedding_model import EmbeddingModel, resolve_model
from edgefsl.models.proposal_network import MIN_INPUT_SIZE
from edgefsl.recognizer.arguments import check_flag, check_top_k, check_type, iterate_batch
from edgefsl.recognizer.assessment import EnrollmentAssessor
from edgefsl.recognizer.classifier_cache import fit_from_images
from edgefsl.recognizer.detector import FittedDetector
from edgefsl.recognizer.detector.state import DetectorState
from edgefsl.recognizer.embedding_cache import GalleryEmbeddings, embed_shots
from edgefsl.recognizer.fit_pin import FitPin
from edgefsl.recognizer.gallery_state import FittedClassifier as FittedClassifier
from edgefsl.recognizer.gallery_state import GalleryState
from edgefsl.recognizer.results import Detection, EnrollReport, Match
from edgefsl.recognizer.settings import ModelLoader, SettingsResolver
from edgefsl.recognizer.shot_loader import (
    LabeledBox,
    SceneInput,
    ShotInputs,
    expand_shot_inputs,
    load_region,
    load_scene_shots,
    load_shots,
    validate_scenes,
)
from edgefsl.recognizer.shot_spool import ShotSpool

_Self = TypeVar("_Self", bound="BaseRecognizer")

log = logging.getLogger(__name__)

ProgressCallback = Callable[[int, int], None]  # (embedded shot count, total shot count)
ZoneLike = Zone | str | None  # a zone, the name of a stored zone, or None for the whole image
SourceLike = int | str | os.PathLike[str] | None  # a source or its id (see get_source_id), or None for still images
Regions = Iterable[ImageLike | tuple[ImageLike, ZoneLike]]

_BATCH_SIZE = 64  # images decoded at once, which bounds the memory that a long iterable takes


class BaseRecognizer:
    """Enrollment and matching on an open gallery. The subclass in `edgefsl.api` adds `open`.

    `model`, `matcher` and `tolerance` override the stored settings; those left as None follow the gallery.
    The methods accept `whole_frame`, which has no effect: without `zone`, they use the whole image.
    """

    def __init__(
        self,
        gallery: Gallery,
        load_model: ModelLoader,
        model: str | os.PathLike[str] | None = None,
        matcher: str | None = None,
        tolerance: float | None = None,
    ) -> None:
        self.gallery = gallery
        self.enrollment_replaces_settings = True  # False: enrollment stores settings only if the gallery has none
        snapshot = gallery.read_snapshot()
        self._settings = SettingsResolver(snapshot.settings, load_model, model, matcher, tolerance)
        self._state = GalleryState(gallery, snapshot, self._settings)
        self.fit_pin = FitPin()
        self._detector_state = DetectorState(gallery, self._state, self._settings)

    @property
    def model(self) -> EmbeddingModel:
        """The loaded model. A change to the stored model takes effect at the next match or enrollment."""
        return self._settings.model

    @property
    def matcher(self) -> str:
        return self._settings.get_matcher(self._poll_settings())

    @property
    def tolerance(self) -> float:
        return self._settings.get_tolerance(self._poll_settings())

    @property
    def threshold(self) -> float:
        return convert_tolerance_to_threshold(self.tolerance)

    def close(self) -> None:
        self._state.cache_classifier()
        self.gallery.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def classes(self) -> dict[str, int]:
        """Return the shot count of each class, sorted by name."""
        return {name: len(shots) for name, shots in self.get_current_snapshot().classes.items()}

    def enroll(
        self,
        name: str,
        shots: ShotInputs,
        *,
        zone: ZoneLike = None,
        source_id: SourceLike = None,
        whole_frame: bool = False,
    ) -> EnrollReport:
        """Add `shots` (paths, directories, PIL images or BGR uint8 arrays) to the class `name`; see `enroll_many`."""
        return self.enroll_many({normalize_name(name): shots}, zone=zone, source_id=source_id)[0]

    def enroll_background(
        self, shots: ShotInputs, *, zone: ZoneLike = None, source_id: SourceLike = None, whole_frame: bool = False
    ) -> EnrollReport:
        """Add `shots` that must get no label, such as the empty scene or a bare hand; see `enroll_many`."""
        return self.enroll_many({None: shots}, zone=zone, source_id=source_id)[0]

    def enroll_many(
        self,
        shots_by_class: Mapping[str, ShotInputs] | Mapping[str | None, ShotInputs] | Mapping[None, ShotInputs],
        *,
        zone: ZoneLike = None,
        source_id: SourceLike = None,
        whole_frame: bool = False,
        progress: ProgressCallback | None = None,
    ) -> list[EnrollReport]:
        """Enroll several classes, and store the settings in force, in one transaction. The key None is the background.

        Images are cropped to `zone`, which is stored for `source_id`.
        """
        check_type("shots_by_class", shots_by_class, Mapping, "a dictionary of shots by class name")
        source_id = None if source_id is None else get_source_id(source_id)
        model, existing = self._prepare_enrollment()
        snapshot = existing.snapshot
        images_by_class = [
            (None if name is None else normalize_name(name), expand_shot_inputs(shots))
            for name, shots in shots_by_class.items()
        ]
        _check_capacity(snapshot, {name: length_hint(images) for name, images in images_by_class})  # 0 for an iterator
        with ShotSpool(self.gallery.path.parent) as shots:
            zones = load_shots(images_by_class, _resolve_zone(snapshot, zone, source_id), shots)
            return self._enroll_shots(model, existing, shots, progress, zones, source_id)

    def enroll_scene(
        self, image: ImageLike, objects: Iterable[LabeledBox], *, complete: bool = True
    ) -> list[EnrollReport]:
        """Enroll the `(name, Box)` pairs `objects` from `image`, and return a report for each class.

        Boxes are in the pixels of the upright image, and are clipped to it. With `complete`, the rest of the image is
        background, so an empty list enrolls a background shot. Without it, the image may hold further objects.
        """
        return self.enroll_scenes([(image, objects)], complete=complete)

    def enroll_scenes(
        self,
        scenes: Iterable[SceneInput],
        *,
        complete: bool = True,
        progress: ProgressCallback | None = None,
    ) -> list[EnrollReport]:
        """Like `enroll_scene`, for `(image, objects)` pairs or the result of `read_annotations`. One transaction."""
        check_flag("complete", complete)
        validated = validate_scenes(scenes, bool(complete))
        model, existing = self._prepare_enrollment()
        counts: Counter[str | None] = Counter(name for scene in validated for name, _ in scene.objects)
        counts[None] = sum(not scene.objects for scene in validated)
        _check_capacity(existing.snapshot, counts)
        with ShotSpool(self.gallery.path.parent) as shots:
            load_scene_shots(validated, shots)
            return self._enroll_shots(model, existing, shots, progress)

    def _prepare_enrollment(self) -> tuple[EmbeddingModel, GalleryEmbeddings]:
        check_editable(self._state.read_snapshot().settings)
        model, existing = self._state.read_embeddings(force_store=self.enrollment_replaces_settings)
        model.check_adaptable()
        return model, existing

    def _enroll_shots(
        self,
        model: EmbeddingModel,
        existing: GalleryEmbeddings,
        shots: ShotSpool,
        progress: ProgressCallback | None,
        zones: Sequence[Zone] = (),
        source_id: str | None = None,
    ) -> list[EnrollReport]:
        """Embed and store `shots`, and return a report for each of their classes."""
        check_type("progress", progress, (Callable, type(None)), "a function of (done, total)")
        snapshot = existing.snapshot
        _check_capacity(snapshot, shots.counts)
        embeddings = []
        for vectors in embed_shots(model, (shot.jpeg for shot in shots)):
            embeddings.append(vectors)
            if progress:
                progress(len(embeddings), len(shots))
        assessor = EnrollmentAssessor(self.gallery, model, self.matcher, self.threshold, existing, shots, embeddings)

        stored_settings = self._state.read_snapshot().settings
        keeps_settings = stored_settings and not self.enrollment_replaces_settings
        changes = {} if keeps_settings else self._settings.compute_changes(stored_settings)
        embedded = (replace(shot, embeddings=vectors) for shot, vectors in zip(shots, embeddings, strict=True))
        shot_ids = self.gallery.add_shots(embedded, model.cache_key, zones, changes, source_id=source_id)
        self._state.record_change(model, dict(zip(shot_ids, embeddings, strict=True)))
        _log_setting_changes(stored_settings, changes)
        _warn_about_shared_shots(snapshot, shots)
        if model.manifest.adapter:  # adapts now, so that the next match does not have to
            self._state.read_classifier()
        return assessor.get_reports(shot_ids)

    def match(
        self,
        image: ImageLike,
        *,
        zone: ZoneLike = None,
        source_id: SourceLike = None,
        top_k: int | None = None,
        whole_frame: bool = False,
    ) -> Match:
        """Classify `image` (a path, a PIL image or a BGR uint8 array), or its `zone`.

        `source_id` selects among the stored zones of several sources when `zone` is a name.
        With `top_k`, the result's `candidates` holds that many of the nearest classes.
        """
        return self.match_many([(image, zone)], source_id=source_id, top_k=top_k)[0]

    def match_many(
        self, regions: Regions, *, zone: ZoneLike = None, source_id: SourceLike = None, top_k: int | None = None
    ) -> list[Match]:
        """Classify images, or `(image, zone)` pairs, in batches. `zone` applies to the images that are not in a pair.

        While the gallery is locked, use its last state.
        """
        check_top_k(top_k)
        fitted = self.get_classifier()
        threshold = convert_tolerance_to_threshold(self._settings.get_tolerance(fitted.snapshot.settings))
        matches: list[Match] = []
        for images, zone_names in _load_batches(fitted, iterate_batch("regions", regions), zone, source_id):
            matches += _match_batch(fitted, images, zone_names, threshold, top_k)
        return matches

    def embed(self, images: Regions, *, zone: ZoneLike = None, source_id: SourceLike = None) -> np.ndarray:
        """Return the embeddings of `images`, given as for `match_many`: float32 (N, D).

        They are centered and of unit length, so that the dot product of two is their cosine similarity.
        """
        fitted = self.get_classifier()
        model, batches = fitted.model, _load_batches(fitted, iterate_batch("images", images), zone, source_id)
        embeddings = [model.normalize_embeddings(model.embed_batch(batch)) for batch, _ in batches]
        return np.concatenate([np.zeros((0, len(model.center)), np.float32), *embeddings], dtype=np.float32)

    def detect(self, image: ImageLike, *, zone: ZoneLike = None, source_id: SourceLike = None) -> list[Detection]:
        """Find the objects in `image`, highest score first. With `zone`, keep those whose center is inside it."""
        frame = convert_to_bgr(image)
        resolved_zone = _resolve_zone(self.get_current_snapshot(), zone, source_id)
        scaled_zone = resolved_zone and resolved_zone.scale_to_frame((frame.shape[1], frame.shape[0]))
        detections = self.get_detector().detect_objects(frame)
        return [detection for detection in detections if not scaled_zone or scaled_zone.contains_center(detection.box)]

    def propose_objects(self, frame: np.ndarray, input_size: int = MIN_INPUT_SIZE) -> Proposals:
        """Return class-agnostic proposals for the BGR `frame`, at a longer side of `input_size`. Needs no refit."""
        return self._detector_state.get_network().propose_boxes(frame, [input_size])

    def get_detector(self) -> FittedDetector:
        """Return the detector fitted to the gallery: while it is locked, to its last state."""
        return self.fit_pin.get_fit(self._detector_state.get_detector)

    def rename(self, old: str, new: str, *, merge: bool = False) -> None:
        check_flag("merge", merge)
        self.gallery.rename_class(old, new, merge)
        self._state.record_change()

    def delete(self, name: str) -> None:
        self.gallery.delete_class(name)
        self._state.record_change()

    def store_settings(self) -> None:
        """Store the model, model version, matcher and tolerance in force. Running recognizers follow them."""
        stored_settings = self._state.read_snapshot().settings
        check_editable(stored_settings)
        if not self._settings.uses_stored_classifier(stored_settings):
            # Fit first: a model or matcher that fails is not stored, and services find the embeddings cached.
            self._state.read_embeddings(force_store=True)
            self._state.read_classifier()
        if changes := self._settings.compute_changes(stored_settings):
            self.gallery.update_settings(changes)
            self._state.record_change()
            _log_setting_changes(stored_settings, changes)
            if self.model.manifest.adapter and not self._settings.uses_stored_classifier(stored_settings):
                self._state.read_classifier()  # caches the adaptation, for devices without torch

    def get_current_snapshot(self) -> GallerySnapshot:
        """Return the gallery's contents without waiting: while it is locked, those that were read last."""
        return self._state.poll_snapshot()

    def get_embeddings(self) -> GalleryEmbeddings:
        """Return the gallery's current contents with the embeddings of every shot. May wait for a lock."""
        return self._state.read_embeddings()[1]

    def get_classifier(self) -> FittedClassifier:
        """Return the model and classifier fitted to the gallery: while it is locked, to its last state."""
        return self.fit_pin.get_fit(self._state.get_classifier)

    def fit_fp32_classifier(self) -> FittedClassifier:
        """Like `get_classifier`, but with the model's FP32 graph instead of its CPU-only one. Writes no cache."""
        while self.model.manifest.cpu_sha256 and (snapshot := self.gallery.read_snapshot()).classes:
            log.info("Embedding %d shots in FP32.", len(snapshot.shots))
            fp32_model = EmbeddingModel(*resolve_model(self.model.reference))
            if fit := fit_from_images(self.gallery, snapshot, fp32_model, self.matcher):
                return FittedClassifier(snapshot, list(snapshot.classes), *fit)
        return self.get_classifier()

    def _poll_settings(self) -> Mapping[str, Any]:
        with suppress(GalleryError):  # the settings stay readable after `close`
            self._state.poll_snapshot()
        return self._state.last_snapshot.settings


def _load_batches(
    fitted: FittedClassifier, regions: Iterator[Any], default_zone: ZoneLike, source_id: SourceLike
) -> Iterator[tuple[np.ndarray, list[str | None]]]:
    """Yield the network inputs of `regions`, which are images or `(image, zone)` pairs, and their zones' names."""
    default_zone = _resolve_zone(fitted.snapshot, default_zone, source_id)
    while True:
        images, zone_names = [], []
        for region in islice(regions, _BATCH_SIZE):  # loaded one by one, since an iterator may reuse its buffer
            image, zone = region if isinstance(region, tuple | list) and len(region) == 2 else (region, default_zone)
            zone = _resolve_zone(fitted.snapshot, zone, source_id)
            images.append(load_region(image, zone, fitted.model.input_size))
            zone_names.append(zone.name if zone else None)
        if not images:
            return
        yield np.array(images), zone_names


def _match_batch(
    fitted: FittedClassifier,
    images: np.ndarray,
    zone_names: Sequence[str | None],
    threshold: float,
    top_k: int | None,
) -> list[Match]:
    if fitted.classifier is None:
        return [Match(None, None, 0.0, threshold, zone_name) for zone_name in zone_names]
    embeddings = fitted.model.embed_batch(images)
    indices, scores = fitted.classifier.classify_embeddings(embeddings)
    matches = [
        Match(fitted.names[index] if score >= threshold else None, fitted.names[index], score, threshold, zone_name)
        for index, score, zone_name in zip(indices, scores.tolist(), zone_names, strict=True)
    ]
    if top_k:
        candidates = fitted.classifier.find_candidates(embeddings, top_k)
        for match, class_indices, similarities in zip(matches, *candidates, strict=True):
            names = [fitted.names[index] for index in class_indices]
            match.candidates.extend(zip(names, similarities.tolist(), strict=True))
    return matches


def _resolve_zone(snapshot: GallerySnapshot, zone: ZoneLike, source_id: SourceLike) -> Zone | None:
    check_type("source_id", source_id, (int, str, os.PathLike, type(None)), "a camera index, a URL or a path")
    if isinstance(zone, str):
        return snapshot.get_zone(zone, None if source_id is None else get_source_id(source_id))
    if zone is None or isinstance(zone, Zone):
        return zone
    raise InputError(f"expected `zone` to be a Zone or the name of a stored zone, got {type(zone).__name__}.")


def _check_capacity(snapshot: GallerySnapshot, added_counts: Mapping[str | None, int]) -> None:
    """Raise GalleryError if adding `added_counts` shots, by class name, would exceed a limit."""
    class_count = len({name for name in added_counts if name}.union(snapshot.classes))
    background_shot_count = len(snapshot.background) + added_counts.get(None, 0)
    check_limits(class_count, background_shot_count, len(snapshot.shots) + sum(added_counts.values()))


def _log_setting_changes(stored_settings: Mapping[str, object], changes: Mapping[str, object]) -> None:
    for key, value in changes.items():
        if key in stored_settings and value is not None:
            log.info("The gallery's %s is now %s (it was %s).", key, value, stored_settings[key])


def _warn_about_shared_shots(snapshot: GallerySnapshot, new_shots: Iterable[NewShot]) -> None:
    """Log each pair of classes that holds identical images as a result of `new_shots`."""
    names_by_digest = {shot.digest: shot.name for shot in snapshot.shots}
    pairs = Counter((shot.name, names_by_digest.setdefault(shot.digest, shot.name)) for shot in new_shots)
    for (name, other_name), shot_count in pairs.items():
        if name != other_name:
            log.warning(
                "%d of the new shots of %s are identical to shots of %s, so they will match neither reliably. "
                "Delete one copy with `edgefsl gallery delete`, or use `edgefsl gallery rename --merge`.",
                shot_count,
                describe_class(name),
                describe_class(other_name),
            )
