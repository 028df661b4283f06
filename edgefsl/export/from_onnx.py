"""Wrap a user's ONNX embedding network in the input and output tensors of a model directory."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.errors import InputError
from edgefsl.export.pipeline import VERIFICATION_IMAGE_COUNT, ExportGraph, convert_opset
from edgefsl.graph.editing import remove_unused_nodes, replace_repeated_field
from edgefsl.graph.inspection import get_inputs, get_shape, read_graph
from edgefsl.graph.lint import MAX_OPSET
from edgefsl.graph.splicing import add_normalized_embedding_output, insert_nodes
from edgefsl.graph.tensors import INPUT_NAME, OUTPUT_NAME
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.matchers.support import l2_normalize

_PREFIX = "network/"
_NORMALIZATION = """
    floats = Cast <to = 1> (image)
    reordered = Gather <axis = 3> (floats, channel_order)
    centered = Sub(reordered, mean)
    scaled = Div(centered, std)
    normalized = Transpose <perm = {axes}> (scaled)
"""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OnnxInputSpec:
    """The preprocessing that an ONNX graph does not declare. A float input is (pixel / 255 - mean) / std."""

    size: int | None = None
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    bgr: bool = False
    output: str | None = None  # the name of the embedding tensor


def wrap_onnx_model(path: Path, spec: OnnxInputSpec) -> ExportGraph:
    original = read_graph(path)
    image_input, is_channels_first, size = _find_image_input(original, path, spec.size)
    output_name = _select_output_name(original, path, spec.output)
    if not np.isfinite([*spec.mean, *spec.std]).all() or min(spec.std) <= 0:
        raise InputError(f"expected a finite --mean and a finite --std above 0, got {spec.mean} and {spec.std}.")

    images, input_name = generate_synthetic_images(VERIFICATION_IMAGE_COUNT, size), _PREFIX + image_input.name
    model = onnx.compose.add_prefix(convert_opset(original, MAX_OPSET), _PREFIX)
    if image_input.type.tensor_type.elem_type == TensorProto.UINT8:
        log.info("The network's input is uint8, so it receives BGR pixels without normalization.")
        original_inputs = images
        for node in model.graph.node:
            replace_repeated_field(node.input, (INPUT_NAME if name == input_name else name for name in node.input))
    else:
        log.info("The network receives %s, with mean %s and std %s.", "BGR" if spec.bgr else "RGB", spec.mean, spec.std)
        channel_order = np.array([0, 1, 2] if spec.bgr else [2, 1, 0])
        axes = [0, 3, 1, 2] if is_channels_first else [0, 1, 2, 3]
        original_inputs = ((images[..., channel_order] / 255 - spec.mean) / spec.std).transpose(axes).astype(np.float32)
        constants = {
            "channel_order": channel_order,
            "mean": 255.0 * np.array(spec.mean),
            "std": 255.0 * np.array(spec.std),
        }
        text = _NORMALIZATION.format(axes=axes)
        insert_nodes(model, "normalize", text, constants, front=True, image=INPUT_NAME, normalized=input_name)
    replace_repeated_field(
        model.graph.input, [helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, ["batch", size, size, 3])]
    )
    replace_repeated_field(model.graph.value_info, [])  # they may declare a batch size of 1
    add_normalized_embedding_output(model, _PREFIX + output_name)
    remove_unused_nodes(model)

    engine = OnnxEngine(original.SerializeToString())
    outputs = [engine.run({image_input.name: pixels[None]})[output_name].ravel() for pixels in original_inputs]
    return ExportGraph(
        graph=model,
        fields={"name": path.stem, "input_size": size},
        inputs={INPUT_NAME: images},
        expected={OUTPUT_NAME: l2_normalize(np.array(outputs))},
        reference_name=f"{path.name}, run on one image at a time",
    )


def _select_output_name(model: onnx.ModelProto, path: Path, requested_name: str | None) -> str:
    names = [tensor.name for tensor in model.graph.output]
    if requested_name is None and len(names) == 1:
        return names[0]
    if requested_name is None or requested_name not in names:
        raise InputError(f"{path} has the outputs {', '.join(names)}. Select the embedding with --output.")
    return requested_name


def _find_image_input(model: onnx.ModelProto, path: Path, size: int | None) -> tuple[onnx.ValueInfoProto, bool, int]:
    """Return the only input, whether its layout is NCHW, and its size in pixels."""
    inputs = get_inputs(model)
    shape, dtype = (get_shape(inputs[0]), inputs[0].type.tensor_type.elem_type) if len(inputs) == 1 else ([], 0)
    is_channels_first = shape[1:2] == [3] and dtype == TensorProto.FLOAT
    is_channels_last = shape[3:] == [3] and dtype in (TensorProto.FLOAT, TensorProto.UINT8)
    if len(shape) != 4 or shape[0] not in (None, 1) or not (is_channels_first or is_channels_last):
        actual = "; ".join(map(helper.printable_value_info, inputs))
        raise InputError(
            f"{path}: expected one batch of color images as input, got {actual}. Supported are float32 "
            "(batch, 3, size, size), and float32 or uint8 (batch, size, size, 3)."
        )
    sizes = {length for length in (*(shape[2:] if is_channels_first else shape[1:3]), size) if length}
    if len(sizes) != 1:
        advice = "Its images must be square, and --size must agree." if sizes else "Set its size with --size."
        raise InputError(f"{path} has an input of shape {shape}. {advice}")
    return inputs[0], is_channels_first, sizes.pop()
