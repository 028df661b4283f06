import numpy as np
import onnx
import pytest
from engines.networks import build_network
from onnx import helper, numpy_helper

from edgefsl.errors import ModelError
from edgefsl.graph.editing import copy_model
from edgefsl.graph.fp16 import convert_to_fp16
from edgefsl.graph.lint import check_graph, find_tensorrt_incompatibilities
from edgefsl.quantization.qdq import insert_qdq_nodes


@pytest.fixture(scope="module")
def int8_model():
    return insert_qdq_nodes(build_network(), {"first": 128, "second": 4})


def find_producer(model, name):
    return next(node for node in model.graph.node if node.output[0] == name)


def find_first_node(model, operator):
    return next(node for node in model.graph.node if node.op_type == operator)


def set_initializer(model, name, values):
    initializer = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    initializer.CopyFrom(numpy_helper.from_array(values, name))


def set_input_zero_point(model, zero_point):
    set_initializer(model, find_producer(model, find_producer(model, "second").input[0]).input[2], zero_point)


def set_wrong_weight_axis(model):
    dequantize = find_producer(model, find_producer(model, "second").input[1])
    for node in (dequantize, find_producer(model, dequantize.input[0])):
        node.attribute[0].i = 1


def add_int32_bias(model):
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(16, np.int32), "bias"))
    model.graph.initializer.append(numpy_helper.from_array(np.ones((), np.float32), "bias_scale"))
    model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["bias", "bias_scale"], ["float_bias"]))
    find_producer(model, "first").input.append("float_bias")


def add_antialiased_resize(model):
    node = find_first_node(model, "Relu")
    node.op_type = "Resize"
    node.attribute.append(helper.make_attribute("antialias", 1))


def set_fp16_mean(model):
    set_initializer(model, find_first_node(model, "Sub").input[1], np.array(128, np.float16))


MUTATIONS_BY_MESSAGE = {
    "opset is 18": lambda model: setattr(model.opset_import[0], "version", 18),
    "IR version is 10": lambda model: setattr(model, "ir_version", 10),
    "domain com.microsoft": lambda model: setattr(find_first_node(model, "Relu"), "domain", "com.microsoft"),
    "QOperator": lambda model: setattr(find_first_node(model, "Conv"), "op_type", "ConvInteger"),
    "data-dependent": lambda model: setattr(find_first_node(model, "Relu"), "op_type", "NonZero"),
    "reads uint8": lambda model: find_first_node(model, "Transpose").input.__setitem__(0, "image"),
    "not valid ONNX": set_fp16_mean,
    "zero point other than 0": lambda model: set_input_zero_point(model, np.array(3, np.int8)),
    "is unsigned": lambda model: set_input_zero_point(model, np.array(0, np.uint8)),
    "INT32 bias": add_int32_bias,
    "scales along axis 1": set_wrong_weight_axis,
    "is antialiased": add_antialiased_resize,
}


def test_valid_graphs_pass(int8_model):
    for model in (build_network(), build_network(attending=True), convert_to_fp16(build_network()), int8_model):
        assert list(find_tensorrt_incompatibilities(model)) == []


@pytest.mark.parametrize("message", MUTATIONS_BY_MESSAGE)
def test_incompatibility_is_reported(int8_model, message):
    model = copy_model(int8_model)
    MUTATIONS_BY_MESSAGE[message](model)
    with pytest.raises(ModelError, match=message):
        check_graph(model)


def test_profile_can_require_an_older_opset():
    assert "its opset is 17" in next(find_tensorrt_incompatibilities(build_network(), opset=16))
    converted = onnx.version_converter.convert_version(build_network(), 16)
    assert not list(find_tensorrt_incompatibilities(converted, opset=16))
