"""Editing and simplifying ONNX graphs."""

import tempfile
from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgefsl.errors import ModelError
from edgefsl.graph.inspection import get_input_names
from edgefsl.graph.ort import onnxruntime


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    model_copy = onnx.ModelProto()
    model_copy.CopyFrom(model)
    return model_copy


def replace_repeated_field(field: object, items: Iterable[object]) -> None:
    """Replace the contents of the protobuf repeated `field`. `items` may iterate over `field` itself."""
    new_items = list(items)
    del field[:]  # type: ignore[attr-defined]
    field.extend(new_items)  # type: ignore[attr-defined]


def make_float_value_infos(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    """Declare each of `names` as a float32 tensor of unknown shape."""
    return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]


def serialize_with_outputs(model: onnx.ModelProto, output_names: Iterable[str]) -> bytes:
    """Serialize a copy of `model` whose outputs are the float32 tensors `output_names`."""
    model = copy_model(model)
    replace_repeated_field(model.graph.output, make_float_value_infos(output_names))
    return model.SerializeToString()


def simplify_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` after constant folding and BatchNorm fusion, using standard operators only."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "model.onnx"))
        try:
            onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            raise ModelError(f"ONNX Runtime cannot load the model: {error}") from None
        simplified = onnx.load(options.optimized_model_filepath)
    replace_repeated_field(simplified.opset_import, model.opset_import)  # ONNX Runtime adds every registered domain
    replace_repeated_field(simplified.graph.value_info, [])
    simplified.ir_version = model.ir_version
    return simplified


def replace_weights(graph: bytes, weights: Mapping[str, np.ndarray]) -> bytes:
    """Return `graph` with the initializers named in `weights` replaced. Each keeps its data type."""
    model = onnx.load_from_string(graph)
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            values = weights[initializer.name].astype(helper.tensor_dtype_to_np_dtype(initializer.data_type))
            initializer.CopyFrom(numpy_helper.from_array(values, initializer.name))
    return model.SerializeToString()


def remove_unused_nodes(model: onnx.ModelProto) -> None:
    """Remove the nodes and initializers that no graph output depends on."""
    graph, used_nodes = model.graph, []
    used_names = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if used_names.intersection(node.output):
            used_names.update(get_input_names(node))
            used_nodes.append(node)
    replace_repeated_field(graph.node, reversed(used_nodes))
    replace_repeated_field(graph.initializer, (tensor for tensor in graph.initializer if tensor.name in used_names))


def sort_topologically(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Return `nodes` in a deterministic order in which every producer precedes its consumers."""
    producer_indices = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    dependencies = {
        index: [producer_indices[name] for name in get_input_names(node) if name in producer_indices]
        for index, node in enumerate(nodes)
    }
    return [nodes[index] for index in TopologicalSorter(dependencies).static_order()]
