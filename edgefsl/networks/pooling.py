"""Pooling of feature maps (B, C, H, W)."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgefsl.networks.constants import create_constant

POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "flatten": lambda feature_map: feature_map,
    "smooth": lambda feature_map: F.avg_pool2d(feature_map, 3, stride=1, padding=1),
    "blend": lambda feature_map: feature_map + 2 * feature_map.mean((2, 3), keepdim=True),
    "mean": lambda feature_map: feature_map.mean((2, 3)),
}

_GAUSSIAN_FRACTION = 0.3  # of the window's total weight; the remainder is uniform
_GAUSSIAN_SIGMA = 0.19  # as a fraction of the map's side
_POWER = 0.7  # power normalization: below 1, so that a few strong channels do not dominate


def pool_center_weighted(feature_map: Tensor) -> Tensor:
    """Average a non-negative `feature_map` (B, C, H, W) under the center window, and power-normalize it: (B, C)."""
    window = build_center_window(int(feature_map.shape[2]), int(feature_map.shape[3]), feature_map.device).to(
        feature_map.dtype
    )
    pooled = F.adaptive_avg_pool2d(feature_map * window, 1).flatten(1)
    if not torch.jit.is_tracing():  # the power's derivative is infinite at 0; an exported graph needs no gradient
        pooled = pooled.clamp_min(1e-20)
    return pooled**_POWER


def build_center_window(height: int, width: int, device: torch.device) -> Tensor:
    """Return Gaussian-plus-uniform weights (height, width) of mean 1: objects tend to be central, and clutter not."""
    ys, xs = ([(index + 0.5) / length - 0.5 for index in range(length)] for length in (height, width))
    gaussian = np.exp([[-(x * x + y * y) / (2 * _GAUSSIAN_SIGMA**2) for x in xs] for y in ys])
    window = 1 - _GAUSSIAN_FRACTION + _GAUSSIAN_FRACTION * gaussian / gaussian.mean()
    return create_constant(window.round(3).tolist(), device)
