"""The engine self-test: compare every output with ONNX Runtime's, in each way that the engine will be called."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx

from edgefsl.engines.base import Engine
from edgefsl.engines.comparison import compare_outputs
from edgefsl.engines.frozen_outputs import DECISION_OUTPUTS, compare_decisions
from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.graph.inspection import get_inputs, get_precision, get_shape
from edgefsl.graph.tensors import INPUT_NAME
from edgefsl.imaging.synthetic import generate_synthetic_images

_PROBE_COUNT = 12
_DYNAMIC_PROBE_SIZE = 256  # pixels, for a graph that takes any size
_DESCRIPTION = "the engine disagrees with ONNX Runtime"


def get_input_size(model: onnx.ModelProto) -> int:
    """The side of the square image input, which is axis 2 of both (N, H, W, 3) and (N, 3, H, W)."""
    return next(get_shape(value)[2] or _DYNAMIC_PROBE_SIZE for value in get_inputs(model) if value.name == INPUT_NAME)


def generate_synthetic_inputs(
    model: onnx.ModelProto, image_count: int = 8, class_count: int = 3, extra_images: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Generate probe images in the layout of the graph's input, and random values for an adapter's inputs.

    `extra_images`, uint8 (N, size, size, 3), follow the `image_count` synthetic ones.
    """
    images = generate_synthetic_images(image_count, get_input_size(model))
    if extra_images is not None:
        images = np.concatenate([images, extra_images])
    inputs, rng = {}, np.random.default_rng(0)
    for value in get_inputs(model):
        if value.name != INPUT_NAME:
            shape = [length or class_count for length in get_shape(value)]
            inputs[value.name] = rng.uniform(0, 0.5, shape).astype(np.float32)
        elif value.type.tensor_type.elem_type == onnx.TensorProto.UINT8:
            inputs[INPUT_NAME] = images
        else:
            inputs[INPUT_NAME] = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)  # (N, 3, H, W), 0-255
    return inputs


def verify_engine(engine: Engine, graph: bytes, limits: EngineLimits, images: np.ndarray | None = None) -> float:
    """Return the largest relative error: in a batch that must be split, then frame by frame from another thread.

    `images`, uint8 (N, size, size, 3), are verified too. They are always mixed with synthetic probes, because the error
    is relative to the variation within a batch, and a user's images may be nearly identical.
    """
    model, reference = onnx.load_from_string(graph), OnnxEngine(graph)
    batch = generate_synthetic_inputs(model, max(limits.batch + 1, _PROBE_COUNT), 1, images)
    batch_error = compare_graph_outputs(model, engine.run(batch), reference.run(batch))

    inputs = generate_synthetic_inputs(model, _PROBE_COUNT, min(7, limits.classes), images)
    frames = [inputs | {INPUT_NAME: image[None]} for image in inputs[INPUT_NAME]]  # repeated shapes replay a CUDA graph
    with ThreadPoolExecutor(1) as other_thread:
        frame_outputs = list(other_thread.map(engine.run, frames))
    actual = {name: np.concatenate([outputs[name] for outputs in frame_outputs]) for name in frame_outputs[0]}
    return max(batch_error, compare_graph_outputs(model, actual, reference.run(inputs)))


def count_labeled_probes(engine: Engine, graph: bytes, images: np.ndarray | None = None) -> int | None:
    """Count the probes of `verify_engine` that a frozen recognizer labels. Return None for any other graph.

    With a count of 0, verification cannot detect an engine that reports every image as unknown.
    """
    model = onnx.load_from_string(graph)
    if _get_threshold(model) is None:
        return None
    outputs = engine.run(generate_synthetic_inputs(model, _PROBE_COUNT, extra_images=images))
    if "label" in outputs:
        return int(np.count_nonzero(outputs["label"] >= 0))
    (class_scores,) = outputs.values()  # the graph for DeepStream: (N, classes), all 0 for an unknown image
    return int(np.count_nonzero(class_scores.any(axis=1)))


def compare_graph_outputs(
    model: onnx.ModelProto, actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]
) -> float:
    """Return the largest relative error among the outputs of `model`. Raise ModelError if any is wrong."""
    precision, threshold = get_precision(model), _get_threshold(model)
    if threshold is None or not all(name in expected for name in DECISION_OUTPUTS):
        return compare_outputs(actual, expected, precision, _DESCRIPTION)
    continuous = {name: values for name, values in expected.items() if name not in DECISION_OUTPUTS}
    error = compare_outputs(actual, continuous, precision, _DESCRIPTION)
    return max(error, compare_decisions(actual, expected, threshold, precision, _DESCRIPTION))


def _get_threshold(model: onnx.ModelProto) -> float | None:
    """The open-set threshold of a frozen recognizer, or None for any other graph."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    is_frozen = "edgefsl_frozen" in metadata or "edgefsl_deepstream" in metadata
    return json.loads(metadata["threshold"]) if is_frozen and "threshold" in metadata else None
