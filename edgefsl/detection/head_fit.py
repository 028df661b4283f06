"""Refitting the proposal network's last layer to a gallery.

The fit is a linear residual on each cell's features: for objectness by L2-regularized logistic regression, and for the
encoded box by ridge regression. Without scenes it is zero, which leaves the class-agnostic network.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import cv2
import numpy as np

from edgefsl.detection.grid import CellTargets

OBJECTNESS_RIDGE, BOX_RIDGE = 1.0, 4.0  # meta-training scales the features for these
_NEWTON_STEP_COUNT = 7
_OBJECT_WEIGHT = 4.0  # the total weight of an object's central cells, whatever its size; a background cell has 1
_MAX_OBJECT_CELL_COUNT, _HARD_CELL_COUNT, _RANDOM_CELL_COUNT = 400, 100, 150  # sampled from each scene


@dataclass(frozen=True)
class NetworkOutput:
    predictions: np.ndarray  # (rows, columns, 5)
    feature_maps: Sequence[np.ndarray]  # (rows / k, columns / k, channels) for k = 1, 2, 4

    @property
    def grid_shape(self) -> tuple[int, int]:
        return self.predictions.shape[0], self.predictions.shape[1]

    def gather_features(self, cell_indices: np.ndarray) -> np.ndarray:
        """Return the cells' features (N, D), interpolated bilinearly, and a last column of ones for the bias."""
        rows, columns = np.unravel_index(cell_indices, self.grid_shape)
        blocks = [_interpolate_map(feature_map, rows, columns, self.grid_shape[0]) for feature_map in self.feature_maps]
        return np.hstack([*blocks, np.ones((len(cell_indices), 1))], dtype=np.float32)

    def apply_residual(self, residual: np.ndarray) -> np.ndarray:
        """Return `predictions` plus the features times `residual` (D, 5). Each map is multiplied at its own stride."""
        predictions, start = self.predictions + residual[-1], 0
        for feature_map in self.feature_maps:
            weights, start = residual[start : start + feature_map.shape[2]], start + feature_map.shape[2]
            # One small product for each row: a single large one would wake BLAS's threads beside the engine's.
            predictions += cv2.resize(feature_map @ weights, self.grid_shape[::-1])
        return predictions


@dataclass(frozen=True)
class CellSamples:
    """The training set of the fit: N cells."""

    features: np.ndarray  # (N, D)
    predictions: np.ndarray  # (N, 5), before the fit
    objectness: np.ndarray  # (N,), the target
    objectness_weights: np.ndarray  # (N,)
    boxes: np.ndarray  # (N, 4), the encoded target
    box_weights: np.ndarray  # (N,)

    @classmethod
    def concatenate_samples(cls, samples: Sequence["CellSamples"]) -> "CellSamples":
        return cls(*(np.concatenate([getattr(part, field.name) for part in samples]) for field in fields(cls)))


