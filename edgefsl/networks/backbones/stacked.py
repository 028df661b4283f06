"""The two backbones of the few-shot literature: Conv-4 (Vinyals et al. 2016) and ResNet-12 (Oreshkin et al. 2018)."""

from collections.abc import Callable
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.networks.backbones.base import Backbone, Modulation, skip_modulation
from edgefsl.networks.pooling import POOLINGS


class StackedBackbone(Backbone):
    """A sequence of stride-2 blocks, separated by ReLUs.

    The last block has no ReLU: signed features work better with cosine similarity (Gidaris and Komodakis 2018).
    """

    def __init__(
        self, build_block: Callable[[int, int], nn.Module], channels: list[int], input_size: int, pooling: str
    ) -> None:
        super().__init__(input_size)
        self.blocks = nn.ModuleList(build_block(*pair) for pair in pairwise([3, *channels]))
        self.pooling = pooling
        self.modulation_channels = list(channels)
        self.layer_strides = [2**layer for layer in range(1, len(channels) + 1)]
        self.feature_dim = self.trace_layer_outputs()[1].shape[1]

    def forward_to_layer(self, images: Tensor, layer: int) -> Tensor:
        feature_map = self.normalize_images(images)
        for number in range(1, layer + 1):
            feature_map = self._forward_layer(number, feature_map)
        return feature_map

    def forward_features(self, inputs: Tensor, modulate: Modulation = skip_modulation, start_layer: int = 0) -> Tensor:
        feature_map = modulate(start_layer, inputs) if start_layer else self.normalize_images(inputs)
        for layer in range(start_layer + 1, len(self.blocks) + 1):
            feature_map = modulate(layer, self._forward_layer(layer, feature_map))
        return feature_map  # (B, C, H / 16, W / 16)

    def forward_head(self, features: Tensor) -> Tensor:
        map_size = self.input_size // 2 ** len(self.blocks)
        if self.training and features.shape[2] != map_size:  # pretrain.small_steps uses smaller crops
            features = F.adaptive_avg_pool2d(features, map_size)
        return POOLINGS[self.pooling](features.to(self.mean.dtype)).flatten(1)

    def _forward_layer(self, layer: int, feature_map: Tensor) -> Tensor:
        feature_map = self.blocks[layer - 1](feature_map)
        return F.relu(feature_map) if layer < len(self.blocks) else feature_map


def build_conv4(width: int, input_size: int, pooling: str) -> StackedBackbone:
    def build_block(in_channels: int, out_channels: int) -> nn.Module:
        # Pooling before BatchNorm quarters its work; with positive scales the two orders are equivalent.
        convolution = _build_convolution(in_channels, out_channels, 3)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels))

    return StackedBackbone(build_block, [width] * 4, input_size, pooling)


def build_resnet12(width: int, input_size: int, pooling: str) -> StackedBackbone:
    return StackedBackbone(_ResidualBlock, [width, 2 * width, 4 * width, 8 * width], input_size, pooling)


def widen_state_dict(narrow: dict[str, Tensor], wide: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `wide` with `narrow` copied into its first channels, which then compute the narrow backbone's features."""
    merged = {name: tensor.clone() for name, tensor in wide.items()}
    for name, tensor in narrow.items():
        if tensor.ndim == 4:
            merged[name][: len(tensor)] = 0  # zero the weights from the added input channels to the copied outputs
        merged[name][tuple(slice(size) for size in tensor.shape)] = tensor
    return merged


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.shortcut = nn.Sequential(_build_convolution(in_channels, out_channels, 1), nn.BatchNorm2d(out_channels))
        self.path = nn.Sequential(_build_convolution(in_channels, out_channels, 3), nn.BatchNorm2d(out_channels))
        for _ in range(2):
            convolution = _build_convolution(out_channels, out_channels, 3)
            self.path.extend(nn.Sequential(nn.ReLU(), convolution, nn.BatchNorm2d(out_channels)))

    def forward(self, feature_map: Tensor) -> Tensor:
        return F.max_pool2d(self.path(feature_map) + self.shortcut(feature_map), 2)


def _build_convolution(in_channels: int, out_channels: int, kernel_size: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
