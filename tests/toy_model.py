"""A minimal model directory: the embedding is the flattened 8 x 8 image."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from edgefsl.models.directory import write_model_directory
from edgefsl.models.manifest import ModelMetadata


def write_toy_model(directory, scale=1 / 255):
    nodes = [
        helper.make_node("Cast", ["image"], ["float"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["float"], ["flat"]),
        helper.make_node("Mul", ["flat", "scale"], ["embedding"]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, ["batch", 8, 8, 3])
    embedding = helper.make_tensor_value_info("embedding", TensorProto.FLOAT, ["batch", 192])
    graph = helper.make_graph(nodes, "toy", [image], [embedding], [numpy_helper.from_array(np.float32(scale), "scale")])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    write_model_directory(
        directory, model.SerializeToString(), ModelMetadata(name="toy", input_size=8, centre=[0.5] * 192)
    )
    return directory
