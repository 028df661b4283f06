"""Graph analysis for the INT8 CPU quantizer: which nodes are quantized, and which patterns have a faster form."""

from collections import defaultdict

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from edgefsl.graph.inspection import get_attributes, get_input_names, get_opset_version, get_shape, infer_value_infos
from edgefsl.graph.tensors import ALIGNED_AXES, SIDE_ALIGNMENT

PACKED_PIXEL_COUNT = 4  # adjacent pixels that the packed first layer reads as the channels of one position

_PACKED_ATTRIBUTES = {"auto_pad": b"NOTSET", "dilations": [1, 1], "pads": [1, 1, 1, 1], "strides": [2, 2]}
_MAX_PROJECTION_OPSET = 17  # from opset 18, the `axes` of ReduceMax is an input

# An operator's output is non-negative: always; if its first input is; if all of its inputs are.
_NON_NEGATIVE_OPERATORS = frozenset("Abs Exp HardSigmoid ReduceL2 Relu Sigmoid Softmax".split())
_UNARY_SIGN_PRESERVING_OPERATORS = frozenset("AveragePool Flatten GlobalAveragePool MaxPool Pow Reshape".split())
_VARIADIC_SIGN_PRESERVING_OPERATORS = frozenset("Add Clip Concat Div Mul".split())


