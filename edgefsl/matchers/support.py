"""The support set: the embedded shots on which a matcher is fitted."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from edgefsl.matchers.config import MatcherConfig

_BLOCK_SIZE = 256  # shots processed at once, which bounds the memory of a large gallery's fit
_MAX_UNTHREADED_COUNT = 48  # vectors


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True)), 1e-12)


def compute_dot_products(rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return `vectors @ rows.T`. A frame's few vectors avoid BLAS's threads, which would contend with the engine's."""
    if len(vectors) <= _MAX_UNTHREADED_COUNT:
        return np.matmul(rows[:, None, :], vectors.T)[:, 0].T
    return vectors @ rows.T


@dataclass(frozen=True)
class SupportSet:
    """Shots in groups: first one group for each class, then one for each background shot.

    Background shots (the empty scene, a hand, an unknown object) are unrelated to each other, so they are not averaged.
    """

    # (shots, augmentations, D), in group order; index 0 of axis 1 is unaugmented. May be float16, to halve the memory.
    embeddings: np.ndarray
    counts: np.ndarray  # (groups,), the number of shots in each group
    class_count: int
    center: np.ndarray  # (D,), the mean embedding of unrelated images
    config: MatcherConfig = field(default_factory=MatcherConfig)
    last_layer: tuple[np.ndarray, np.ndarray] | None = None  # its weight and feature mean, if an adapter fitted them

    @property
    def class_shots(self) -> np.ndarray:
        """The unaugmented embeddings of all shots except background shots: (shots, D)."""
        return self.embeddings[self.groups < self.class_count, 0].astype(np.float32)

    @cached_property
    def groups(self) -> np.ndarray:
        """The group index of each shot: (shots,)."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def starts(self) -> np.ndarray:
        """The index of each group's first shot: (groups,)."""
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def shot_means(self) -> np.ndarray:
        """Each shot's mean normalized embedding, over its augmentations: (shots, D)."""
        blocks = map(self._center_block, self.iterate_blocks())
        sums = [inverse_norms.swapaxes(1, 2) @ centered for centered, inverse_norms in blocks]
        return np.concatenate(sums)[:, 0] / self.embeddings.shape[1]

    @cached_property
    def prototypes(self) -> np.ndarray:
        """Each group's mean normalized embedding: (groups, D)."""
        return self.compute_group_means(self.shot_means)

    def compute_group_means(self, values: np.ndarray) -> np.ndarray:
        """Average `values` (shots, N) within each group: (groups, N)."""
        return np.add.reduceat(values, self.starts) / self.counts[:, None].astype(values.dtype)

    def iterate_blocks(self, stride: int = 1) -> Iterator[slice]:
        """Yield slices that together select every `stride`-th shot."""
        step = _BLOCK_SIZE * stride
        return (slice(start, start + step, stride) for start in range(0, len(self.embeddings), step))

    def compute_residuals(self, block: slice) -> np.ndarray:
        """Return the normalized embeddings in `block`, minus their prototypes: (shots, augmentations, D)."""
        residuals, inverse_norms = self._center_block(block)
        residuals *= inverse_norms
        residuals -= self.prototypes[self.groups[block], None]
        return residuals

    def _center_block(self, block: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the centered embeddings (shots, augmentations, D) and inverse norms (shots, augmentations, 1)."""
        centered = self.embeddings[block].astype(np.float32)
        centered -= self.center
        squared_norms = centered[..., None, :] @ centered[..., None]
        return centered, 1 / np.maximum(np.sqrt(squared_norms[..., 0]), 1e-12)
