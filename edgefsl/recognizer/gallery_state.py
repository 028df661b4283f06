"""A recognizer's in-memory state, which follows the gallery: snapshot, model, embeddings and classifier."""

import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from edgefsl.errors import GalleryError
from edgefsl.gallery.database import GalleryBusyError, retry_while_busy
from edgefsl.gallery.store import Gallery, GallerySnapshot
from edgefsl.matchers.classifier import FIT_VERSION, Classifier, check_matcher
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer.classifier_cache import deserialize_fit, fit_from_images, serialize_fit
from edgefsl.recognizer.embedding_cache import EmbeddingCache, GalleryEmbeddings, build_support_set
from edgefsl.recognizer.settings import SettingsResolver

# Caching a classifier costs a disk sync, so one that is quick to fit is cached on close, or not at all.
_MIN_SHOTS_TO_CACHE_ON_CLOSE, _MIN_SHOTS_TO_CACHE_AT_ONCE = 20, 200


@dataclass(frozen=True)
class FittedClassifier:
    """The model and classifier for one revision of a gallery."""

    snapshot: GallerySnapshot
    names: list[str]
    model: EmbeddingModel  # adapted to the classes, if it has an adapter
    classifier: Classifier | None  # None without classes


class GalleryState:
    """Thread-safe. No lock is held while waiting for the database, so a blocked call never delays another thread.

    The gallery caches one model's embeddings and one classifier. Only those of the stored settings are written, so that
    an override does not evict what a service needs at its next start.
    """

    def __init__(self, gallery: Gallery, snapshot: GallerySnapshot, settings: SettingsResolver) -> None:
        self._gallery, self._snapshot, self._settings = gallery.create_nonblocking_view(), snapshot, settings
        self._snapshot_lock, self._fit_lock = threading.Lock(), threading.RLock()
        self._embedding_cache = EmbeddingCache(self._gallery, settings.model)
        self._fitted: FittedClassifier | None = None
        self._fit_key = self.compute_fit_key(snapshot)
        self._is_fit_cached = False
        # Read the first classifier's inputs now, so that a lock taken later does not delay the first match.
        self._initial_revision = snapshot.revision
        self._initial_fit = gallery.read_cached_fit(self._fit_key, snapshot.revision)
        if self._initial_fit is None:
            retry_while_busy(lambda: self._embedding_cache.load_stored_embeddings(snapshot))

    @property
    def last_snapshot(self) -> GallerySnapshot:
        return self._snapshot

    def poll_snapshot(self) -> GallerySnapshot:
        """Return the current snapshot, or the last one if the gallery is locked."""
        with suppress(GalleryBusyError):
            return self._refresh_snapshot()
        return self._snapshot

    def read_snapshot(self) -> GallerySnapshot:
        """Return the current snapshot, waiting for a lock if necessary."""
        return retry_while_busy(self._refresh_snapshot)

    def get_classifier(self) -> FittedClassifier:
        """Return the current classifier, or the last one if the gallery is locked. Wait only if there is none."""
        try:
            return self._refresh_classifier()
        except GalleryBusyError:
            return self._fitted or self.read_classifier()

    def read_classifier(self) -> FittedClassifier:
        """Return the classifier of the last snapshot or a later one, waiting for a lock if necessary."""
        return retry_while_busy(self._refresh_classifier)

    def read_embeddings(self, *, force_store: bool = False) -> tuple[EmbeddingModel, GalleryEmbeddings]:
        """Return the model in force and the current embeddings. `force_store` caches an overriding model's too."""

        def refresh_embeddings() -> tuple[EmbeddingModel, GalleryEmbeddings]:
            with self._fit_lock:
                while True:
                    snapshot = self._refresh_snapshot()
                    self._follow_model(snapshot)
                    store = force_store or self._settings.uses_stored_model(snapshot.settings)
                    if embeddings := self._embedding_cache.get_embeddings(snapshot, store):
                        return self._settings.model, embeddings

        return retry_while_busy(refresh_embeddings)

    def poll_model(self) -> tuple[GallerySnapshot, EmbeddingModel]:
        """Return the current snapshot and its model, adapted to it if it has an adapter. May raise GalleryBusyError."""
        with self._fit_lock:
            snapshot = self.poll_snapshot()
            self._follow_model(snapshot)
            if not self._settings.model.manifest.adapter:
                return snapshot, self._settings.model
            fitted = self._refresh_classifier()
            return fitted.snapshot, fitted.model

    def get_embeddings(self, snapshot: GallerySnapshot) -> GalleryEmbeddings | None:
        """Return the embeddings of `snapshot`, or None if a shot was deleted since. May raise GalleryBusyError."""
        with self._fit_lock:
            return self._embedding_cache.get_embeddings(snapshot, self._settings.uses_stored_model(snapshot.settings))

    def record_change(
        self, model: EmbeddingModel | None = None, vectors: Mapping[int, np.ndarray] | None = None
    ) -> None:
        """Load a change that this process committed, so that the next match sees it even if the gallery is locked.

        `vectors` holds the embeddings under `model` of any new shots, by shot id.
        """
        self.read_snapshot()
        with self._fit_lock:
            if vectors and model is self._embedding_cache.model:
                self._embedding_cache.add_embeddings(vectors)

    def cache_classifier(self, min_shot_count: int = _MIN_SHOTS_TO_CACHE_ON_CLOSE) -> None:
        """Write the classifier to the gallery if it has `min_shot_count` shots or an adaptation. Never wait."""
        with self._fit_lock:
            fitted = self._fitted
            if self._is_fit_cached or fitted is None or fitted.classifier is None:
                return
            is_slow_to_fit = bool(fitted.model.adaptation) or len(fitted.snapshot.shots) >= min_shot_count
            if is_slow_to_fit and self._settings.uses_stored_classifier(fitted.snapshot.settings):
                with suppress(GalleryError):  # recognition continues on a locked, full or read-only gallery
                    data = serialize_fit(fitted.model, fitted.classifier)
                    self._gallery.store_fit(self._fit_key, fitted.snapshot.revision, data)
                    self._is_fit_cached = True

    def _refresh_snapshot(self) -> GallerySnapshot:
        with self._snapshot_lock:
            if self._gallery.get_revision() != self._snapshot.revision:
                self._snapshot = self._gallery.read_snapshot()
            return self._snapshot

    def _follow_model(self, snapshot: GallerySnapshot) -> None:
        self._settings.follow_stored_model(snapshot.settings, snapshot.revision)
        if self._embedding_cache.model is not self._settings.model:
            self._embedding_cache = EmbeddingCache(self._gallery, self._settings.model)

    def _refresh_classifier(self) -> FittedClassifier:
        fitted = self._fitted
        if fitted and fitted.snapshot is self.poll_snapshot():
            return fitted
        with self._fit_lock:
            snapshot = self.poll_snapshot()
            while self._fitted is None or self._fitted.snapshot is not snapshot:
                if not self._update_classifier(snapshot):
                    snapshot = self._refresh_snapshot()
            return self._fitted

    def _update_classifier(self, snapshot: GallerySnapshot) -> bool:
        """Make `_fitted` the classifier of `snapshot`. Return False if one of its shots has been deleted since."""
        self._follow_model(snapshot)
        fit_key = self.compute_fit_key(snapshot)
        if self._fitted and fit_key == self._fit_key and snapshot.has_same_shots(self._fitted.snapshot):
            self._fitted = replace(self._fitted, snapshot=snapshot)
        else:
            cached_fit = self._read_cached_fit(fit_key, snapshot.revision)
            fit = deserialize_fit(cached_fit, self._settings.model) if cached_fit else self._fit_classifier(snapshot)
            if fit is None:
                return False
            self._fitted = FittedClassifier(snapshot, list(snapshot.classes), *fit)
            self._fit_key, self._is_fit_cached = fit_key, bool(cached_fit)
        self.cache_classifier(_MIN_SHOTS_TO_CACHE_AT_ONCE)
        return True

    def _read_cached_fit(self, fit_key: str, revision: int) -> bytes | None:
        initial_fit, self._initial_fit = self._initial_fit, None
        if initial_fit and revision == self._initial_revision:
            return initial_fit
        try:
            return self._gallery.read_cached_fit(fit_key, revision)
        except GalleryBusyError:
            if self._settings.model.manifest.adapter:  # fitting needs the images, and perhaps torch
                raise
            return None

    def _fit_classifier(self, snapshot: GallerySnapshot) -> tuple[EmbeddingModel, Classifier | None] | None:
        model, matcher = self._settings.model, check_matcher(self._settings.get_matcher(snapshot.settings))
        embeddings = self.get_embeddings(snapshot)
        if embeddings is None:
            return None
        *classes, background = embeddings.get_groups().values()
        if not classes:
            return model, None
        if model.manifest.adapter:
            return fit_from_images(self._gallery, snapshot, model, matcher)
        return model, Classifier.fit(matcher, build_support_set(classes, background, model))

    def compute_fit_key(self, snapshot: GallerySnapshot) -> str:
        model, matcher = self._settings.model, self._settings.get_matcher(snapshot.settings)
        checksum = zlib.crc32(model.center.tobytes() + model.manifest.head.model_dump_json().encode())
        return f"{model.cache_key}/{matcher}/{FIT_VERSION}/{checksum}"
