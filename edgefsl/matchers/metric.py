"""The inner product for the open-set score: Euclidean, or Mahalanobis with the shrunk within-class scatter.

A sample is one test-time augmentation of one shot, centered and L2-normalized.
"""

from dataclasses import dataclass

import numpy as np

from edgefsl.matchers.support import SupportSet, l2_normalize

# Above this many samples per dimension, one shot changes the scatter by a few percent at most. The scatter is then
# estimated from a subsample, and the leave-one-out correction is skipped.
MAX_SAMPLES_PER_DIMENSION = 20
_MIN_FLOAT32_SHOT_COUNT = 20  # with fewer shots the ridge is so small that the leave-one-out solve needs float64
_MIN_CHOLESKY_BLOCK_SIZE = 32


@dataclass(frozen=True)
class Metric:
    """The inner product x'My, with M = B'B for the basis B or, if `is_complement`, M = I - B'B.

    Whitening sets M = ridge * inverse(S + ridge * I) for the within-class scatter S. The rank of B is then the smaller
    of the sample count and D.
    """

    basis: np.ndarray  # (rank, D)
    is_complement: bool = True
    ridge: float | None = None  # None without whitening

    @classmethod
    def create_identity(cls, support: SupportSet) -> "Metric":
        return cls(np.zeros((0, len(support.center)), np.float32))

    @classmethod
    def fit_whitening(cls, support: SupportSet) -> "Metric":
        shot_count, augmentation_count, dimension = support.embeddings.shape
        if shot_count * augmentation_count <= dimension:
            # Woodbury identity, for S = R'R: M = I - R' inverse(RR' + ridge * I) R.
            residuals: np.ndarray = support.compute_residuals(slice(None)).reshape(-1, dimension)
            residuals = residuals.astype(np.float64 if shot_count < _MIN_FLOAT32_SHOT_COUNT else np.float32)
            inverse_factor, ridge = _invert_regularized_cholesky(residuals @ residuals.T, support)
            return cls(inverse_factor @ residuals, True, ridge)
        inverse_factor, ridge = _invert_regularized_cholesky(_compute_scatter(support), support)
        return cls(inverse_factor * np.float32(ridge**0.5), False, ridge)

    def transform_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return Mx for each row x of `vectors` (N, D)."""
        projected = (vectors @ self.basis.T) @ self.basis
        return (vectors - projected if self.is_complement else projected).astype(np.float32)

    def compute_held_out_cosines(self, support: SupportSet) -> np.ndarray:
        """Return the leave-one-out cosine of each unaugmented shot to its group's prototype: (shots,).

        Both the prototype and the metric exclude the shot. That is a downdate of the scatter whose rank is the
        augmentation count, so one small Woodbury solve replaces a refit. The value for a one-shot group is arbitrary.
        """
        shot_count, augmentation_count, dimension = support.embeddings.shape
        cosines = []
        for block in support.iterate_blocks():
            groups = support.groups[block]
            group_sizes = np.maximum(support.counts[groups], 2)[:, None, None]
            prototypes = support.prototypes[groups, None]  # (block, 1, D)
            offsets = (prototypes - support.shot_means[block, None]) / (group_sizes - 1).astype(np.float32)
            pair = [l2_normalize(support.embeddings[block, :1] - support.center), prototypes + offsets]
            if self.ridge and shot_count * augmentation_count <= MAX_SAMPLES_PER_DIMENSION * dimension:
                vectors = np.concatenate([*pair, support.compute_residuals(block)], axis=1, dtype=self.basis.dtype)
                gram = self._compute_gram_matrices(vectors)  # (block, 2 + augmentations, 2 + augmentations)
                centering = np.eye(augmentation_count) - 1 / (augmentation_count * group_sizes)
                capacitance = self.ridge * centering - gram[:, 2:, 2:]
                pair_gram = gram[:, :2, :2] + gram[:, :2, 2:] @ np.linalg.solve(capacitance, gram[:, 2:, :2])
            else:
                pair_gram = self._compute_gram_matrices(np.concatenate(pair, axis=1, dtype=self.basis.dtype))
            cosines.append(pair_gram[:, 0, 1] / np.sqrt(np.maximum(pair_gram[:, 0, 0] * pair_gram[:, 1, 1], 1e-24)))
        return np.concatenate(cosines)

    def _compute_gram_matrices(self, vectors: np.ndarray) -> np.ndarray:
        """Return the pairwise inner products (batch, N, N) of `vectors` (batch, N, D)."""
        projected = (vectors.reshape(-1, vectors.shape[2]) @ self.basis.T).reshape(*vectors.shape[:2], len(self.basis))
        gram = projected @ projected.swapaxes(1, 2)
        return (vectors @ vectors.swapaxes(1, 2) - gram if self.is_complement else gram).astype(np.float64)


def _compute_scatter(support: SupportSet) -> np.ndarray:
    """Return the within-class scatter (D, D): shot means about their prototypes, plus samples about their shot means.

    In a large support set, the second term is estimated from every `stride`-th shot.
    """
    shot_count, augmentation_count, dimension = support.embeddings.shape
    shot_residuals = support.shot_means - support.prototypes[support.groups]
    scatter = shot_residuals.T @ shot_residuals * np.float32(augmentation_count)
    stride = -(-shot_count * augmentation_count // (MAX_SAMPLES_PER_DIMENSION * dimension))  # rounded up
    for block in support.iterate_blocks(stride):
        sample_residuals = (support.compute_residuals(block) - shot_residuals[block, None]).reshape(-1, dimension)
        scatter += sample_residuals.T @ sample_residuals * np.float32(stride)
    return scatter


def _invert_regularized_cholesky(matrix: np.ndarray, support: SupportSet) -> tuple[np.ndarray, float]:
    """Add the ridge to `matrix` in place. Return the inverse of its Cholesky factor, and the ridge.

    `matrix` is the scatter R'R or the Gram matrix RR', which have the same trace and so the same ridge.
    """
    ridge = max(support.config.shrinkage * float(np.trace(matrix)) / len(support.center), 1e-6)
    matrix.flat[:: len(matrix) + 1] += ridge
    return _invert_cholesky(matrix), ridge


def _invert_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return inverse(L) for `matrix` = LL', by block recursion: NumPy has no triangular solver, and `inv` is slow."""
    if (split := len(matrix) // 2) < _MIN_CHOLESKY_BLOCK_SIZE:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    inverse = np.zeros_like(matrix)
    inverse[:split, :split] = top_inverse = _invert_cholesky(matrix[:split, :split])
    lower_left = matrix[split:, :split] @ top_inverse.T  # that block of L
    schur_complement = matrix[split:, split:] - lower_left @ lower_left.T
    inverse[split:, split:] = bottom_inverse = _invert_cholesky(schur_complement)
    inverse[split:, :split] = bottom_inverse @ -(lower_left @ top_inverse)
    return inverse
