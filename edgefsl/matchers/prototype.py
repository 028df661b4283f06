"""Prototypical Networks (Snell, Swersky and Zemel, 2017): the nearest class mean, by Euclidean distance or cosine."""

import numpy as np

from edgefsl.matchers.metric import Metric
from edgefsl.matchers.rankers import Linear, compute_euclidean_weights
from edgefsl.matchers.support import SupportSet, l2_normalize


def fit_euclidean(support: SupportSet) -> tuple[Linear, Metric]:
    return Linear(*compute_euclidean_weights(_compute_class_means(support))), Metric.create_identity(support)


def fit_cosine(support: SupportSet) -> tuple[Linear, Metric]:
    weight, bias = l2_normalize(_compute_class_means(support)), np.zeros(support.class_count, np.float32)
    return Linear(weight, bias), Metric.create_identity(support)


def _compute_class_means(support: SupportSet) -> np.ndarray:
    """Return the mean unaugmented embedding of each class: (classes, D)."""
    return support.compute_group_means(support.embeddings[:, 0].astype(np.float32))[: support.class_count]
