"""The proposal network: a frozen MobileNetV4-small, a feature pyramid down to stride 8, and a class-agnostic head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.networks.backbones.pretrained import PRETRAINED_INPUT_SIZE, PretrainedBackbone

_BACKBONE_WIDTHS = (64, 96, 128)  # at strides 8, 16 and 32
_WIDTH, _COARSE_WIDTH = 64, 96
_INITIAL_PREDICTIONS = (-4.0, 0.0, 0.0, 2.0, 2.0)  # objects are rare, and about 60 pixels wide
_INITIAL_FEATURE_SCALE = 0.15


class ProposalModel(nn.Module):
    """Maps BGR images (B, H, W, 3), whose sides are multiples of 32, to the outputs of `ProposalHead`."""

    def __init__(self, pretrained: bool = True) -> None:
        super().__init__()
        self.features = PretrainedBackbone(PRETRAINED_INPUT_SIZE, pretrained, with_dino=False).requires_grad_(False)
        self.head = ProposalHead()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.head(self.features.forward_stages(images))


class ProposalHead(nn.Module):
    """The trained part, which is all that the package ships."""

    def __init__(self) -> None:
        super().__init__()
        fine_width, middle_width, coarse_width = _BACKBONE_WIDTHS
        self.coarse = nn.Sequential(
            _create_layer(coarse_width, _COARSE_WIDTH, 3),
            _ResidualBlock(_COARSE_WIDTH, 3),
            _ResidualBlock(_COARSE_WIDTH, 3),
            _create_layer(_COARSE_WIDTH, _WIDTH, 1),
        )
        self.middle_lateral, self.fine_lateral = (
            _create_layer(middle_width, _WIDTH, 1),
            _create_layer(fine_width, _WIDTH, 1),
        )
        self.middle = nn.Sequential(_create_layer(_WIDTH, _WIDTH, 3), _ResidualBlock(_WIDTH, 3))
        self.fine = nn.Sequential(
            _create_layer(_WIDTH, _WIDTH, 3), _create_layer(_WIDTH, _WIDTH, 3, _WIDTH), _create_layer(_WIDTH, _WIDTH, 1)
        )
        self.last_layer = nn.Conv2d(_WIDTH, len(_INITIAL_PREDICTIONS), 1)
        self.last_layer.weight.data *= 0.1
        self.last_layer.bias = nn.Parameter(torch.tensor(_INITIAL_PREDICTIONS))
        # Standardize the features for the refit. Each learned scale sets the strength of the ridge on its channel.
        self.norms = nn.ModuleList(nn.BatchNorm2d(width, eps=0.01) for width in (_WIDTH, *_BACKBONE_WIDTHS))
        for name, parameter in self.norms.named_parameters():
            parameter.data.fill_(_INITIAL_FEATURE_SCALE if name.endswith("weight") else 0)

    def forward(self, stages: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the predictions (B, H / 8, W / 8, 5), then feature maps in that layout at strides 8, 8, 16 and 32."""
        fine, middle, coarse = stages
        pyramid = self.middle(self.middle_lateral(middle) + F.interpolate(self.coarse(coarse), scale_factor=2))
        pyramid = self.fine(self.fine_lateral(fine) + F.interpolate(pyramid, scale_factor=2))
        feature_maps = [norm(feature_map) for norm, feature_map in zip(self.norms, (pyramid, *stages), strict=True)]
        return tuple(output.permute(0, 2, 3, 1) for output in (self.last_layer(pyramid), *feature_maps))


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.layer = _create_layer(width, width, kernel_size)

    def forward(self, feature_map: Tensor) -> Tensor:
        return feature_map + self.layer(feature_map)


def _create_layer(input_width: int, output_width: int, kernel_size: int, group_count: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(
        input_width, output_width, kernel_size, padding=kernel_size // 2, groups=group_count, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_width), nn.ReLU(inplace=True))
