"""The embeddings of a gallery's shots under one model."""

import logging
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from edgefsl.errors import GalleryError, ModelError
from edgefsl.gallery.shots import Shot, decode_shot
from edgefsl.gallery.store import EMBEDDING_DTYPE, Gallery, GallerySnapshot
from edgefsl.matchers.support import SupportSet
from edgefsl.models.embedding_model import EmbeddingModel

_BATCH_SIZE = 200  # shots per transaction; bounds the lock time, and the work that an interruption loses

log = logging.getLogger(__name__)

EmbeddingsByDigest = dict[str, np.ndarray]  # (augmentations, D) for each distinct image


@dataclass(frozen=True)
class GalleryEmbeddings:
    snapshot: GallerySnapshot
    vectors: dict[int, np.ndarray]  # (augmentations, D) by shot id

    def get_group(self, shots: Iterable[Shot]) -> EmbeddingsByDigest:
        """Return the embeddings of `shots` without duplicates, which would understate the within-class variance."""
        return {shot.digest: self.vectors[shot.id] for shot in shots}

    def get_groups(self) -> dict[str | None, EmbeddingsByDigest]:
        """Return the group of every class, followed by the background's under None."""
        return {name: self.get_group(self.snapshot.get_shots(name)) for name in (*self.snapshot.classes, None)}


def build_support_set(
    classes: Iterable[EmbeddingsByDigest], background: EmbeddingsByDigest, model: EmbeddingModel
) -> SupportSet:
    """Build a support set sorted by digest, so that it does not depend on the order of enrollment."""
    groups = [[group[digest] for digest in sorted(group)] for group in classes]
    class_count = len(groups)
    groups += [[background[digest]] for digest in sorted(background)]
    embeddings = np.array([vectors for group in groups for vectors in group])
    return model.build_support_set(embeddings, np.array([len(group) for group in groups]), class_count)


def normalize_unaugmented_embeddings(model: EmbeddingModel, shots: Iterable[np.ndarray]) -> np.ndarray:
    """Return the centered, L2-normalized embedding of each shot's unaugmented image, of shape (shots, D)."""
    embeddings = np.array([vectors[0] for vectors in shots], np.float32).reshape(-1, len(model.center))
    return model.normalize_embeddings(embeddings)


def embed_shots(model: EmbeddingModel, jpegs: Iterable[bytes]) -> Generator[np.ndarray, None, None]:
    """Yield (augmentations, D) for each JPEG, rounded to EMBEDDING_DTYPE so that cached and new values are equal."""
    pool = ThreadPoolExecutor(2)  # overlaps rendering the augmentations with inference
    remaining_jpegs = iter(jpegs)
    try:
        while batch := list(islice(remaining_jpegs, _BATCH_SIZE)):  # `map` would read every image at once
            yield from pool.map(partial(_embed_shot, model), batch)
    finally:
        pool.shutdown(cancel_futures=True)


def _embed_shot(model: EmbeddingModel, jpeg: bytes) -> np.ndarray:
    embeddings = model.embed_augmentations(decode_shot(jpeg))
    if np.abs(embeddings).max() > np.finfo(EMBEDDING_DTYPE).max:
        raise ModelError(
            f"{model.reference} gives embeddings too large to store as float16. Normalize them inside the network."
        )
    return embeddings.astype(EMBEDDING_DTYPE)


class EmbeddingCache:
    """The embeddings of `model` in memory, backed by the cache in `gallery`. Not thread-safe."""

    def __init__(self, gallery: Gallery, model: EmbeddingModel) -> None:
        self._gallery, self.model = gallery, model
        self._vectors: dict[int, np.ndarray] = {}
        self._unstored_ids: set[int] = set()

    def add_embeddings(self, vectors: Mapping[int, np.ndarray]) -> None:
        """Add embeddings, by shot id, that the gallery has stored."""
        self._vectors.update(vectors)

    def load_stored_embeddings(self, snapshot: GallerySnapshot) -> None:
        """Read the cached embeddings of the shots in `snapshot` that are not in memory."""
        for shot_ids in self._batch_missing_ids(snapshot):
            for shot_id, vectors in self._gallery.read_embeddings(shot_ids, self.model.cache_key).items():
                self._vectors[shot_id] = vectors.reshape(-1, len(self.model.center))

    def get_embeddings(self, snapshot: GallerySnapshot, store: bool) -> GalleryEmbeddings | None:
        """Return the embeddings of `snapshot`, or None if one of its shots has been deleted since.

        Shots without cached embeddings are embedded, and with `store` the results are written to the gallery.
        """
        self.load_stored_embeddings(snapshot)
        batches = self._batch_missing_ids(snapshot)
        for index, shot_ids in enumerate(batches):
            remaining_count = sum(map(len, batches[index:]))
            log.info("Embedding shots with the model %s: %d to go", self.model.manifest.name, remaining_count)
            jpegs = [jpeg for jpeg in map(self._gallery.read_shot_image, shot_ids) if jpeg is not None]
            if len(jpegs) < len(shot_ids):
                if self._gallery.get_revision() == snapshot.revision:
                    raise GalleryError(f"{self._gallery.path} is damaged: a shot has no image. Restore it from a copy.")
                return None
            self._vectors.update(zip(shot_ids, embed_shots(self.model, jpegs), strict=True))
            self._unstored_ids.update(shot_ids)
            if store:
                self._store_embeddings()
        if store:
            self._store_embeddings()
        vectors_by_id = {shot.id: self._vectors[shot.id] for shot in snapshot.shots}
        self._vectors = dict(vectors_by_id)  # evicts deleted shots
        self._unstored_ids &= vectors_by_id.keys()
        return GalleryEmbeddings(snapshot, vectors_by_id)

    def _batch_missing_ids(self, snapshot: GallerySnapshot) -> list[list[int]]:
        shot_ids = [shot.id for shot in snapshot.shots if shot.id not in self._vectors]
        return [shot_ids[start : start + _BATCH_SIZE] for start in range(0, len(shot_ids), _BATCH_SIZE)]

    def _store_embeddings(self) -> None:
        if not self._unstored_ids:
            return
        with suppress(GalleryError):  # recognition continues on a locked, full or read-only gallery
            vectors = {shot_id: self._vectors[shot_id] for shot_id in self._unstored_ids}
            self._gallery.store_embeddings(self.model.cache_key, vectors)
            self._unstored_ids.clear()
