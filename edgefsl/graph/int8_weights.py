"""Weight and bias quantization for ONNX Runtime's INT8 CPU kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Without VNNI, x86 sums pairs of products in 16 bits. 7-bit weights cannot saturate that sum, so every CPU computes
# the same result. Depthwise kernels widen their operands first, and can use all 8 bits.
MAX_WEIGHT, _MAX_DEPTHWISE_WEIGHT = 63, 127


@dataclass(frozen=True)
class QuantizedTensor:
    """A uint8 feature map (N, H, W, C) that represents `scale * channel_scales * (value - zero_point)`."""

    name: str
    channel_scales: np.ndarray  # (C,)
    scale: np.float32
    zero_point: np.uint8
    channel_means: np.ndarray  # (C,), in the FP32 network

    def get_qlinear_inputs(self) -> tuple[str, np.float32, np.uint8]:
        return self.name, self.scale, self.zero_point


class QuantizedWeights(NamedTuple):
    weight: np.ndarray  # int8 (output channels, input channels per group, kernel height, kernel width)
    scales: np.ndarray  # float32 (output channels,)
    bias: np.ndarray  # int32 (output channels,)


def quantize_convolution(
    weight: np.ndarray, bias: np.ndarray, source: QuantizedTensor, destination: QuantizedTensor
) -> QuantizedWeights:
    """Fold the channel scales of `source` and `destination` into `weight`, quantize it, and correct `bias`."""
    output_count, group_size = weight.shape[:2]
    group_count = len(source.channel_scales) // group_size
    max_weight = _MAX_DEPTHWISE_WEIGHT if group_size == 1 and group_count == output_count else MAX_WEIGHT

    def broadcast_to_weight(input_channel_values: np.ndarray) -> np.ndarray:
        grouped = input_channel_values.reshape(group_count, group_size, 1, 1)
        return grouped.repeat(output_count // group_count, axis=0)  # (output_count, group_size, 1, 1)

    weight = weight * broadcast_to_weight(source.channel_scales) / destination.channel_scales.reshape(-1, 1, 1, 1)
    bias = bias / destination.channel_scales
    min_scales = np.abs(bias) / source.scale / 2**30 + 1e-12  # keeps the bias of an all-zero filter in int32 range
    scales = np.maximum(np.abs(weight).max(axis=(1, 2, 3)) / max_weight, min_scales).reshape(-1, 1, 1, 1)
    quantized_weight = round_kernels(weight / scales).clip(-max_weight, max_weight)
    input_means = broadcast_to_weight(source.channel_means / source.channel_scales)
    bias += ((weight - quantized_weight * scales) * input_means).sum(axis=(1, 2, 3))  # cancels the mean rounding error
    scales = scales.ravel()
    quantized_bias = (bias / scales / source.scale).round().astype(np.int32)
    return QuantizedWeights(quantized_weight.astype(np.int8), scales.astype(np.float32), quantized_bias)


def round_kernels(weight: np.ndarray) -> np.ndarray:
    """Round `weight` (O, I, H, W) to integers, preserving each kernel's sum by the largest remainder method.

    An edge filter sums to zero, and must still have no response to a constant input.
    """
    taps = weight.reshape(*weight.shape[:2], -1)
    remainders = taps - taps.round()
    sum_errors = remainders.sum(axis=2, keepdims=True).round()
    ranks = (-remainders * np.sign(sum_errors)).argsort(axis=2, kind="stable").argsort(axis=2)
    return (taps.round() + np.sign(sum_errors) * (ranks < np.abs(sum_errors))).reshape(weight.shape)
