"""Reading and inspecting ONNX graphs."""

from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from edgefsl.errors import ModelError
from edgefsl.graph.tensors import Precision

IR_VERSION = 8
STANDARD_DOMAINS = ("", "ai.onnx")
WEIGHTED_OPERATORS = frozenset({"Conv", "Gemm", "MatMul"})  # input 1 is the weight


def read_graph(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model)
    except OSError:
        raise
    except Exception as error:  # protobuf's and the checker's exceptions have no narrower base class
        raise ModelError(f"{path} is corrupt, or is not an ONNX file ({str(error).splitlines()[0]}).") from None
    return model


def get_precision(model: onnx.ModelProto) -> Precision:
    if any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        return "int8"
    has_fp16_weights = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    return "fp16" if has_fp16_weights else "fp32"


def get_opset_version(model: onnx.ModelProto) -> int | None:
    """Return the version of the standard operator set, or None if `model` does not import it."""
    return max((opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS), default=None)


def get_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    """Return the dimensions of `value`, with None for a dynamic one."""
    return [axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim]


def get_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the graph inputs without the initializers, which older exporters also list as inputs."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in initializer_names]


def infer_value_infos(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Return the type and shape of each input, output and intermediate tensor that ONNX can infer, by name."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    return {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}


def get_input_names(node: onnx.NodeProto) -> list[str]:
    """Return the tensor names that `node` reads, including those read in its subgraphs (If, Loop, Scan)."""
    subgraph_nodes = [subgraph_node for attribute in node.attribute for subgraph_node in attribute.g.node]
    return [*node.input, *(name for subgraph_node in subgraph_nodes for name in get_input_names(subgraph_node))]


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_channel_axis(layer: onnx.NodeProto, rank: int) -> int:
    """Return the output-channel axis of the weight of `layer`, which has `rank` dimensions."""
    if layer.op_type == "Conv" or get_attributes(layer).get("transB"):
        return 0
    return 1 if layer.op_type == "ConvTranspose" else rank - 1