class QuantizationPlan:
    """The structure of an FP32 model, as far as quantization depends on it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.weights = {
            tensor.name: numpy_helper.to_array(tensor).astype(np.float64)
            for tensor in graph.initializer
            if tensor.data_type == TensorProto.FLOAT
        }
        self._opset_version = get_opset_version(model) or 0
        self._value_infos = infer_value_infos(model)
        self._output_names = {output.name for output in graph.output}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.non_negative_names = {name for name, values in self.weights.items() if (values >= 0).all()}
        for node in graph.node:
            for name in get_input_names(node):
                self._consumers[name].append(node)
            if self._has_non_negative_output(node):
                self.non_negative_names.add(node.output[0])

        # The quantized Conv and Add nodes in graph order, by output name. A fused Relu supplies the name.
        self.layers: dict[str, onnx.NodeProto] = {}
        # The tensors with a uint8 form, in graph order: those outputs, and the float inputs of those convolutions.
        self.tensor_names: list[str] = []
        self._select_layers(graph)

    def find_packed_input(self, convolution: onnx.NodeProto) -> tuple[str, np.ndarray] | None:
        """Return the uint8 image's name and its channel means (3,), if `convolution` qualifies for pixel packing.

        The pattern is Cast, Transpose, Sub and a 3 × 3 convolution at stride 2. The image needs an even height
        and a width divisible by 4: as static sizes, or as ALIGNED_AXES.
        """
        subtract = self._get_producer(convolution.input[0], "Sub")
        transpose = subtract and self._get_producer(subtract.input[0], "Transpose")
        cast = transpose and self._get_producer(transpose.input[0], "Cast")
        if not (subtract and transpose and cast) or get_attributes(transpose).get("perm") != [0, 3, 1, 2]:
            return None
        image, means = self._value_infos.get(cast.input[0]), self.weights.get(subtract.input[1])
        if image is None or image.type.tensor_type.elem_type != TensorProto.UINT8 or len(get_shape(image)) != 4:
            return None
        if means is None or means.shape[-3:] != (3, 1, 1) or means.size != 3 or means.min() < 0 or means.max() > 255:
            return None
        height, width, channel_count = get_shape(image)[1:]
        if tuple(axis.dim_param for axis in image.type.tensor_type.shape.dim[1:3]) == ALIGNED_AXES:
            height = width = SIDE_ALIGNMENT
        attributes = {"auto_pad": b"NOTSET", "dilations": [1, 1]} | get_attributes(convolution)
        is_supported = (
            channel_count == 3
            and height is not None
            and height % 2 == 0
            and width is not None
            and width % PACKED_PIXEL_COUNT == 0
            and self.weights[convolution.input[1]].shape[1:] == (3, 3, 3)
            and all(attributes.get(name) == value for name, value in _PACKED_ATTRIBUTES.items())
        )
        return (image.name, means.ravel()) if is_supported else None

    def find_weighted_pooling(self, node: onnx.NodeProto) -> tuple[str, np.ndarray] | None:
        """Return the feature map's name and the window (H, W), if `node` is the pooling in the following pattern.

        A quantized Relu output is multiplied by a constant window, averaged by GlobalAveragePool, and flattened.
        """
        if node.op_type != "GlobalAveragePool":
            return None
        multiply, flatten = self._get_producer(node.input[0], "Mul"), self._get_sole_consumer(node.output[0], "Flatten")
        if not (multiply and flatten) or get_attributes(flatten).get("axis", 1) != 1:
            return None
        feature_map, window = multiply.input[0], self.weights.get(multiply.input[1])
        if window is None or feature_map not in self.layers or feature_map not in self.non_negative_names:
            return None
        return (
            (feature_map, window) if window.ndim == 2 and self._get_shape(feature_map)[2:] == [*window.shape] else None
        )

    def is_projection(self, node: onnx.NodeProto) -> bool:
        """Return whether `node` multiplies non-negative features (N, D) by a constant matrix."""
        return (
            node.op_type == "MatMul"
            and self._opset_version <= _MAX_PROJECTION_OPSET
            and node.input[0] in self.non_negative_names
            and len(self._get_shape(node.input[0])) == 2
            and np.ndim(self.weights.get(node.input[1], 0)) == 2
        )

    def _select_layers(self, graph: onnx.GraphProto) -> None:
        hidden_names: set[str] = set()  # the tensors that some convolution depends on
        for node in reversed(graph.node):
            if node.op_type == "Conv" or hidden_names.intersection(node.output):
                hidden_names.update(get_input_names(node))

        channel_counts: dict[str, int] = {}
        for node in graph.node:
            relu = self._get_sole_consumer(node.output[0], "Relu")
            name = (relu or node).output[0]
            # A final convolution without a Relu predicts logits or coordinates. It stays in float, so none saturates.
            if self._is_2d_convolution(node) and (relu or name in hidden_names):
                if node.input[0] not in self.tensor_names and not self.find_packed_input(node):
                    self.tensor_names.append(node.input[0])
                channel_counts[name] = len(self.weights[node.input[1]])
            elif node.op_type == "Add" and channel_counts.get(node.input[0], -1) == channel_counts.get(node.input[1]):
                channel_counts[name] = channel_counts[node.input[0]]
            else:
                continue
            self.layers[name] = node
            self.tensor_names.append(name)

    def _is_2d_convolution(self, node: onnx.NodeProto) -> bool:
        has_constant_parameters = all(name in self.weights for name in node.input[1:] if name)
        return node.op_type == "Conv" and has_constant_parameters and self.weights[node.input[1]].ndim == 4

    def _has_non_negative_output(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Resize":  # cubic interpolation overshoots
            return node.input[0] in self.non_negative_names and get_attributes(node).get("mode") != b"cubic"
        if node.op_type in _UNARY_SIGN_PRESERVING_OPERATORS:
            return node.input[0] in self.non_negative_names
        if node.op_type in _VARIADIC_SIGN_PRESERVING_OPERATORS:
            has_lower_bound = node.op_type == "Clip" and any(node.input[1:2])  # then only the bounds matter
            operands = node.input[1:] if has_lower_bound else node.input
            return all(name in self.non_negative_names for name in operands if name)
        return node.op_type in _NON_NEGATIVE_OPERATORS

    def _get_shape(self, name: str) -> list[int | None]:
        return get_shape(self._value_infos[name]) if name in self._value_infos else []

    def _get_producer(self, name: str, operator: str) -> onnx.NodeProto | None:
        producer = self._producers.get(name)
        return producer if producer and producer.op_type == operator else None

    def _get_sole_consumer(self, name: str, operator: str) -> onnx.NodeProto | None:
        consumers = self._consumers[name]
        is_sole = len(consumers) == 1 and name not in self._output_names
        return consumers[0] if is_sole and consumers[0].op_type == operator else None
