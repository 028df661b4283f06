"""The diversity of a set of shots. Every function takes L2-normalized `embeddings` of shape (N, D)."""

import numpy as np

DUPLICATE_VIEW_DISTANCE = 0.08  # cosine distance below which two shots count as the same view
_OUTLIER_MARGIN = 0.25  # cosine distance above the median neighbor distance
_BLOCK_SIZE = 256  # rows of a distance matrix; bounds the memory for a class of many shots


def sample_farthest_points(embeddings: np.ndarray, max_count: int) -> tuple[list[int], np.ndarray]:
    """Select up to `max_count` indices by farthest-point sampling, starting with the row nearest to the mean.

    Also return each selected row's cosine distance to the nearest row selected before it (infinite for the first).
    """
    indices = [int((embeddings @ embeddings.mean(axis=0)).argmax())]
    selection_distances = [np.inf]
    distances = np.full(len(embeddings), np.inf)  # to the nearest selected row
    while len(indices) < min(max_count, len(embeddings)):
        distances = np.minimum(distances, 1 - embeddings @ embeddings[indices[-1]])
        distances[indices] = -np.inf
        indices.append(int(distances.argmax()))
        selection_distances.append(distances.max())
    return indices, np.array(selection_distances)


def count_distinct_views(embeddings: np.ndarray, max_count: int = 100) -> int:
    """Count, up to `max_count`, rows that are more than DUPLICATE_VIEW_DISTANCE from each other."""
    return int((sample_farthest_points(embeddings, max_count)[1] > DUPLICATE_VIEW_DISTANCE).sum())


def find_outliers(embeddings: np.ndarray) -> np.ndarray:
    """Return a mask (N,) of the rows whose mean distance to their N / 4 nearest neighbors is far above the median."""
    if len(embeddings) < 3:
        return np.zeros(len(embeddings), bool)
    neighbor_distances = np.empty(len(embeddings))
    for start in range(0, len(embeddings), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        distances = np.sort(1 - embeddings[rows] @ embeddings.T, axis=1)  # column 0 is each row's distance to itself
        neighbor_distances[rows] = distances[:, 1 : 1 + max(1, len(embeddings) // 4)].mean(axis=1)
    return neighbor_distances > np.median(neighbor_distances) + _OUTLIER_MARGIN
