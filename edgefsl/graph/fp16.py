"""Mixed-precision conversion, stored in the graph as Cast nodes: TensorRT 11 has no FP16 builder flag.

Convolutions and linear layers run in FP16, as do the elementwise and shape operators that follow them. Reductions,
powers, divisions and softmax stay in FP32, since they can overflow. Graph inputs and outputs keep their types.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgefsl.errors import ModelError
from edgefsl.graph.editing import (
    copy_model,
    make_float_value_infos,
    remove_unused_nodes,
    replace_repeated_field,
    sort_topologically,
)
from edgefsl.graph.inspection import WEIGHTED_OPERATORS, get_input_names, infer_value_infos

# These run in FP16 if any of their inputs is FP16.
_PROPAGATING_OPERATORS = frozenset(
    "Add AveragePool BatchNormalization Clip Concat Erf Flatten HardSigmoid HardSwish LeakyRelu MaxPool Mul Relu "
    "Reshape Sigmoid Slice Split Squeeze Sub Tanh Transpose Unsqueeze".split()
)
_FP16_MAX = float(np.finfo(np.float16).max)


def convert_to_fp16(fp32_model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a mixed-precision copy of `fp32_model`. Initializers keep their names, so an adapter can replace them.

    ONNX Runtime's converter receives the FP16 nodes alone, as a graph of their own. Given the whole graph and a block
    list, it would also cast the tensors between two FP32 nodes to FP16 and back, and those are the ones that overflow.
    """
    from onnxruntime.transformers.float16 import convert_float_to_float16  # must follow the import of graph.ort

    model = copy_model(fp32_model)
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    float_names = weights.keys() | {
        name
        for name, value in infer_value_infos(model).items()
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    fp16_nodes, fp32_nodes = _partition_nodes(graph, weights, float_names)
    if not fp16_nodes:
        raise ModelError("expected a convolution or linear layer that can run in FP16, found none. Use FP32.")

    read_in_fp16 = {name for node in fp16_nodes for name in node.input} & float_names
    written_in_fp16 = {name for node in fp16_nodes for name in node.output} & float_names
    read_in_fp32 = {name for node in fp32_nodes for name in get_input_names(node)}
    fp16_weight_names = (read_in_fp16 & weights.keys()) - read_in_fp32  # a shared weight stays FP32, behind a Cast
    subgraph = helper.make_graph(
        fp16_nodes,
        "fp16",
        inputs=make_float_value_infos(sorted(read_in_fp16 - written_in_fp16 - fp16_weight_names)),
        outputs=make_float_value_infos(sorted(written_in_fp16 & read_in_fp32)),
        initializer=[weights[name] for name in sorted(fp16_weight_names)],
    )
    submodel = helper.make_model(subgraph, opset_imports=model.opset_import)
    converted = convert_float_to_float16(submodel, keep_io_types=True, disable_shape_infer=True, op_block_list=[]).graph

    for tensor in converted.initializer:
        weights[tensor.name].CopyFrom(tensor)
    replace_repeated_field(graph.node, sort_topologically([*fp32_nodes, *converted.node]))
    replace_repeated_field(graph.value_info, [])
    remove_unused_nodes(model)
    return model


def _partition_nodes(
    graph: onnx.GraphProto, weights: dict[str, TensorProto], float_names: set[str]
) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Return the nodes of `graph` that run in FP16, and those that stay in FP32."""
    overflowing_weights = {
        name for name, tensor in weights.items() if np.abs(numpy_helper.to_array(tensor)).max(initial=0) > _FP16_MAX
    }
    output_names = {output.name for output in graph.output}
    fp16_names: set[str] = set()
    fp16_nodes, fp32_nodes = [], []
    for node in graph.node:
        is_weighted = node.op_type in WEIGHTED_OPERATORS and node.input[1] in weights
        is_propagating = node.op_type in _PROPAGATING_OPERATORS and not fp16_names.isdisjoint(node.input)
        can_overflow = _is_square(node) or not overflowing_weights.isdisjoint(node.input)
        if (is_weighted or is_propagating) and not can_overflow and output_names.isdisjoint(node.output):
            fp16_names.update(float_names.intersection(node.output))
            fp16_nodes.append(node)
        else:
            fp32_nodes.append(node)
    return fp16_nodes, fp32_nodes


def _is_square(node: onnx.NodeProto) -> bool:
    return node.op_type == "Mul" and node.input[0] == node.input[1]
