"""Static INT8 quantization of a convolutional graph for ONNX Runtime's CPU kernels. No other engine runs the result.

Convolutions, their ReLUs and the sums of their outputs run on uint8 tensors in NHWC layout. Any other node stays in
float, between a dequantization and a quantization. Graph inputs and outputs keep their types and layouts.

The kernels support one scale per activation tensor, so per-channel scales are folded into the adjacent weights. A
channel's scale is the square root of its peak magnitude, which splits the rounding error between activations and
weights: without it, small channels round to zero, and with the full peak, their weights do.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgefsl.errors import ModelError
from edgefsl.graph.editing import copy_model, remove_unused_nodes, replace_repeated_field
from edgefsl.graph.inspection import get_attributes
from edgefsl.graph.int8_plan import PACKED_PIXEL_COUNT, QuantizationPlan
from edgefsl.graph.int8_weights import MAX_WEIGHT, QuantizedTensor, QuantizedWeights, quantize_convolution

# QLinearAdd's x86 and Arm kernels round a sum at or near a tie differently. A multiple of 1/2047 (odd) is at least
# 1/4094 from any tie, which exceeds the kernels' float32 error, so both give the same result.
_ADD_DENOMINATOR = np.float32(2047)
# Minimum channel peak, as a fraction of the tensor's median; covers channels inactive during calibration.
_MIN_PEAK_FRACTION = 0.05
_CONTRIB_DOMAIN = "com.microsoft"


def find_quantized_tensors(model: onnx.ModelProto) -> list[str]:
    """Return the names of the feature maps whose ranges `quantize_for_cpu` needs, in order."""
    return QuantizationPlan(model).tensor_names


def quantize_for_cpu(fp32_model: onnx.ModelProto, ranges: Sequence[np.ndarray]) -> onnx.ModelProto:
    """Return a quantized copy of `fp32_model`, whose BatchNorm nodes should already be fused (`simplify_graph`).

    `ranges` has one array (2, C) for each of `find_quantized_tensors`: the channels' peak magnitudes and means.
    """
    plan = QuantizationPlan(fp32_model)
    if len(ranges) != len(plan.tensor_names):
        raise ModelError(
            f"expected activation ranges for {len(plan.tensor_names)} tensors, got {len(ranges)}. "
            "Measure the ranges again on this graph."
        )
    tensors = _define_tensors(plan, ranges)
    model = copy_model(fp32_model)
    builder = _GraphBuilder(model.graph, plan)
    layer_names = {node.output[0]: name for name, node in plan.layers.items()}

    for name in (value.name for value in model.graph.input if value.name in tensors):
        builder.add_quantization(name, tensors[name])
    for node in fp32_model.graph.node:
        if name := layer_names.get(node.output[0], ""):
            builder.add_layer(node, tensors, tensors[name])
            builder.add_dequantization(tensors[name], name)  # removed below unless a float node or an output needs it
        elif node.output[0] not in plan.layers:  # otherwise it is a fused Relu
            builder.add_float_node(node, tensors)
            for name in (name for name in node.output if name in tensors):
                builder.add_quantization(name, tensors[name])

    replace_repeated_field(model.graph.node, builder.nodes)
    replace_repeated_field(model.graph.value_info, [])
    remove_unused_nodes(model)
    model.opset_import.append(helper.make_opsetid(_CONTRIB_DOMAIN, 1))
    return model


def _define_tensors(plan: QuantizationPlan, ranges: Sequence[np.ndarray]) -> dict[str, QuantizedTensor]:
    """Return the quantization parameters of each tensor, by its name in the FP32 graph."""
    statistics = {name: values.astype(np.float64) for name, values in zip(plan.tensor_names, ranges, strict=True)}
    # QLinearAdd has no weights to fold channel scales into, so its inputs and its output must share them.
    groups = {name: {name} for name in statistics}
    for name, node in plan.layers.items():
        if node.op_type == "Add":
            merged_group = groups[name].union(*(groups[input_name] for input_name in node.input))
            groups |= dict.fromkeys(merged_group, merged_group)

    tensors = {}
    for name, (peaks, means) in statistics.items():
        channel_scales = _compute_channel_scales(np.max([statistics[member][0] for member in groups[name]], axis=0))
        zero_point, max_level = (0, 255) if name in plan.non_negative_names else (128, 127)
        peak = (peaks / channel_scales).max() or channel_scales.max()  # the latter for an all-zero tensor
        scale = np.float32(peak / max_level)
        tensors[name] = QuantizedTensor(f"{name}/bytes", channel_scales, scale, np.uint8(zero_point), means)
    return tensors


def _compute_channel_scales(peaks: np.ndarray) -> np.ndarray:
    typical_peak = np.median(peaks) or peaks.max() or 1.0  # most or all channels may be inactive
    return np.sqrt(np.maximum(peaks, _MIN_PEAK_FRACTION * typical_peak))


class _GraphBuilder:
    """Collects the nodes of the quantized graph in `nodes`, and adds their constants to `graph`."""

    def __init__(self, graph: onnx.GraphProto, plan: QuantizationPlan) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph, self._plan = graph, plan
        self._unique_names = (f"integer/{index}" for index in itertools.count())

    def add_layer(
        self, node: onnx.NodeProto, tensors: dict[str, QuantizedTensor], destination: QuantizedTensor
    ) -> None:
        """Add the quantized form of the Conv or Add `node`. A zero point of 0 in `destination` implements a ReLU."""
        if node.op_type == "Add":
            self._add_sum([tensors[name] for name in node.input], destination)
            return
        weight = self._plan.weights[node.input[1]]
        bias = self._plan.weights[node.input[2]] if any(node.input[2:]) else np.zeros(len(weight))
        if packed_input := self._plan.find_packed_input(node):
            self._add_packed_convolution(*packed_input, weight, bias, destination)
        else:
            source = tensors[node.input[0]]
            weights = quantize_convolution(weight, bias, source, destination)
            self._add_qlinear_conv(source, weights, destination, destination.name, **get_attributes(node))

    def add_float_node(self, node: onnx.NodeProto, tensors: dict[str, QuantizedTensor]) -> None:
        """Add `node`, whose output is float: unchanged, unless it is a weighted pooling or a projection."""
        if pooling := self._plan.find_weighted_pooling(node):
            feature_map, window = pooling
            self._add_weighted_pooling(tensors[feature_map], window, node.output[0])
        elif self._plan.is_projection(node):
            self._add_projection(node)
        else:
            self.nodes.append(node)

    def add_quantization(self, float_name: str, tensor: QuantizedTensor) -> None:
        """Convert the float tensor `float_name` (N, C, H, W) to `tensor`."""
        nhwc, scaled = f"{tensor.name}/nhwc", f"{tensor.name}/scaled"
        factors = self._add_constant((1 / tensor.channel_scales).astype(np.float32), f"{tensor.name}/factors")
        self._add_node("Transpose", float_name, output=nhwc, perm=[0, 2, 3, 1])
        self._add_node("Mul", nhwc, factors, output=scaled)
        self._add_node("QuantizeLinear", scaled, *self._add_qdq_constants(tensor), output=tensor.name)

    def add_dequantization(self, tensor: QuantizedTensor, float_name: str) -> None:
        """Convert `tensor` to the float tensor `float_name` (N, C, H, W)."""
        nhwc, scaled = f"{tensor.name}/nhwc", f"{tensor.name}/scaled"
        factors = self._add_constant(tensor.channel_scales.astype(np.float32), f"{tensor.name}/factors")
        self._add_node("DequantizeLinear", tensor.name, *self._add_qdq_constants(tensor), output=scaled)
        self._add_node("Mul", scaled, factors, output=nhwc)
        self._add_node("Transpose", nhwc, output=float_name, perm=[0, 3, 1, 2])

    def _add_sum(self, addends: list[QuantizedTensor], destination: QuantizedTensor) -> None:
        inputs: list[Any] = []
        for addend in addends:
            numerator = np.float32(np.round(addend.scale / destination.scale * _ADD_DENOMINATOR))
            inputs += [addend.name, numerator, addend.zero_point]
        inputs += [_ADD_DENOMINATOR, destination.zero_point]
        self._add_node("QLinearAdd", *inputs, output=destination.name, domain=_CONTRIB_DOMAIN)

    def _add_packed_convolution(
        self, image_name: str, means: np.ndarray, weight: np.ndarray, bias: np.ndarray, destination: QuantizedTensor
    ) -> None:
        """Add a 3 × 3 convolution at stride 2 of the uint8 image minus its channel `means`.

        The fast kernels need a channel count divisible by 4. So 4 adjacent pixels are read as 12 channels of one
        position, and each position yields 2 output columns.
        """
        channel_count, zero_point = 3 * PACKED_PIXEL_COUNT, np.uint8(round(means.mean()))
        packed_image = self._add_node("Reshape", image_name, np.array([0, 0, -1, channel_count]))
        source = QuantizedTensor(packed_image, np.ones(3), np.float32(1), zero_point, means - zero_point)
        bias = bias - weight.sum(axis=(2, 3)) @ source.channel_means
        weights = quantize_convolution(weight, bias, source, destination)
        packed_weight = np.zeros((2, len(weight), 3, 8, 3), np.int8)  # (output columns, O, rows, pixels, colors)
        packed_weight[0, :, :, 3:6] = packed_weight[1, :, :, 5:8] = weights.weight.transpose(0, 2, 3, 1)
        packed_weights = QuantizedWeights(
            packed_weight.reshape(-1, 3, 2, channel_count).transpose(0, 3, 1, 2),  # (2 * O, 12, 3, 2)
            np.tile(weights.scales, 2),
            np.tile(weights.bias, 2),
        )
        column_pairs = self._add_qlinear_conv(source, packed_weights, destination, strides=[2, 1], pads=[1, 1, 0, 0])
        self._add_node("Reshape", column_pairs, np.array([0, 0, -1, len(weight)]), output=destination.name)

    def _add_weighted_pooling(self, source: QuantizedTensor, window: np.ndarray, output: str) -> None:
        """Add the spatial mean (N, C) of `source` times `window` (H, W), as a float matrix product."""
        values = self._add_node("Cast", source.name, to=TensorProto.FLOAT)
        positions = self._add_node("Reshape", values, np.array([0, window.size, -1]))  # (N, H * W, C)
        means = self._add_node("MatMul", (window.ravel() / window.size).astype(np.float32), positions)
        self._add_node("Mul", means, (source.scale * source.channel_scales).astype(np.float32), output=output)

    def _add_projection(self, node: onnx.NodeProto) -> None:
        """Add the MatMul `node` with dynamic quantization. Each row has its own scale, so batching changes nothing."""
        features, weight = node.input[0], self._plan.weights[node.input[1]]
        scales = np.maximum(np.abs(weight).max(axis=0) / MAX_WEIGHT, 1e-12)
        row_peaks = self._add_node("Max", self._add_node("ReduceMax", features, axes=[1]), np.float32(1e-6))
        normalized = self._add_node("Div", features, row_peaks)
        quantized = self._add_node("QuantizeLinear", normalized, np.float32(1 / 255), np.uint8(0))
        integer_sums = self._add_node("MatMulInteger", quantized, (weight / scales).round().astype(np.int8))
        sums = self._add_node("Cast", integer_sums, to=TensorProto.FLOAT)
        scaled_sums = self._add_node("Mul", sums, (scales / 255).astype(np.float32))
        self._add_node("Mul", scaled_sums, row_peaks, output=node.output[0])

    def _add_qlinear_conv(
        self,
        source: QuantizedTensor,
        weights: QuantizedWeights,
        destination: QuantizedTensor,
        output: str = "",
        **attributes: Any,
    ) -> str:
        inputs = [*source.get_qlinear_inputs(), weights.weight, weights.scales, np.int8(0)]
        inputs += [destination.scale, destination.zero_point, weights.bias]
        attributes |= {"domain": _CONTRIB_DOMAIN, "channels_last": 1}
        return self._add_node("QLinearConv", *inputs, output=output, **attributes)

    def _add_node(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Append a node and return its output name. An input that is not a tensor name becomes a constant."""
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, input_names, [output or next(self._unique_names)], **attributes))
        return self.nodes[-1].output[0]

    def _add_qdq_constants(self, tensor: QuantizedTensor) -> tuple[str, str]:
        scale_name = self._add_constant(tensor.scale, f"{tensor.name}/scale")
        return scale_name, self._add_constant(tensor.zero_point, f"{tensor.name}/zero_point")

    def _add_constant(self, values: Any, name: str = "") -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name or next(self._unique_names)))
        return self._graph.initializer[-1].name
