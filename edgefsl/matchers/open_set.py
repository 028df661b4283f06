"""The open-set score: whether a query belongs to its nearest class, or to an unknown class.

For a normalized query x and the prototype p of its nearest class, with norms and cosines in the matcher's metric:

    logit = weights · features(x, p) + bias
    score = sigmoid((logit - median) / scale)

Every feature rises with the evidence for the class:

    0  the minimum over competitors q of the margin (|x - q|² - |x - p|²) / |p - q|², which is -1 at q and +1 at p
    1  the margin to the origin
    2  cos(x, p) - 1
    3  -log(1.05 - cos(x, p)), which resolves the queries nearest to p
    4  the coefficient of p in a ridge regression of x on p and its neighbors
    5  minus the norm of the coefficients of x's component orthogonal to p: how far x deviates as the neighbors do

The competitors are the other prototypes, each background shot, and the origin, which is the mean embedding of unrelated
images. The origin competes from the first class on, and is a nearer competitor than an unrelated class, so enrolling an
unrelated class changes almost no score.

A calibrator computes each class's weights and bias from its statistics. Without one, the logit is feature 0 plus
0.6 times feature 2 over the class's mean leave-one-out value of 1 - cos. The model's `median` and `scale` are those of
the logits of near out-of-distribution queries.
"""

from dataclasses import dataclass

import numpy as np

from edgefsl.errors import InputError
from edgefsl.matchers.calibrator import FEATURE_COUNT, Calibrator
from edgefsl.matchers.class_statistics import (
    Neighborhoods,
    compute_class_statistics,
    compute_min_distances,
    compute_within_class_distances,
)
from edgefsl.matchers.metric import Metric
from edgefsl.matchers.row_blocks import RowBlocks, multiply_rows, split_rows
from edgefsl.matchers.support import SupportSet

DEFAULT_TOLERANCE = 0.15
TOLERANCE_RANGE = (1e-12, 0.5)  # scores are float64, which resolves four digits of the lowest tolerance

LOG_DISTANCE_OFFSET = 0.05  # of feature 3
_FIXED_DISTANCE_WEIGHT = 0.6
# Multiplies the margin to a background shot. Those are many and share the scene, so one is always near by chance.
_BACKGROUND_MARGIN_FACTOR = 1.5
_MIN_SQUARED_DISTANCE = 1e-4  # gives two classes with identical shots a margin of 0, not 0 / 0
MIN_SQUARED_NORM = 1e-6


def convert_tolerance_to_threshold(tolerance: float) -> float:
    """Return the minimum score for a label. `tolerance` is the target false accept rate on similar unknown classes."""
    low, high = TOLERANCE_RANGE
    if not (isinstance(tolerance, int | float) and low <= tolerance <= high):
        raise InputError(f"expected a tolerance (a false accept rate) from {low} to {high}, got {tolerance!r}.")
    return 1 - tolerance


