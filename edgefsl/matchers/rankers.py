"""The forms of a fitted matcher.

`compute_scores` takes the queries twice, as raw `embeddings` (N, D) and as `normalized` (N, D), which is centered and
L2-normalized. It returns class scores (N, classes), where higher is nearer.
"""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from edgefsl.matchers.support import compute_dot_products, l2_normalize


@dataclass(frozen=True)
class Linear:
    """One linear layer. Its input is the raw embedding unless a flag is set."""

    weight: np.ndarray  # (classes, D)
    bias: np.ndarray  # (classes,)
    uses_centered_input: bool = False  # the input is centered, then L2-normalized
    uses_normalized_input: bool = False  # the input is only L2-normalized

    def compute_scores(self, embeddings: np.ndarray, normalized: np.ndarray) -> np.ndarray:
        if self.uses_centered_input:
            inputs = normalized
        elif self.uses_normalized_input:
            inputs = l2_normalize(embeddings)
        else:
            inputs = embeddings
        return compute_dot_products(self.weight, inputs) + self.bias


@dataclass(frozen=True)
class NearestShot:
    """The maximum over a class's shots of a linear score."""

    weight: np.ndarray  # (shots, D), in class order
    bias: np.ndarray  # (shots,)
    starts: np.ndarray  # (classes,), the index of each class's first shot

    def compute_scores(self, embeddings: np.ndarray, normalized: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(compute_dot_products(self.weight, embeddings) + self.bias, self.starts, axis=1)


@dataclass(frozen=True)
class Attention:
    """The log-sum-exp over a class's shots of a scaled cosine."""

    weight: np.ndarray  # (shots, D), in class order
    starts: np.ndarray  # (classes,), the index of each class's first shot

    def compute_scores(self, embeddings: np.ndarray, normalized: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduceat(compute_dot_products(self.weight, l2_normalize(embeddings)), self.starts, axis=1)


@dataclass(frozen=True)
class PairHead:
    """The maximum over a class's shots of a linear layer on |shot - query|."""

    shots: np.ndarray  # (shots, D), L2-normalized, in class order
    weight: np.ndarray  # (D,)
    starts: np.ndarray  # (classes,), the index of each class's first shot

    def compute_scores(self, embeddings: np.ndarray, normalized: np.ndarray) -> np.ndarray:
        shot_scores = np.array([np.abs(self.shots - query) @ self.weight for query in l2_normalize(embeddings)])
        return np.maximum.reduceat(shot_scores, self.starts, axis=1)


Ranker = Linear | NearestShot | Attention | PairHead
RANKERS: dict[str, type[Ranker]] = {ranker_type.__name__: ranker_type for ranker_type in get_args(Ranker)}


def compute_euclidean_weights(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a weight and bias that rank `points` (N, D) by Euclidean distance: |x|² - |x - p|² = 2 x·p - |p|²."""
    return 2 * points, -np.square(points).sum(axis=1)
