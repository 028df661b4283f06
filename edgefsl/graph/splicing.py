"""Prepending and appending nodes, written in ONNX text syntax, to a graph."""

from collections.abc import Mapping

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from edgefsl.graph.editing import replace_repeated_field
from edgefsl.graph.tensors import OUTPUT_NAME

# Dividing by the maximum magnitude first keeps the squares in FP16 range: TensorRT 8 may choose FP16 for these nodes.
_L2_NORMALIZATION = """
    magnitudes = Abs(vectors)
    max_magnitude = ReduceMax <axes = [1]> (magnitudes)
    divisor = Max(max_magnitude, epsilon)
    scaled = Div(vectors, divisor)
    norm = ReduceL2 <axes = [1]> (scaled)
    clamped_norm = Max(norm, epsilon)
    normalized = Div(scaled, clamped_norm)
"""


def insert_nodes(
    model: onnx.ModelProto,
    scope: str,
    text: str,
    constants: Mapping[str, ArrayLike],
    front: bool = False,
    **name_map: str,
) -> None:
    """Append the nodes in `text` to `model`, or prepend them if `front`, and add `constants` as initializers.

    `name_map` maps tensor names in `text` to names in the graph. Every other name gets the prefix `scope/`.
    """

    def qualify_name(name: str) -> str:
        return name_map.get(name, f"{scope}/{name}")

    nodes = list(onnx.parser.parse_graph(f"part () => () {{ {text} }}").node)
    for node in nodes:
        node.name = f"{scope}/{node.output[0]}"
        replace_repeated_field(node.input, map(qualify_name, node.input))
        replace_repeated_field(node.output, map(qualify_name, node.output))
    replace_repeated_field(model.graph.node, [*nodes, *model.graph.node] if front else [*model.graph.node, *nodes])
    for name, values in constants.items():
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(array, qualify_name(name)))


def add_l2_normalization(model: onnx.ModelProto, input_name: str, output_name: str) -> None:
    """Append nodes that L2-normalize the rows of the tensor `input_name` (N, D) into `output_name`."""
    insert_nodes(model, output_name, _L2_NORMALIZATION, {"epsilon": 1e-7}, vectors=input_name, normalized=output_name)


def add_normalized_embedding_output(model: onnx.ModelProto, features: str) -> None:
    """Replace the graph outputs with one embedding: the tensor `features`, flattened and L2-normalized."""
    insert_nodes(model, "features", "flat = Flatten(features)", {}, features=features)
    add_l2_normalization(model, "features/flat", OUTPUT_NAME)
    replace_repeated_field(
        model.graph.output, [helper.make_tensor_value_info(OUTPUT_NAME, onnx.TensorProto.FLOAT, ["batch", None])]
    )
