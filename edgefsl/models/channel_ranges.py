"""Per-channel activation statistics for the INT8 CPU quantizer (`graph.int8_cpu`), and their file format."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.graph.editing import serialize_with_outputs
from edgefsl.graph.int8_cpu import find_quantized_tensors
from edgefsl.graph.tensors import INPUT_NAME

_PEAK_QUANTILE = 0.99  # a channel's peak is this quantile of its per-image maximum magnitudes


def measure_channel_ranges(graph: bytes, images: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Return one array (2, C) for each of `find_quantized_tensors`: the channels' peak magnitudes and means.

    `images` are in the layout of the graph's input, without the batch axis. Their sizes may differ.
    """
    model = onnx.load_from_string(graph)
    statistics: dict[str, list[np.ndarray]] = {name: [] for name in find_quantized_tensors(model)}
    if not statistics:
        return []
    engine = OnnxEngine(serialize_with_outputs(model, statistics))
    for image in images:
        for name, feature_map in engine.run({INPUT_NAME: image[None]}).items():
            statistics[name].append(np.array([np.abs(feature_map).max((0, 2, 3)), feature_map.mean((0, 2, 3))]))
    ranges = []
    for per_image_statistics in statistics.values():
        peaks, means = np.stack(per_image_statistics, axis=1)  # both (image count, C)
        ranges.append(np.array([np.quantile(peaks, _PEAK_QUANTILE, axis=0), means.mean(axis=0)], np.float32))
    return ranges


def serialize_ranges(ranges: list[np.ndarray]) -> bytes:
    return safetensors.numpy.save({f"{index:03}": values for index, values in enumerate(ranges)})


def read_ranges(path: Path) -> list[np.ndarray]:
    return [values for _, values in sorted(safetensors.numpy.load_file(path).items())]
