"""Whitened prototypes: the nearest prototype by cosine, in the metric M of the within-class scatter.

score(x, c) = (x - m)' M (p_c - m) / |p_c - m|_M, for prototypes p_c and their mean m.
"""

import numpy as np

from edgefsl.matchers.metric import Metric
from edgefsl.matchers.rankers import Linear
from edgefsl.matchers.support import SupportSet


def fit_whitened(support: SupportSet) -> tuple[Linear, Metric]:
    metric = Metric.fit_whitening(support)
    prototypes = support.prototypes[: support.class_count]
    prototype_mean = prototypes.mean(axis=0)
    centered_prototypes = prototypes - prototype_mean
    weight = metric.transform_vectors(centered_prototypes)
    # The query's norm is the same for every class, so a linear layer ranks as the cosine does.
    weight /= np.sqrt(np.maximum((weight * centered_prototypes).sum(axis=1, keepdims=True), 1e-12))
    return Linear(weight, -weight @ prototype_mean, uses_centered_input=True), metric
