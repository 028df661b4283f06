"""A matrix stored as blocks of rows, each without its trailing zero columns.

A product with one vector is limited by memory bandwidth, and the blocks of a triangular matrix are a third smaller.
"""

import numpy as np

from edgefsl.matchers.support import compute_dot_products

RowBlocks = list[np.ndarray]  # each (rows, up to D), float32

_BLOCK_ROW_COUNT = 192


def split_rows(matrix: np.ndarray) -> RowBlocks:
    blocks = np.split(matrix, range(_BLOCK_ROW_COUNT, len(matrix), _BLOCK_ROW_COUNT))
    widths = [np.flatnonzero(block.any(axis=0)).max(initial=0) + 1 for block in blocks]
    return [np.array(block[:, :width], np.float32, order="C") for block, width in zip(blocks, widths, strict=True)]


def join_rows(blocks: RowBlocks, dimension: int) -> np.ndarray:
    """Invert `split_rows`, for a matrix of `dimension` columns."""
    return np.concatenate([np.pad(block, ((0, 0), (0, dimension - block.shape[1]))) for block in blocks])


def multiply_rows(blocks: RowBlocks, vectors: np.ndarray) -> np.ndarray:
    """Return the dot products (N, rows) of `vectors` (N, D) with the matrix's rows."""
    return np.concatenate([compute_dot_products(block, vectors[:, : block.shape[1]]) for block in blocks], axis=1)
