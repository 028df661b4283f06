"""Range calibration: the magnitude at which each layer's input is clipped, measured on sample images."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.errors import ModelError
from edgefsl.graph.editing import serialize_with_outputs
from edgefsl.quantization.config import RangeMethod
from edgefsl.quantization.qdq import find_quantizable_layers

_HISTOGRAM_BIN_COUNT, _INT8_LEVEL_COUNT = 2048, 255
_MIN_RANGE = 1e-8  # keeps the scale of an all-zero tensor positive

Batch = Mapping[str, np.ndarray]


def measure_ranges(
    model: onnx.ModelProto, batches: Sequence[Batch], method: RangeMethod, percentile: float
) -> dict[str, float]:
    """Return the input range of each quantizable layer over `batches`, by the layer's output name."""
    input_names = {name: node.input[0] for name, node in find_quantizable_layers(model).items()}
    if not input_names:
        raise ModelError("expected a convolution or linear layer that can run in INT8, found none. Use FP32.")
    ranges = dict.fromkeys(input_names.values(), _MIN_RANGE)
    engine = OnnxEngine(serialize_with_outputs(model, ranges))
    for name, magnitudes in _iterate_magnitudes(engine, batches):
        peak = float(magnitudes.max())
        if not np.isfinite(peak):
            raise ModelError(f"expected finite values in the tensor '{name}' on the calibration images, got {peak}.")
        ranges[name] = max(ranges[name], peak)
    if method != "min-max":
        ranges = _compute_clipping_thresholds(_iterate_magnitudes(engine, batches), ranges, method, percentile)
    return {layer_name: ranges[input_name] for layer_name, input_name in input_names.items()}


def _iterate_magnitudes(engine: OnnxEngine, batches: Sequence[Batch]) -> Iterator[tuple[str, np.ndarray]]:
    for batch in batches:
        yield from ((name, np.abs(values)) for name, values in engine.run(batch).items())


def _compute_clipping_thresholds(
    named_magnitudes: Iterator[tuple[str, np.ndarray]], peaks: Mapping[str, float], method: str, percentile: float
) -> dict[str, float]:
    """Return a threshold for each tensor in `peaks`, by ONNX Runtime's "percentile" or "entropy" method."""
    from onnxruntime.quantization.calibrate import HistogramCollector  # must follow the import of graph.ort

    collector = HistogramCollector(
        method,
        symmetric=True,
        num_bins=_HISTOGRAM_BIN_COUNT,
        num_quantized_bins=_INT8_LEVEL_COUNT,
        percentile=percentile,
        scenario="same",
    )
    with contextlib.redirect_stdout(io.StringIO()):  # the collector prints its progress
        # The first values fix the bin width. Without the peaks, a dark first batch would need millions of bins later.
        collector.collect({name: np.array([0, peak], np.float32) for name, peak in peaks.items()})
        for name, magnitudes in named_magnitudes:
            # Zeros are exact at any scale, and those of a ReLU would dominate the KL divergence.
            collector.collect({name: magnitudes[magnitudes > 0] if method == "entropy" else magnitudes})
        thresholds = collector.compute_collection_result()
    return {name: max(float(threshold), _MIN_RANGE) for name, (_, threshold, *_) in thresholds.items()}
