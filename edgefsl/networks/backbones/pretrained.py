"""The backbones of the pretrained models: MobileNetV4-small (`fast`), and the same beside DINOv2 (`accurate`).

The shipped graphs are traced from this module, so its state dict keys and the order of its operations are fixed.
"""

from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from edgefsl.models.pretrained.hub_weights import DINO, MOBILENET, HubWeights
from edgefsl.networks.backbones.base import Backbone, Modulation, attach_modulation, skip_modulation
from edgefsl.networks.constants import create_constant
from edgefsl.networks.pooling import pool_center_weighted

PRETRAINED_INPUT_SIZE = 192
_DINO_INPUT_SIZE, _DINO_PATCH_SIZE = 168, 14
_BGR_MEAN, _BGR_STD = (103.53, 116.28, 123.675), (57.375, 57.12, 58.395)  # ImageNet's, on the scale 0 to 255


class PretrainedFeatures(NamedTuple):
    middle_map: Tensor  # (B, 192, H / 16, W / 16), after a ReLU: texture
    last_map: Tensor  # (B, 960, H / 32, W / 32), after a ReLU: semantics
    pixels: Tensor  # (B, 3, H, W); DINOv2 contributes no feature map, so `forward_head` runs it on these


class PretrainedBackbone(Backbone):
    """The embedding concatenates L2-normalized blocks of `block_widths` values."""

    def __init__(self, input_size: int, pretrained: bool, with_dino: bool) -> None:
        super().__init__(input_size)
        for name in "mean", "std":  # the state dict holds the published weights only
            self.register_buffer(name, self.get_buffer(name), persistent=False)
        self.mobilenet = _create_model(MOBILENET, pretrained)
        for module in self.mobilenet.conv_head, self.mobilenet.norm_head, self.mobilenet.classifier:
            module.requires_grad_(False)  # the ImageNet head is unused
        self.dino = _create_model(DINO, pretrained) if with_dino else None
        if self.dino is not None:
            grid_size = self.dino.patch_embed.grid_size[0]
            self.position_resize_matrix = _build_resize_matrix(grid_size, _DINO_INPUT_SIZE // _DINO_PATCH_SIZE)
        self.block_widths = [192, 960, *([384] if with_dino else [])]
        self.feature_dim = sum(self.block_widths)
        stages = self.mobilenet.feature_info
        self.layer_names = [stage["module"] for stage in stages]
        self.layer_strides = [stage["reduction"] for stage in stages]
        # Modulating the last layer could make it negative, where power normalization is undefined.
        self.modulation_channels = [*(stage["num_chs"] for stage in stages[:-1]), None]

    def forward_features(
        self, inputs: Tensor, modulate: Modulation = skip_modulation, start_layer: int = 0
    ) -> PretrainedFeatures:
        pixels = _center_pixels(inputs)
        model, middle_maps = self.mobilenet, []
        with (
            attach_modulation(model, self.layer_names, modulate),
            model.blocks[2][2].pw_exp.register_forward_hook(lambda _, __, output: middle_maps.append(output)),
        ):
            last_map = model.blocks(model.bn1(_forward_stem(model.conv_stem, pixels)))
        return PretrainedFeatures(middle_maps[0], last_map, pixels)

    def forward_stages(self, images: Tensor) -> list[Tensor]:
        """Return MobileNet's maps at strides 8, 16 and 32. The last has 128 channels: it precedes the expansion."""
        model = self.mobilenet
        stages = [model.bn1(_forward_stem(model.conv_stem, _center_pixels(images)))]
        for stage in list(model.blocks)[:-1]:
            stages.append(stage(stages[-1]))
        return stages[-3:]

    def forward_head(self, features: PretrainedFeatures) -> Tensor:
        blocks = [pool_center_weighted(features.middle_map), pool_center_weighted(features.last_map)]
        if self.dino is not None:
            blocks.append(_compute_class_token(self.dino, features.pixels, self.position_resize_matrix))
        return torch.cat([block / block.norm(dim=1, keepdim=True).clamp_min(1e-6) for block in blocks], dim=1)


def _center_pixels(images: Tensor) -> Tensor:
    return images.float().permute(0, 3, 1, 2) - create_constant(_BGR_MEAN, images.device).view(3, 1, 1)


def _create_model(source: HubWeights, pretrained: bool) -> Any:
    model = timm.create_model(source.repository.removeprefix("timm/"))
    if pretrained:
        model.load_state_dict({name: torch.tensor(array) for name, array in source.load_tensors().items()})
    return model


def _compute_class_token(dino: Any, pixels: Tensor, resize_matrix: list[list[float]]) -> Tensor:
    patches = _forward_stem(dino.patch_embed.proj, F.interpolate(pixels, _DINO_INPUT_SIZE, mode="bilinear"))
    # The position embeddings are for a larger grid. Two matrix products resize them, which an engine constant-folds.
    grid_size = dino.patch_embed.grid_size[0]
    resize = create_constant(resize_matrix, pixels.device).to(pixels.dtype)
    positions = dino.pos_embed[0, 1:].T.reshape(-1, grid_size, grid_size)  # (C, rows, columns)
    tokens = (patches + resize @ positions @ resize.T).flatten(2).transpose(1, 2)  # (B, patches, C)
    class_token = tokens[:, :1] * 0 + (dino.cls_token + dino.pos_embed[:, :1])  # broadcast to (B, 1, C)
    return dino.norm(dino.blocks(torch.cat([class_token, tokens], dim=1))[:, 0])  # (B, C)


def _forward_stem(convolution: Any, pixels: Tensor) -> Tensor:
    """Apply `convolution` with the BGR order and `_BGR_STD` moved into its weights, for constant folding."""
    channel_order, std = (create_constant(values, pixels.device) for values in ([2, 1, 0], _BGR_STD))
    weight = convolution.weight.index_select(1, channel_order) / std.view(3, 1, 1)
    return F.conv2d(pixels, weight, convolution.bias, convolution.stride, convolution.padding)


def _build_resize_matrix(input_length: int, output_length: int) -> list[list[float]]:
    """Return the matrix (output_length, input_length) of bicubic resizing along one axis."""
    identity = torch.eye(input_length)[None, None]
    matrix = F.interpolate(identity, (output_length, input_length), mode="bicubic", antialias=True)
    return matrix[0, 0].round(decimals=4).tolist()  # a list, so that tracing records one constant
