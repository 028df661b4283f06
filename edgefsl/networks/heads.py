"""Heads on a backbone's embeddings, and the layers that they share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.networks.backbones.base import Backbone


class LogitScale(nn.Module):
    """A learned inverse temperature. A low `initial_value` generalizes best to new classes."""

    def __init__(self, initial_value: float = 6.0) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor(math.log(initial_value)))

    def forward(self, values: Tensor) -> Tensor:
        return self.log.exp() * values


class ProjectedBackbone(nn.Module):
    """A backbone followed by a fixed linear `projection` (D, output_dim): the network of a pretrained model."""

    def __init__(self, backbone: Backbone, projection: Tensor) -> None:
        super().__init__()
        self.features = backbone  # the attribute names are initializer names in the shipped graphs
        self.projection = nn.Parameter(projection, requires_grad=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.features(images) @ self.projection  # (B, output_dim)


def l2_normalize(features: Tensor) -> Tensor:
    return F.normalize(features, dim=-1)


def compute_cosines(queries: Tensor, references: Tensor) -> Tensor:
    return l2_normalize(queries) @ l2_normalize(references).transpose(-1, -2)  # (..., queries, references)


def apply_film(feature_map: Tensor, film_parameters: Tensor) -> Tensor:
    """Scale and shift the channels of `feature_map` (B, C, H, W). `film_parameters` (B, 2C) holds γ − 1, then β."""
    gain, shift = film_parameters[:, :, None, None].chunk(2, dim=1)
    return feature_map + feature_map * gain + shift  # in 16 bits, 1 + gain would round a small gain to zero
