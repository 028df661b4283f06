"""Few-shot accuracy of a model directory, through its engine, adapter and matcher. It does not import torch."""

import numpy as np

from edgefsl.gallery.store import EMBEDDING_DTYPE
from edgefsl.matchers.classifier import MATCHERS, check_matcher
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.progress import ProgressTracker, track_silently


def compute_episode_accuracies(
    model: EmbeddingModel,
    images: np.ndarray,
    rows: np.ndarray,
    shot_count: int,
    track: ProgressTracker = track_silently,
) -> np.ndarray:
    """Return each episode's accuracy in percent. `rows` (episodes, ways, shots + queries) indexes `images`."""
    matcher, way_count = check_matcher(model.manifest.matcher), rows.shape[1]
    shot_counts = np.full(way_count, shot_count)
    query_labels = np.arange(way_count).repeat(rows.shape[2] - shot_count)
    is_whitened = matcher == "whitened"  # the only matcher whose ranking uses the augmentations and the center
    embedder = _CachingEmbedder(model, images)
    accuracies = []
    for episode in track(list(rows), "Episodes"):
        support_rows, query_rows = episode[:, :shot_count].ravel(), episode[:, shot_count:].ravel()
        if model.manifest.adapter:  # embeddings depend on the support set, so episodes cannot share a cache
            adaptation = model.compute_adaptation(images[support_rows], shot_counts)
            embedder = _CachingEmbedder(model.apply_adaptation(adaptation, recenter=is_whitened), images)
        if is_whitened:
            support = embedder.embed_augmented(support_rows)  # (shots, augmentations, D)
        else:
            support = embedder.embed_unaugmented(support_rows)[:, None]
        support = support.astype(EMBEDDING_DTYPE).astype(np.float32)  # rounded as in a gallery
        ranker, _ = MATCHERS[matcher](embedder.model.build_support_set(support, shot_counts, way_count))
        queries = embedder.embed_unaugmented(query_rows)
        logits = ranker.compute_scores(queries, embedder.model.normalize_embeddings(queries))
        accuracies.append(100 * np.mean(logits.argmax(axis=1) == query_labels))
    return np.array(accuracies)


class _CachingEmbedder:
    """Embeds each row of `images` at most once."""

    def __init__(self, model: EmbeddingModel, images: np.ndarray) -> None:
        self.model, self._images = model, images
        self._unaugmented: dict[int, np.ndarray] = {}
        self._augmented: dict[int, np.ndarray] = {}

    def embed_unaugmented(self, rows: np.ndarray) -> np.ndarray:
        if missing := [row for row in rows if row not in self._unaugmented]:
            self._unaugmented.update(zip(missing, self.model.embed_images(self._images[missing]), strict=True))
        return np.array([self._unaugmented[row] for row in rows])

    def embed_augmented(self, rows: np.ndarray) -> np.ndarray:
        self._augmented.update(
            (row, self.model.embed_augmentations(self._images[row])) for row in rows if row not in self._augmented
        )
        return np.array([self._augmented[row] for row in rows])
