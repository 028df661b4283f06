"""The forward pass of fine-tuning: each BatchNorm, with fixed statistics, is folded into its convolution's weights.

That is the network that is exported. On a CPU it also trains faster, since the folding touches no feature map.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from timm.layers import ConvNormAct
from torch import Tensor, nn


@contextmanager
def fold_batch_norms(network: nn.Module, is_quantized: bool = False) -> Iterator[None]:
    """Within the context, `network` runs folded. With `is_quantized`, its convolutions read INT8 activations."""
    layers = [module for module in network.modules() if isinstance(module, ConvNormAct)]
    for layer in layers:
        vars(layer)["forward"] = partial(_forward_folded, layer, is_quantized)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def simulate_int8(activations: Tensor) -> Tensor:
    """Round to 255 levels with one symmetric scale, as TensorRT does. The gradient passes straight through."""
    values = activations.detach()
    scale = values.abs().amax().clamp_min(1e-6) / 127
    return activations + ((values / scale).round() * scale - values)


def _forward_folded(layer: Any, is_quantized: bool, inputs: Tensor) -> Tensor:
    convolution, norm = layer.conv, layer.bn
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    outputs = F.conv2d(
        simulate_int8(inputs) if is_quantized else inputs,
        convolution.weight * scale[:, None, None, None],
        norm.bias - norm.running_mean * scale,
        convolution.stride,
        convolution.padding,
        groups=convolution.groups,
    )
    return norm.act(outputs)
