"""Seeded random convolutional graphs: a backbone, a feature pyramid and several outputs."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CHANNEL_MEANS = np.array([104, 116, 124], np.float32).reshape(3, 1, 1)


class RandomNetwork:
    """`model` is the graph. Its input, `image`, is uint8 NHWC or float NCHW, with a static or a dynamic size."""

    def __init__(self, seed):
        self._rng = rng = np.random.default_rng(seed)
        self._nodes, self._initializers, self._channel_counts = [], [], {}
        self.is_uint8, self.is_dynamic = rng.random() < 0.7, rng.random() < 0.4
        self.size = tuple(int(length) for length in rng.choice([24, 27, 30, 32, 40, 48], 2))
        height, width = ("height", "width") if self.is_dynamic else self.size
        if self.is_uint8:
            image = helper.make_tensor_value_info("image", TensorProto.UINT8, ["batch", height, width, 3])
            pixels = self._add_node("Cast", "image", to=TensorProto.FLOAT)
            features = self._add_node("Sub", self._add_node("Transpose", pixels, perm=[0, 3, 1, 2]), CHANNEL_MEANS)
        else:
            image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, height, width])
            features = "image"
        self._channel_counts[features] = 3

        kernel_size, stride = [(3, 2), (3, 2), (3, 1), (5, 2), (1, 1)][rng.integers(5)]
        fine = self._add_stage(self._add_convolution(features, 16, kernel_size, stride, gain=1 / 60))
        coarse = self._add_stage(self._add_convolution(fine, 24, 3, stride=2))
        fine_lateral, coarse_lateral = self._add_convolution(fine, 8, 1), self._add_convolution(coarse, 8, 1)
        mode = str(rng.choice(["nearest", "linear"]))
        upsampled = self._add_node("Resize", coarse_lateral, "", "", self._add_node("Shape", fine_lateral), mode=mode)
        if rng.random() < 0.5:
            merged = self._add_node("Add", fine_lateral, upsampled)
        else:
            merged = self._add_node("Concat", fine_lateral, upsampled, axis=1)
            self._channel_counts[merged] = 16
        pyramid = self._add_activation(self._add_convolution(merged, 12, 3))
        output_names = [self._add_convolution(pyramid, 5, 1), pyramid, coarse, fine_lateral]

        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in output_names]
        graph = helper.make_graph(self._nodes, "random", [image], outputs, self._initializers)
        self.model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])

    def generate_images(self, image_count):
        """Return a batch of inputs. Each call chooses another size if the graph's size is dynamic."""
        size = self._rng.integers(20, 40, 2) if self.is_dynamic else self.size
        images = self._rng.integers(256, size=(image_count, *size, 3), dtype=np.uint8)
        return images if self.is_uint8 else np.ascontiguousarray(images.transpose(0, 3, 1, 2) - CHANNEL_MEANS)

    def _add_stage(self, features):
        features = self._add_activation(features)
        channel_count = self._channel_counts[features]
        for block in self._rng.choice(["residual", "grouped", "dilated", "gate", "pool", "fork"], 2):
            if block == "residual":
                expanded = self._add_convolution(features, 2 * channel_count, 3, group_count=channel_count)
                projected = self._add_convolution(self._add_activation(expanded), channel_count, 1)
                features = self._add_node("Add", projected, features)
            elif block == "grouped":
                group_count = int(self._rng.choice([2, 4, channel_count]))
                features = self._add_convolution(features, channel_count, 3, group_count=group_count)
            elif block == "dilated":
                features = self._add_activation(self._add_convolution(features, channel_count, 3, dilation=2))
            elif block == "gate":  # squeeze-and-excitation
                logits = self._add_convolution(self._add_node("GlobalAveragePool", features), channel_count, 1)
                features = self._add_node("Mul", features, self._add_node("Sigmoid", logits))
            elif block == "pool":
                features = self._add_node("MaxPool", features, kernel_shape=[2, 2], pads=[0, 0, 1, 1])
            else:  # a Relu that cannot be fused, since its input has a second consumer
                linear = self._add_convolution(features, channel_count, 1)
                features = self._add_node("Add", linear, self._add_node("Relu", linear))
        return self._add_activation(features)

    def _add_activation(self, features):
        operator = str(self._rng.choice(["Relu", "Relu", "Relu", "HardSwish", "LeakyRelu", "Clip"]))
        bounds = [np.float32(0), np.float32(6)] if operator == "Clip" else []
        return self._add_node(operator, features, *bounds)

    def _add_convolution(self, features, channel_count, kernel_size, stride=1, group_count=1, dilation=1, gain=1.0):
        shape = (channel_count, self._channel_counts[features] // group_count, kernel_size, kernel_size)
        filter_gains = gain * self._rng.uniform(0.3, 1.8, (channel_count, 1, 1, 1))
        weight = self._rng.normal(size=shape) * filter_gains / np.sqrt(np.prod(shape[1:]))
        weight[0] = 0  # a pruned filter
        parameters = [weight.astype(np.float32)]
        if self._rng.random() < 0.7:
            parameters.append(self._rng.normal(0, 0.2, channel_count).astype(np.float32))
        attributes = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [kernel_size // 2 * dilation] * 4}
        output = self._add_node("Conv", features, *parameters, group=group_count, **attributes)
        self._channel_counts[output] = channel_count
        return output

    def _add_node(self, operator, *inputs, **attributes):
        input_names = []
        for value in inputs:
            if isinstance(value, str):
                input_names.append(value)
            else:
                input_names.append(f"constant_{len(self._initializers)}")
                self._initializers.append(numpy_helper.from_array(np.asarray(value), input_names[-1]))
        output = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, input_names, [output], **attributes))
        self._channel_counts[output] = self._channel_counts.get(input_names[0])
        return output


def parse_model(text, **weights):
    """Return the graph `text`, in ONNX text syntax at opset 17, with float32 initializers `weights`."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    for name, values in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
    return model
