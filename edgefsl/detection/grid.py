"""The proposal network's grid of cells, and the encoding of boxes on it.

Each cell predicts 5 values: an objectness logit, the offset (x, y) to the box's center, and its log size (width,
height). Unlike distances to the edges, this also encodes a box that is too thin to contain a cell's center.
"""

from dataclasses import dataclass

import numpy as np

STRIDE = 8  # pixels of network input per cell
MAX_LOG_SIZE = 5.0  # in cells; bounds the exponential

# A cell's distance from a box's center is relative to half of the box's size, or at least to this many pixels.
_MIN_HALF_SIZE = 2.0 * STRIDE
_CORE_RADIUS, _EDGE_RADIUS = 0.3, 0.6  # the objectness target falls from 1 to 0 between these distances
_REGRESSION_RADIUS = 0.9


@dataclass(frozen=True)
class CellTargets:
    """What each cell should predict, in row-major order. Each cell is assigned to the box with the nearest center."""

    objectness: np.ndarray  # (cells,), from 0 to 1
    boxes: np.ndarray  # (cells, 4), encoded; arbitrary where the weight is 0
    box_weights: np.ndarray  # (cells,); 0 away from every box
    cell_counts: np.ndarray  # (cells,), the sum of `objectness` over the cells of the assigned box, at least 1


def compute_cell_centers(grid_shape: tuple[int, int]) -> np.ndarray:
    """Return the pixel position (x, y) of each cell of a grid of (rows, columns): (cells, 2)."""
    return (np.indices(grid_shape, np.float32)[::-1].reshape(2, -1).T + 0.5) * STRIDE


def encode_boxes(boxes: np.ndarray, cell_centers: np.ndarray) -> np.ndarray:
    """Encode each of `boxes` (N, 4) for its cell, which is at `cell_centers` (N, 2). Inverse of `decode_boxes`."""
    sizes = boxes[:, 2:]
    return np.hstack([2 * (boxes[:, :2] + sizes / 2 - cell_centers) / (sizes + STRIDE), np.log(sizes / STRIDE)])


def decode_boxes(encoded: np.ndarray, cell_centers: np.ndarray) -> np.ndarray:
    sizes = STRIDE * np.exp(np.clip(encoded[:, 2:], -MAX_LOG_SIZE, MAX_LOG_SIZE))
    return np.hstack([cell_centers + encoded[:, :2] * (sizes + STRIDE) / 2 - sizes / 2, sizes])


def build_targets(boxes: np.ndarray, grid_shape: tuple[int, int]) -> CellTargets:
    """`boxes` (N, 4) is in pixels of network input."""
    centers = compute_cell_centers(grid_shape)
    if not len(boxes):
        zeros = np.zeros(len(centers), np.float32)
        return CellTargets(zeros, np.zeros((len(centers), 4), np.float32), zeros, zeros + 1)
    boxes = boxes.astype(np.float32)
    box_centers, half_sizes = boxes[:, :2] + boxes[:, 2:] / 2, np.maximum(boxes[:, 2:] / 2, _MIN_HALF_SIZE)
    x_terms, y_terms = (
        np.square((centers[:, axis, None] - box_centers[:, axis]) / half_sizes[:, axis]) for axis in (0, 1)
    )
    squared_distances = x_terms + y_terms  # (cells, N)
    box_indices, distances = squared_distances.argmin(axis=1), np.sqrt(squared_distances.min(axis=1))
    objectness = np.clip((_EDGE_RADIUS - distances) / (_EDGE_RADIUS - _CORE_RADIUS), 0, 1)
    cell_counts = np.maximum(np.bincount(box_indices, objectness), 1)[box_indices].astype(np.float32)
    box_weights = np.maximum(1 - distances / _REGRESSION_RADIUS, 0)
    return CellTargets(objectness, encode_boxes(boxes[box_indices], centers), box_weights, cell_counts)
