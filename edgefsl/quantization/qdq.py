"""Q/DQ insertion in the form that TensorRT supports: signed, symmetric, per-channel weight scales, float biases."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from edgefsl.graph.editing import copy_model, make_float_value_infos, replace_repeated_field, sort_topologically
from edgefsl.graph.inspection import WEIGHTED_OPERATORS, get_attributes

_QUANTIZER_OPTIONS = {
    "ActivationSymmetric": True,
    "AddQDQPairToWeight": True,  # weights stay float under their names, so an adapter can replace them
    "OpTypesToExcludeOutputQuantization": sorted(WEIGHTED_OPERATORS),
    "QDQOpTypePerChannelSupportToAxis": {"MatMul": -1},  # the default, 1, is wrong for a batched weight
}


def find_quantizable_layers(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """Return the convolutions and linear layers by output name, since node names are optional."""
    weight_ranks = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    return {
        node.output[0]: node
        for node in model.graph.node
        if node.op_type in WEIGHTED_OPERATORS and weight_ranks.get(node.input[1], 0) >= 2
    }


def insert_qdq_nodes(fp32_model: onnx.ModelProto, ranges: Mapping[str, float]) -> onnx.ModelProto:
    """Return a copy of `fp32_model` with Q/DQ pairs on the input and the weight of each layer in `ranges`.

    `ranges` maps a layer's output name to the maximum magnitude of its input.
    """
    model = copy_model(fp32_model)
    graph = model.graph
    layers = {name: node for name, node in find_quantizable_layers(model).items() if name in ranges}
    quantized_graph = _quantize_layers(model, layers, ranges)

    qdq_nodes = []
    for node in quantized_graph.node:
        if node.op_type in WEIGHTED_OPERATORS:
            layers[node.name].input[:2] = node.input
        else:
            qdq_nodes.append(node)
    existing_names = {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(tensor for tensor in quantized_graph.initializer if tensor.name not in existing_names)
    replace_repeated_field(graph.node, sort_topologically([*graph.node, *qdq_nodes]))
    return model


def _quantize_layers(
    model: onnx.ModelProto, layers: Mapping[str, onnx.NodeProto], ranges: Mapping[str, float]
) -> onnx.GraphProto:
    """Run ONNX Runtime's quantizer on a graph of `layers` alone, without biases. Nodes are named by their keys.

    Given the whole graph, it would also feed the quantized input of a layer to every float node that shares it.
    """
    from onnxruntime.quantization import QDQQuantizer, QuantType  # must follow the import of graph.ort
    from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData

    input_ranges = {
        node.input[0]: (np.array(-ranges[name], np.float32), np.array(ranges[name], np.float32))
        for name, node in layers.items()
    }
    weight_names = {node.input[1] for node in layers.values()}
    subgraph = helper.make_graph(
        [
            helper.make_node(node.op_type, node.input[:2], [f"{name}/output"], name, **get_attributes(node))
            for name, node in layers.items()
        ],
        "int8",
        inputs=make_float_value_infos(input_ranges),
        outputs=make_float_value_infos(f"{name}/output" for name in layers),
        initializer=[tensor for tensor in model.graph.initializer if tensor.name in weight_names],
    )
    quantizer = QDQQuantizer(
        helper.make_model(subgraph, opset_imports=model.opset_import),
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, input_ranges),
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted(WEIGHTED_OPERATORS),
        extra_options=dict(_QUANTIZER_OPTIONS),
    )
    return quantizer.quantize_model().graph
