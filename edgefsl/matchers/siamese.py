"""Siamese networks (Koch, Zemel and Salakhutdinov, 2015): the class of the most similar shot."""

import numpy as np

from edgefsl.matchers.metric import Metric
from edgefsl.matchers.rankers import NearestShot, PairHead, compute_euclidean_weights
from edgefsl.matchers.support import SupportSet, l2_normalize


def fit_siamese(support: SupportSet) -> tuple[NearestShot | PairHead, Metric]:
    shots, starts = support.class_shots, support.starts[: support.class_count]
    metric = Metric.create_identity(support)
    if (pair_weights := support.config.pair_weights) is not None:
        return PairHead(l2_normalize(shots), np.array(pair_weights, np.float32), starts), metric
    return NearestShot(*compute_euclidean_weights(shots), starts), metric