@dataclass(frozen=True)
class OpenSetScorer:
    """The competitors are ordered: classes, background shots, the origin."""

    projection: RowBlocks  # of a matrix (competitors + rank, D): M times each competitor, then the metric's basis
    is_complement: bool  # as in Metric
    squared_norms: np.ndarray  # (competitors,)
    squared_distances: np.ndarray  # (classes, competitors), the denominators of the margin
    neighbors: np.ndarray  # (classes, K), indices of competitors
    # (classes, 2 + K, K): maps a unit query's products with those to the cosine, feature 4 and feature 5's vector
    neighbor_maps: np.ndarray
    statistics: np.ndarray  # (classes, STATISTIC_COUNT), without the minimum distance; for training
    weights: np.ndarray  # (classes, FEATURE_COUNT)
    biases: np.ndarray  # (classes,)
    median: float
    scale: float

    @classmethod
    def fit(cls, support: SupportSet, metric: Metric) -> "OpenSetScorer":
        """Use the model's calibrator or else, for a whitened `metric`, the packaged one, which was trained for it."""
        class_count, config = support.class_count, support.config
        competitors = np.concatenate([support.prototypes, np.zeros_like(support.center)[None]])
        transformed = metric.transform_vectors(competitors)
        products = transformed @ competitors.T
        squared_norms = products.diagonal().copy()
        squared_distances = squared_norms[:class_count, None] + squared_norms - 2 * products[:class_count]
        squared_distances[:, class_count:-1] /= _BACKGROUND_MARGIN_FACTOR
        norms = np.sqrt(np.maximum(squared_norms[:-1], MIN_SQUARED_NORM))
        neighborhoods = Neighborhoods.find(products[:-1, :-1], norms, class_count)
        distances = compute_within_class_distances(support, metric)
        if config.calibrator or metric.ridge:
            min_distances = compute_min_distances(support, neighborhoods)
            statistics = compute_class_statistics(support, np.maximum(distances, min_distances), neighborhoods)
            weights, biases = (config.calibrator or Calibrator.load_packaged()).compute_coefficients(statistics)
        else:
            weights, biases = np.zeros((class_count, FEATURE_COUNT)), np.zeros(class_count)
            weights[:, 0], weights[:, 2] = 1, _FIXED_DISTANCE_WEIGHT / np.maximum(distances, config.least_spread)
        return cls(
            split_rows(transformed) + split_rows(metric.basis),
            metric.is_complement,
            squared_norms,
            np.maximum(squared_distances, _MIN_SQUARED_DISTANCE),
            neighborhoods.indices,
            (_build_neighbor_maps(neighborhoods) / norms[neighborhoods.indices][:, None]).astype(np.float32),
            compute_class_statistics(support, distances, neighborhoods),
            weights,
            biases,
            config.stranger_median,
            config.stranger_scale,
        )

    def compute_scores(self, normalized: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        """Return scores (N,) from 0 to 1: about the fraction of similar unknown queries that have a lower logit."""
        logits = self.compute_logits(normalized, class_indices).astype(np.float64)
        return (1 + np.tanh((logits - self.median) / (2 * self.scale))) / 2  # a sigmoid that cannot overflow

    def compute_logits(self, normalized: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        """Return the float64 logits (N,) of the queries `normalized` (N, D) for the classes `class_indices` (N,).

        The logit is minus infinity where a background shot is nearer than the class.
        """
        features, is_background = self.compute_features(normalized, class_indices)
        logits = (features * self.weights[class_indices]).sum(axis=1) + self.biases[class_indices]
        logits[is_background] = -np.inf
        return logits

    def compute_features(self, normalized: np.ndarray, class_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features (N, FEATURE_COUNT), and whether a background shot is nearer than the class (N,)."""
        rows = np.arange(len(normalized))
        products, query_norms = self._project_queries(normalized)
        similarities = 2 * products - self.squared_norms  # |x|² - |x - q|²
        margins = (similarities[rows, class_indices, None] - similarities) / self.squared_distances[class_indices]
        margins[rows, class_indices] = np.inf
        neighbor_products = products[rows[:, None], self.neighbors[class_indices]] / query_norms
        mapped = (self.neighbor_maps[class_indices] @ neighbor_products[..., None])[..., 0]  # (N, 2 + K)
        distances = 1 - np.minimum(mapped[:, 0], 1)
        features = [
            margins.min(axis=1),
            margins[:, -1],
            -distances,
            -np.log(distances + LOG_DISTANCE_OFFSET),
            mapped[:, 1],
            -np.sqrt(np.square(mapped[:, 2:]).sum(axis=1)),
        ]
        return np.array(features).T, (margins[:, len(self.biases) : -1] <= 0).any(axis=1)

    def compute_cosines(self, normalized: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        """Return the cosines (N, K) in the metric between `normalized` (N, D) and the prototypes `class_indices`."""
        products, query_norms = self._project_queries(normalized)
        prototype_norms = np.sqrt(np.maximum(self.squared_norms[class_indices], MIN_SQUARED_NORM))
        return np.take_along_axis(products, class_indices, axis=1) / (query_norms * prototype_norms)

    def _project_queries(self, normalized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the queries' products with the competitors (N, competitors) and their norms (N, 1), in the metric."""
        products, competitor_count = multiply_rows(self.projection, normalized), len(self.squared_norms)
        basis_squared_norms = np.square(products[:, competitor_count:]).sum(axis=1, keepdims=True)
        squared_norms = 1 - basis_squared_norms if self.is_complement else basis_squared_norms
        return products[:, :competitor_count], np.sqrt(np.maximum(squared_norms, MIN_SQUARED_NORM))


def _build_neighbor_maps(neighborhoods: Neighborhoods) -> np.ndarray:
    """Return `OpenSetScorer.neighbor_maps` for unit prototypes."""
    regression = neighborhoods.regression
    first = np.broadcast_to(np.eye(1, regression.shape[1]), regression[:, :1].shape)  # selects cos(x, p)
    prototype_coefficients = regression @ neighborhoods.cosines[..., None]  # (classes, K, 1)
    return np.concatenate([first, regression[:, :1], regression - prototype_coefficients * first], axis=1)
