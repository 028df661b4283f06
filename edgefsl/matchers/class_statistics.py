"""What a gallery shows about each of its classes: how much its shots vary, and how near its neighbors are.

A neighbor is one of the nearest other classes or background shots. Its influence falls to zero with its cosine, so an
unrelated class changes no statistic, and a gallery of a thousand classes looks to each class like one of sixteen.
"""

from dataclasses import dataclass

import numpy as np

from edgefsl.matchers.metric import Metric
from edgefsl.matchers.support import SupportSet

_NEIGHBORHOOD_SIZE = 16  # includes the class itself
_UNRELATED_COSINE, _RELATED_COSINE = 0.3, 0.6  # between prototypes: relatedness rises from 0 to 1
_RIDGE = 0.1  # of the regression of a query on a neighborhood's unit prototypes
# The prior on the within-class distance, which is all that a one-shot class has, and its weight in shots.
_PRIOR_DISTANCE, _PRIOR_WEIGHT = 0.43, 0.3
_PRIOR_VARIANCE = 0.2  # of the shots of a one-shot class
_LOG_OFFSET = 0.03  # added to a distance or a variance, so that its logarithm is bounded
# The minimum within-class distance, as a factor on `least_spread`. Without related classes it depends on the
# shot count: a few shots estimate the distance poorly, and many that are nearly alike are probably frames of one take.
_ISOLATED_FACTORS_BY_SHOT_COUNT = (3, 5, 10), (1.0, 0.6, 0.825)
_RELATED_FACTOR, _MIN_RELATED_CLASS_COUNT = 0.46, 1.5  # related classes show that a small difference matters


@dataclass(frozen=True)
class Neighborhoods:
    """For each class, K groups of the support set in order of cosine. The first is the class itself."""

    indices: np.ndarray  # (classes, K)
    cosines: np.ndarray  # (classes, K), to the class's prototype
    relatedness: np.ndarray  # (classes, K), from 0 to 1
    regression: np.ndarray  # (classes, K, K): maps a query's cosines to its ridge regression coefficients

    @classmethod
    def find(cls, products: np.ndarray, norms: np.ndarray, class_count: int) -> "Neighborhoods":
        """`products` (groups, groups) and `norms` (groups,) are those of the prototypes, in the metric."""
        all_cosines = products / norms / norms[:, None]
        ranks = -all_cosines[:class_count]
        np.fill_diagonal(ranks, -np.inf)
        size = min(_NEIGHBORHOOD_SIZE, len(norms))
        indices = np.argpartition(ranks, size - 1, axis=1)[:, :size]
        indices = np.take_along_axis(indices, np.take_along_axis(ranks, indices, axis=1).argsort(axis=1), axis=1)
        gram = all_cosines[indices[:, :, None], indices[:, None]].astype(np.float64)  # (classes, K, K)
        relatedness = ((gram[:, 0] - _UNRELATED_COSINE) / (_RELATED_COSINE - _UNRELATED_COSINE)).clip(0, 1)
        relatedness[:, 0] = 1
        inverse = np.linalg.inv(relatedness[:, :, None] * gram * relatedness[:, None] + _RIDGE * np.eye(size))
        return cls(indices, gram[:, 0], relatedness, inverse * relatedness[:, None])


def compute_within_class_distances(support: SupportSet, metric: Metric) -> np.ndarray:
    """Return each class's mean leave-one-out value of 1 - cos, shrunk towards a prior: (classes,)."""
    class_count = support.class_count
    mean_cosines = support.compute_group_means(metric.compute_held_out_cosines(support)[:, None])[:class_count, 0]
    data_weights = support.counts[:class_count] - 1
    return (data_weights * (1 - mean_cosines) + _PRIOR_WEIGHT * _PRIOR_DISTANCE) / (data_weights + _PRIOR_WEIGHT)


def compute_min_distances(support: SupportSet, neighborhoods: Neighborhoods) -> np.ndarray:
    """Return the minimum of each class's within-class distance at inference: (classes,).

    Real queries differ from a take more than those of the calibrator's simulated takes do, as under a hand.
    """
    class_count = support.class_count
    related_counts = (neighborhoods.relatedness * (neighborhoods.indices < class_count))[:, 1:].sum(axis=1)
    isolation = np.maximum(1 - related_counts / _MIN_RELATED_CLASS_COUNT, 0)
    isolated_factors = np.interp(support.counts[:class_count], *_ISOLATED_FACTORS_BY_SHOT_COUNT)
    return support.config.least_spread * (isolation * isolated_factors + (1 - isolation) * _RELATED_FACTOR)


def compute_class_statistics(support: SupportSet, distances: np.ndarray, neighborhoods: Neighborhoods) -> np.ndarray:
    """Return the calibrator's input (classes, STATISTIC_COUNT). `distances` holds the within-class distances."""
    class_count = support.class_count
    shot_counts = support.counts[:class_count]
    # Without the metric, so that they tell the frames of one take from independent photos.
    prototype_norms = np.linalg.norm(support.prototypes[:class_count], axis=1)
    mean_squares = support.compute_group_means(np.square(support.shot_means).sum(axis=1, keepdims=True))[
        :class_count, 0
    ]
    variances = (mean_squares - prototype_norms**2) * shot_counts / np.maximum(shot_counts - 1, 1)
    log_variances = _compute_logarithm(np.where(shot_counts > 1, variances, _PRIOR_VARIANCE))
    log_distances = _compute_logarithm(distances)

    nearest_cosines = np.pad(neighborhoods.cosines[:, 1:], ((0, 0), (0, 2)))[:, :2]
    log_gaps = _compute_logarithm(1 - np.maximum(nearest_cosines, _UNRELATED_COSINE))  # (classes, 2)
    indices = np.minimum(neighborhoods.indices, class_count - 1)
    class_weights = neighborhoods.relatedness * (neighborhoods.indices < class_count)  # 0 for a background shot
    shot_weights = class_weights * (shot_counts[indices] - 1 + _PRIOR_WEIGHT)
    return np.column_stack(
        [
            1 / shot_counts,
            log_distances,
            log_variances,
            prototype_norms,
            log_gaps,
            np.log(neighborhoods.regression[:, 0, 0]),  # high if the neighbors together explain the prototype
            np.log(class_weights.sum(axis=1)),
            # Each neighbor is a held-out class for the others, and its shots add to a class's few.
            np.average(log_gaps[indices, 0], axis=1, weights=class_weights),
            np.average(log_distances[indices], axis=1, weights=shot_weights),
            np.average(log_variances[indices], axis=1, weights=shot_weights),
        ]
    )


def _compute_logarithm(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, 0) + _LOG_OFFSET)
