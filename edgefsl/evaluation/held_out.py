"""Five-shot accuracy on held-out classes, for choosing between networks or matchers. It does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgefsl.datasets.images import Split
from edgefsl.errors import InputError
from edgefsl.imaging.augmentations import render_augmentations
from edgefsl.matchers.classifier import MATCHERS
from edgefsl.matchers.config import MatcherConfig
from edgefsl.matchers.support import SupportSet, l2_normalize
from edgefsl.progress import ProgressTracker, track_silently

Embedder = Callable[[np.ndarray], np.ndarray]  # from images (N, size, size, 3) to embeddings (N, D)

_MAX_SHOT_COUNT, _MAX_WAY_COUNT = 5, 20
_MAX_CLASS_COUNT, _MAX_IMAGES_PER_CLASS = 40, 50
_POOL_SIZE = 10  # images of a class that may be shots: each costs one embedding per test-time augmentation
_EPISODE_COUNT = 30


@dataclass(frozen=True)
class HeldOutEmbeddings:
    queries: np.ndarray  # (images, D)
    shots: np.ndarray  # (classes, pool size, augmentations, D)

    def transform(self, matrix: np.ndarray) -> "HeldOutEmbeddings":
        return HeldOutEmbeddings(self.queries @ matrix, np.tensordot(self.shots, matrix, 1))


@dataclass(frozen=True)
class HeldOutSet:
    """In each episode, every image of its classes that is not a shot is a query."""

    images: np.ndarray  # (images, size, size, 3), in class order
    labels: np.ndarray  # (images,)
    pool_rows: np.ndarray  # (classes, pool size)
    seed: int

    @classmethod
    def load(cls, split: Split, size: int, seed: int, track: ProgressTracker = track_silently) -> "HeldOutSet":
        """Classes with too few images for five shots and a query are left out, as long as two classes remain."""
        if np.count_nonzero(split.counts >= 2) < 2:
            raise InputError(f"Validation needs 2 classes of 2 or more images, which {split.title} does not have.")
        rng, min_image_count = np.random.default_rng(seed), min(_MAX_SHOT_COUNT + 1, np.sort(split.counts)[-2])
        class_indices = rng.permutation(np.flatnonzero(split.counts >= min_image_count))
        groups = [
            split.sample_rows(index, min(split.counts[index], _MAX_IMAGES_PER_CLASS), rng)
            for index in class_indices[:_MAX_CLASS_COUNT].tolist()
        ]
        counts = np.array([len(group) for group in groups])
        pool_rows = (np.cumsum(counts) - counts)[:, None] + np.arange(min(_POOL_SIZE, int(counts.min())))
        images = split.load_images(size, track)[np.concatenate(groups)]
        return cls(images, np.arange(len(groups)).repeat(counts), pool_rows, seed)

    @property
    def shot_count(self) -> int:
        return min(_MAX_SHOT_COUNT, self.pool_rows.shape[1] - 1)

    @property
    def way_count(self) -> int:
        return min(_MAX_WAY_COUNT, len(self.pool_rows))

    def embed_images(self, embed: Embedder, is_augmented: bool = True) -> HeldOutEmbeddings:
        queries, size = embed(self.images), self.images.shape[1]
        if not is_augmented:
            return HeldOutEmbeddings(queries, queries[self.pool_rows, None])
        shots = [
            embed(np.concatenate([render_augmentations(image, size) for image in self.images[rows]]))
            for rows in self.pool_rows
        ]
        return HeldOutEmbeddings(queries, np.reshape(shots, (*self.pool_rows.shape, -1, queries.shape[1])))

    def measure_accuracies(
        self, embeddings: HeldOutEmbeddings, matcher: str, center: np.ndarray, config: MatcherConfig
    ) -> np.ndarray:
        """Return the accuracy, in percent, of each image that is a query in some episode. The episodes are fixed."""
        rng, (class_count, pool_size) = np.random.default_rng(self.seed), self.pool_rows.shape
        shots = embeddings.shots if matcher == "whitened" else embeddings.shots[:, :, :1]
        shot_counts = np.full(self.way_count, self.shot_count)
        correct_counts, query_counts = np.zeros((2, len(self.labels)))
        for _ in range(_EPISODE_COUNT):
            classes = rng.permutation(class_count)[: self.way_count]
            selection = classes[:, None], rng.random((self.way_count, pool_size)).argsort()[:, : self.shot_count]
            support = SupportSet(np.concatenate(shots[selection]), shot_counts, self.way_count, center, config)
            rows = np.setdiff1d(np.flatnonzero(np.isin(self.labels, classes)), self.pool_rows[selection])
            queries = embeddings.queries[rows]
            scores = MATCHERS[matcher](support)[0].compute_scores(queries, l2_normalize(queries - center))
            correct_counts[rows] += classes[scores.argmax(axis=1)] == self.labels[rows]
            query_counts[rows] += 1
        return 100 * correct_counts[query_counts > 0] / query_counts[query_counts > 0]


def is_more_accurate(accuracies: np.ndarray, reference_accuracies: np.ndarray) -> bool:
    """Whether the mean paired difference between two results of `measure_accuracies` exceeds its standard error."""
    differences = accuracies - reference_accuracies
    return bool(differences.mean() > differences.std(ddof=1) / len(differences) ** 0.5)
