"""The whitened matcher and within-class scatter matrices, in differentiable form."""

import torch
from torch import Tensor

_MIN_RIDGE = 1e-6  # one shot per class leaves no residuals


def compute_whitened_cosines(support: Tensor, queries: Tensor, shrinkage: Tensor | float) -> Tensor:
    """Return the similarities (queries, ways) that the NumPy whitened matcher ranks by.

    `support` (ways, samples, D) and `queries` (queries, D) are centered and L2-normalized.
    """
    prototypes = support.mean(1)
    residuals = (support - prototypes[:, None]).flatten(0, 1)
    gram = residuals @ residuals.T
    ridge = (shrinkage * gram.diagonal().sum() / residuals.shape[1]).clamp_min(_MIN_RIDGE)
    # Unlike `cholesky`, this does not synchronize with the device, which a CUDA graph forbids.
    cholesky_factor = torch.linalg.cholesky_ex(gram + ridge * torch.eye(len(gram), device=gram.device)).L
    points = torch.cat([prototypes, queries]) - prototypes.mean(0)
    correction = torch.linalg.solve_triangular(cholesky_factor, residuals @ points.T, upper=False)
    inner_products = points @ points.T - correction.T @ correction
    norms, way_count = inner_products.diagonal().clamp_min(1e-12).sqrt(), len(prototypes)
    return (inner_products / norms / norms[:, None])[way_count:, :way_count]


def compute_scatter(groups: Tensor) -> Tensor:
    """Return the within-group scatter (D, D) of `groups` (groups, samples, D), scaled to a mean eigenvalue of 1."""
    residuals = (groups - groups.mean(1, keepdim=True)).flatten(0, 1)
    return residuals.T @ residuals * (residuals.shape[1] / residuals.square().sum().clamp_min(1e-12))
