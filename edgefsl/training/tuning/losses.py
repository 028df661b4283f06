"""The losses of fine-tuning. Each takes centered, L2-normalized embeddings."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.models.pretrained import PRETRAINED_MODELS
from edgefsl.networks.backbones.from_timm import TimmBackbone
from edgefsl.networks.heads import LogitScale, l2_normalize
from edgefsl.networks.pretrained import load_pretrained_network
from edgefsl.networks.whitening import compute_whitened_cosines
from edgefsl.training.devices import embed_in_batches, move_to_device

_KNOWN_FRACTION = 2 / 3  # of an episode's ways; the others are unknown
_TIMM_TEACHER_SIZE = 224
_SIMILARITY_SCALE = 10.0


class EpisodeLoss(nn.Module):
    """Cross-entropy through the whitened matcher, over the known ways and one unknown class."""

    def __init__(self, shot_count: int, shrinkage: float) -> None:
        super().__init__()
        self.shot_count, self.shrinkage = shot_count, shrinkage
        self.scale = LogitScale(12.0)
        self.unknown_cosine = nn.Parameter(torch.tensor(0.3))

    def forward(self, embeddings: Tensor) -> Tensor:
        """`embeddings` is (ways, shots + queries, D)."""
        way_count = len(embeddings)
        known_count = max(2, round(way_count * _KNOWN_FRACTION))
        support, queries = embeddings[:known_count, : self.shot_count], embeddings[:, self.shot_count :]
        cosines = compute_whitened_cosines(support, queries.flatten(0, 1), self.shrinkage)
        logits = self.scale(torch.cat([cosines, self.unknown_cosine.expand(len(cosines), 1)], dim=1))
        labels = torch.arange(way_count, device=embeddings.device).clamp(max=known_count)
        return F.cross_entropy(logits, labels[:, None].expand(queries.shape[:2]).flatten())


class Teacher:
    """Frozen networks, whose centered and normalized embeddings are concatenated. Not part of a stage's state."""

    def __init__(self, names: Sequence[str], center_images: Tensor) -> None:
        self.networks = [_load_teacher_network(name) for name in names]
        for network in self.networks:
            move_to_device(network, center_images.device)
        self.centers = [embed_in_batches(network, center_images).mean(0) for network in self.networks]
        self.dimension = sum(map(len, self.centers))

    @torch.no_grad()
    def embed_images(self, images: Tensor) -> Tensor:
        pairs = zip(self.networks, self.centers, strict=True)
        return l2_normalize(torch.cat([l2_normalize(network(images).float() - center) for network, center in pairs], 1))


class DistillationLoss(nn.Module):
    """The error of a linear prediction of the teacher's embeddings, plus that of the similarities within the batch."""

    def __init__(self, student_dimension: int, teacher_dimension: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(student_dimension, teacher_dimension))

    def forward(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        self_mask = 1e4 * torch.eye(len(embeddings), device=embeddings.device)
        student, teacher = (
            (_SIMILARITY_SCALE * values @ values.T - self_mask).log_softmax(1) for values in (embeddings, targets)
        )
        regression = (embeddings @ self.weight - targets).square().sum(1).mean()
        return regression + F.kl_div(student, teacher, reduction="batchmean", log_target=True)


class _Resize(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(images.float().permute(0, 3, 1, 2), _TIMM_TEACHER_SIZE, mode="bilinear").permute(
            0, 2, 3, 1
        )


def _load_teacher_network(name: str) -> nn.Module:
    if name in PRETRAINED_MODELS:
        return load_pretrained_network(name)
    return nn.Sequential(_Resize(), TimmBackbone(name, _TIMM_TEACHER_SIZE, pretrained=True)).eval()
