"""A frozen recognizer for DeepStream's nvinfer plugin: an ONNX file, its configuration and its label file.

nvinfer writes float32 pixels into the input tensor. Its default classifier parser treats every output tensor as one
attribute, reads it as float32, and reports the highest value that is strictly above `classifier-threshold`.
"""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.errors import InputError, ModelError
from edgefsl.export.freeze import FrozenRecognizer
from edgefsl.filesystem import write_atomically
from edgefsl.graph.editing import remove_unused_nodes, replace_repeated_field
from edgefsl.graph.lint import check_graph
from edgefsl.graph.splicing import insert_nodes
from edgefsl.graph.tensors import INPUT_NAME

FORMAT_VERSION = 1
MODEL_FILE, CONFIG_FILE, LABEL_FILE = "recognizer.onnx", "nvinfer.txt", "labels.txt"
SCORES_OUTPUT = "class_scores"
_NHWC_PIXELS = "deepstream/nhwc_pixels"
_NETWORK_MODES = {"fp32": 0, "fp16": 2}
_MAX_SCORE_ERROR = 0.01
# The label file has no escape syntax, so its delimiters become a fullwidth semicolon and a line feed symbol.
_DELIMITER_SUBSTITUTES = str.maketrans({";": "\uff1b", "\n": "\u240a"})

_ONE_HOT_SCORES = """
    label_column = Unsqueeze(label, class_axis)
    score_column = Unsqueeze(score, class_axis)
    is_label = Equal(label_column, class_indices)
    class_scores = Where(is_label, score_column, zero)
"""
_CONFIG_TEMPLATE = """\
# Paths are relative to this file.
[property]
gie-unique-id=1
onnx-file={model_file}
labelfile-path={label_file}
# The name under which nvinfer saves the engine that it builds. It encodes batch-size, gpu-id and network-mode.
model-engine-file={model_file}_b1_gpu0_{precision}.engine
gpu-id=0
batch-size=1
network-mode={network_mode}

# A classifier on full frames.
network-type=1
process-mode=1
# The graph applies the gallery's threshold, and outputs 0 for every class when the image is unknown.
classifier-threshold=0

# Planar BGR from 0 to 255, resized without padding. Normalization is inside the graph.
infer-dims=3;{size};{size}
network-input-order=0
model-color-format=1
net-scale-factor=1
maintain-aspect-ratio=0
# Supersampling on the GPU. The default filter is nearest-neighbor, which aliases fine texture.
scaling-compute-hw=1
scaling-filter=3
"""


def write_deepstream_directory(output_directory: Path, frozen: FrozenRecognizer, max_opset: int) -> None:
    """Write MODEL_FILE, LABEL_FILE and CONFIG_FILE, after checking the converted graph against `frozen`."""
    if frozen.precision not in _NETWORK_MODES:
        raise InputError(
            f"--deepstream expects an fp32 or fp16 model, and the gallery's model is {frozen.precision}. "
            "Switch the gallery to the model that it was calibrated from: edgefsl gallery set --model MODEL"
        )
    labels = format_labels(frozen.metadata["names"])
    graph = _convert_graph(frozen)
    check_graph(graph, max_opset)
    _verify_graph(graph, frozen)
    config = _CONFIG_TEMPLATE.format(
        model_file=MODEL_FILE,
        label_file=LABEL_FILE,
        precision=frozen.precision,
        network_mode=_NETWORK_MODES[frozen.precision],
        size=frozen.metadata["input_size"],
    )
    # The configuration is written last, so nvinfer cannot load an interrupted export.
    files = {MODEL_FILE: graph.SerializeToString(), LABEL_FILE: labels.encode(), CONFIG_FILE: config.encode()}
    for file_name, content in files.items():
        with write_atomically(output_directory / file_name) as temporary_path:
            temporary_path.write_bytes(content)


def format_labels(class_names: Sequence[str]) -> str:
    """Format the label file: one line per output tensor, with semicolons between its labels."""
    labels = [name.translate(_DELIMITER_SUBSTITUTES) for name in class_names]
    label, label_count = Counter(labels).most_common(1)[0]
    if label_count > 1:
        raise InputError(
            f"expected distinct labels, but {label_count} classes become {label!r} in DeepStream's label file, "
            "which cannot contain a semicolon. Rename one of them."
        )
    return ";".join(labels) + "\n"


def _convert_graph(frozen: FrozenRecognizer) -> onnx.ModelProto:
    """Copy the graph, with a float32 (batch, 3, size, size) input and SCORES_OUTPUT as its only output."""
    model = onnx.ModelProto()
    model.CopyFrom(frozen.graph)
    size, class_count = frozen.metadata["input_size"], len(frozen.metadata["names"])
    for node in model.graph.node:  # the Cast that reads the uint8 input accepts float32 too
        replace_repeated_field(node.input, (_NHWC_PIXELS if name == INPUT_NAME else name for name in node.input))
    transpose = "nhwc_pixels = Transpose <perm = [0, 2, 3, 1]> (image)"
    insert_nodes(model, "deepstream", transpose, {}, front=True, image=INPUT_NAME, nhwc_pixels=_NHWC_PIXELS)
    constants: dict[str, ArrayLike] = {
        "class_axis": np.array([1]),
        "class_indices": np.arange(class_count, dtype=np.int32),
        "zero": 0.0,
    }
    insert_nodes(
        model, "deepstream", _ONE_HOT_SCORES, constants, False, label="label", score="score", class_scores=SCORES_OUTPUT
    )
    replace_repeated_field(
        model.graph.input, [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, ["batch", 3, size, size])]
    )
    replace_repeated_field(
        model.graph.output, [helper.make_tensor_value_info(SCORES_OUTPUT, TensorProto.FLOAT, ["batch", class_count])]
    )
    remove_unused_nodes(model)
    metadata = {
        key: frozen.metadata[key] for key in ("names", "input_size", "threshold", "precision", "zones", "credit")
    }
    metadata["edgefsl_deepstream"] = FORMAT_VERSION
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model


def _verify_graph(graph: onnx.ModelProto, frozen: FrozenRecognizer) -> None:
    nchw_images = np.ascontiguousarray(frozen.sample_images.transpose(0, 3, 1, 2), np.float32)
    actual = OnnxEngine(graph.SerializeToString()).run({INPUT_NAME: nchw_images})[SCORES_OUTPUT]
    labels, scores = frozen.sample_outputs["label"][:, None], frozen.sample_outputs["score"][:, None]
    expected = np.where(labels == np.arange(actual.shape[1]), scores, 0)
    is_borderline = np.abs(scores - frozen.metadata["threshold"]) <= _MAX_SCORE_ERROR  # rounding may flip its label
    error = np.where(is_borderline, 0, np.abs(actual - expected)).max()
    if not error <= _MAX_SCORE_ERROR:
        raise ModelError(
            f"expected '{SCORES_OUTPUT}' within {_MAX_SCORE_ERROR} of the frozen recognizer's scores, "
            f"got an error of {error:.3f}. Nothing was written."
        )
