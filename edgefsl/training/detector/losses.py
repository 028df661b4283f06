"""The detection loss: quality focal loss (Li and others, 2020) for objectness, and generalized IoU for boxes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefsl.detection.grid import MAX_LOG_SIZE

_BOX_LOSS_WEIGHT = 2.0


def compute_detection_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """`predictions` is (..., 5) and `targets` (..., 7), as `scene_cache.stack_targets` returns it."""
    objectness, box_weights, cell_counts = targets[..., 0], targets[..., 5], targets[..., 6]
    ious, generalized_ious = _compute_ious(predictions[..., 1:], targets[..., 1:5])
    # The target includes the box's quality, so that suppression keeps the most accurate box.
    quality = objectness * (2 * ious.detach() - 0.4).clamp(0.1, 1)
    logits = predictions[..., 0]
    focal_losses = (
        F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality).abs()
    )
    cell_weights = torch.where(box_weights > 0, 2 * cell_counts.rsqrt(), 1).clamp_max(
        1
    )  # large objects have many cells
    objectness_loss = (cell_weights * focal_losses).sum() / (cell_weights * objectness).sum().clamp_min(1)
    box_weights = box_weights * cell_weights
    return objectness_loss + _BOX_LOSS_WEIGHT * (
        box_weights * (1 - generalized_ious)
    ).sum() / box_weights.sum().clamp_min(1)


def _compute_ious(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalized IoU of pairs of encoded boxes (..., 4) of the same cells."""
    (first_low, first_high), (second_low, second_high) = _decode_corners(first), _decode_corners(second)
    intersection = _compute_area((first_high.minimum(second_high) - first_low.maximum(second_low)).clamp_min(0))
    hull = _compute_area(first_high.maximum(second_high) - first_low.minimum(second_low))
    union = _compute_area(first_high - first_low) + _compute_area(second_high - second_low) - intersection
    ious = intersection / union.clamp_min(1e-6)
    return ious, ious - 1 + union / hull.clamp_min(1e-6)


def _decode_corners(encoded: Tensor) -> tuple[Tensor, Tensor]:
    """As `detection.grid.decode_boxes`, but differentiable, and in cells from the cell's center."""
    sizes = encoded[..., 2:].clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE).exp()
    centers = encoded[..., :2] * (sizes + 1) / 2
    return centers - sizes / 2, centers + sizes / 2


def _compute_area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]
