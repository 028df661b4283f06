"""The backbone interface: feature maps, embeddings, and a modulation callback after every layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from edgefsl.errors import InputError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # RGB

# Called with a layer's number (from 1) and its output; returns the tensor that replaces that output.
Modulation = Callable[[int, Tensor], Tensor]


def skip_modulation(layer: int, feature_map: Tensor) -> Tensor:
    return feature_map


class Backbone(nn.Module):
    """Maps BGR images (B, H, W, 3), with values from 0 to 255, to embeddings (B, feature_dim)."""

    mean: Tensor
    std: Tensor
    feature_dim: int
    layer_strides: list[int | None]  # per layer; None where its output is not (B, C, H, W)
    modulation_channels: list[int | None]  # per layer; None where it cannot be modulated

    def __init__(
        self, input_size: int, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.frozen_layer_count = 0
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))

    def forward(self, inputs: Tensor, modulate: Modulation = skip_modulation, start_layer: int = 0) -> Tensor:
        return self.forward_head(self.forward_features(inputs, modulate, start_layer))

    def forward_features(self, inputs: Tensor, modulate: Modulation = skip_modulation, start_layer: int = 0) -> Any:
        """Return the unpooled features. `inputs` is images or, with `start_layer`, `forward_to_layer`'s result."""
        raise NotImplementedError

    def forward_head(self, features: Any) -> Tensor:
        """Pool the result of `forward_features` to embeddings (B, feature_dim)."""
        raise NotImplementedError

    def forward_to_layer(self, images: Tensor, layer: int) -> Tensor:
        """Compute the part that precedes the modulation of `layer`, for reuse across tasks.

        By default that part is empty, because a timm model cannot be entered at an intermediate layer.
        """
        return images

    def forward_feature_maps(self, images: Tensor, strides: Sequence[int]) -> dict[int, Tensor]:
        """Return the deepest feature map (B, C, H / stride, W / stride) at each of `strides`, keyed by stride."""
        layers = {stride: layer for layer, stride in enumerate(self.layer_strides, 1) if stride}
        if not set(strides) <= set(layers):
            raise InputError(f"Expected strides among {sorted(layers)} for this backbone, got {list(strides)}.")
        outputs: dict[int, Tensor] = {}
        self.forward_features(images, outputs.setdefault)
        return {stride: outputs[layers[stride]] for stride in strides}

    def normalize_images(self, images: Tensor) -> Tensor:
        rgb = images.to(self.mean.dtype).flip(3).permute(0, 3, 1, 2)  # TensorRT requires the cast before the transpose
        return (rgb - self.mean) / self.std  # (B, 3, H, W)

    def get_modulation_channels(self, layer: int) -> int:
        channels = {number: count for number, count in enumerate(self.modulation_channels, 1) if count}
        if layer not in channels:
            raise InputError(f"Layer {layer} cannot be modulated. Choose among this backbone's layers {[*channels]}.")
        return channels[layer]

    @torch.enable_grad()
    def freeze_layers(self, layer_count: int) -> None:
        """Freeze every parameter that the output of layer `layer_count` depends on."""
        outputs = self.trace_layer_outputs()[0]
        if layer_count not in outputs:
            raise InputError(f"backbone.frozen_layers is {layer_count}, but this backbone has {len(outputs)} layers.")
        self.frozen_layer_count = layer_count
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(outputs[layer_count].sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is None)

    def train(self, mode: bool = True) -> "Backbone":
        """Set the training mode. Frozen modules stay in evaluation mode, so their running statistics are fixed."""
        super().train(mode)
        for module in self.modules():
            if any(not parameter.requires_grad for parameter in module.parameters(recurse=False)):
                module.training = False
        return self

    def trace_layer_outputs(self) -> tuple[dict[int, Tensor], Tensor]:
        """Return every layer's output, and the embedding, for a black image. Switches to evaluation mode."""
        outputs: dict[int, Tensor] = {}
        embedding = self.eval()(self.mean.new_zeros(1, self.input_size, self.input_size, 3), outputs.setdefault)
        return outputs, embedding


@contextmanager
def attach_modulation(model: nn.Module, layer_names: Sequence[str], modulate: Modulation) -> Iterator[None]:
    """Within the context, pass the outputs of `model`'s submodules `layer_names` through `modulate`."""
    with ExitStack() as hooks:
        for layer, name in enumerate(layer_names, 1):
            module = model.get_submodule(name)
            hooks.enter_context(
                module.register_forward_hook(lambda _, __, output, layer=layer: modulate(layer, output))
            )
        yield