def select_cells(
    logits: np.ndarray, targets: CellTargets, is_complete: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample cells on objects, the background cells with the highest `logits` (cells,), and random other ones.

    Without `is_complete`, no cell counts as background. Return the cells' indices, and their weights for objectness
    and for boxes, which compensate for the sampling.
    """
    object_cells = np.flatnonzero(targets.box_weights > 0)
    background_cells = np.flatnonzero((targets.box_weights == 0) & is_complete)
    background_cells = background_cells[np.argsort(-logits[background_cells], kind="stable")]
    hard_cells, easy_cells = background_cells[:_HARD_CELL_COUNT], background_cells[_HARD_CELL_COUNT:]
    strata = (object_cells, _MAX_OBJECT_CELL_COUNT), (hard_cells, _HARD_CELL_COUNT), (easy_cells, _RANDOM_CELL_COUNT)
    indices = np.concatenate([rng.permutation(cells)[:count] for cells, count in strata])
    weights = np.concatenate([np.full(min(len(cells), count), max(len(cells) / count, 1.0)) for cells, count in strata])
    weights *= np.where(targets.box_weights[indices] > 0, _OBJECT_WEIGHT / targets.cell_counts[indices], 1)
    return indices, weights.astype(np.float32), (weights * targets.box_weights[indices]).astype(np.float32)


def sample_cells(
    output: NetworkOutput, targets: CellTargets, is_complete: bool, rng: np.random.Generator
) -> CellSamples:
    predictions = output.predictions.reshape(-1, 5)
    indices, objectness_weights, box_weights = select_cells(predictions[:, 0], targets, is_complete, rng)
    features, objectness = output.gather_features(indices), targets.objectness[indices]
    return CellSamples(
        features, predictions[indices], objectness, objectness_weights, targets.boxes[indices], box_weights
    )


def fit_residual(samples: CellSamples) -> np.ndarray:
    """Return the residual last layer (D, 5)."""
    objectness = fit_logistic(
        samples.features, samples.predictions[:, 0], samples.objectness, samples.objectness_weights, OBJECTNESS_RIDGE
    )
    on_object = samples.box_weights > 0
    features, weights = samples.features[on_object], samples.box_weights[on_object]
    errors = (samples.boxes - samples.predictions[:, 1:])[on_object]
    boxes = np.linalg.solve(_compute_hessian(features, weights, BOX_RIDGE), features.T @ (weights[:, None] * errors))
    return np.column_stack([objectness, boxes]).astype(np.float32)


def fit_logistic(
    features: np.ndarray, offsets: np.ndarray, targets: np.ndarray, weights: np.ndarray, ridge: float
) -> np.ndarray:
    """Return w (D,) that minimizes the weighted cross-entropy of `offsets + features @ w`, plus ridge * |w|² / 2."""

    def compute_loss(coefficients: np.ndarray) -> float:
        logits = offsets + features @ coefficients
        return weights @ (np.logaddexp(0, logits) - targets * logits) + ridge * coefficients @ coefficients / 2

    coefficients = np.zeros(features.shape[1], np.float32)
    for _ in range(_NEWTON_STEP_COUNT):
        probabilities = compute_sigmoid(offsets + features @ coefficients)
        gradient = features.T @ (weights * (probabilities - targets)) + ridge * coefficients
        hessian = _compute_hessian(features, weights * probabilities * (1 - probabilities), ridge)
        step = np.linalg.solve(hessian, gradient).astype(np.float32)
        # A full Newton step overshoots where confident predictions are wrong.
        coefficients = min(
            (coefficients - step * length for length in (2, 1, 0.5, 0.25, 0.1, 0.03, 0)), key=compute_loss
        )
    return coefficients


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2  # cannot overflow


def _compute_hessian(features: np.ndarray, weights: np.ndarray, ridge: float) -> np.ndarray:
    is_significant = weights > 1e-4  # most background cells are classified with certainty, and add nothing
    weighted = features[is_significant] * np.sqrt(weights[is_significant])[:, None]
    return weighted.T @ weighted + ridge * np.eye(features.shape[1])


def _interpolate_map(feature_map: np.ndarray, rows: np.ndarray, columns: np.ndarray, grid_row_count: int) -> np.ndarray:
    """Return the values (N, channels) that `cv2.resize` of `feature_map` to the grid has at `rows` and `columns`."""
    scale = len(feature_map) / grid_row_count
    y, x = (
        np.clip((cells + 0.5) * scale - 0.5, 0, length - 1)
        for cells, length in zip((rows, columns), feature_map.shape, strict=False)
    )
    top, bottom, left, right = (bound.astype(int) for bound in (np.floor(y), np.ceil(y), np.floor(x), np.ceil(x)))
    x_fraction, y_fraction = (x - left).astype(np.float32)[:, None], (y - top).astype(np.float32)[:, None]
    upper, lower = (
        feature_map[row, left] * (1 - x_fraction) + feature_map[row, right] * x_fraction for row in (top, bottom)
    )
    return upper * (1 - y_fraction) + lower * y_fraction
