"""Per-layer sensitivity analysis: selects the layers that run in INT8. The others stay in float."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.graph.tensors import OUTPUT_NAME
from edgefsl.progress import ProgressTracker
from edgefsl.quantization.qdq import insert_qdq_nodes
from edgefsl.quantization.ranges import Batch


def compute_embeddings(model: onnx.ModelProto, batches: Sequence[Batch]) -> np.ndarray:
    engine = OnnxEngine(model.SerializeToString())
    return np.concatenate([engine.run(batch)[OUTPUT_NAME] for batch in batches])


def compute_drift(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the variance of `actual - expected` (N, D) as a fraction of the variance of `expected`.

    A constant offset does not count, since calibration adds it to the model's embedding center.
    """
    return float((actual - expected).var(axis=0).sum() / max(expected.var(axis=0).sum(), 1e-12))


def select_robust_layers(
    model: onnx.ModelProto,
    ranges: Mapping[str, float],
    batches: Sequence[Batch],
    max_drift: float,
    track: ProgressTracker,
) -> dict[str, float]:
    """Return the entries of `ranges` for the least sensitive layers whose drifts sum to at most `max_drift`.

    Each layer is quantized alone; the drifts are approximately additive. At least one layer is selected.
    """
    expected = compute_embeddings(model, batches)
    drifts = {
        name: compute_drift(compute_embeddings(insert_qdq_nodes(model, {name: ranges[name]}), batches), expected)
        for name in track(list(ranges), "Measuring each layer's INT8 sensitivity")
    }
    sorted_names = sorted(drifts, key=drifts.__getitem__)
    selected_count = int((np.cumsum([drifts[name] for name in sorted_names]) <= max_drift).sum())
    return {name: ranges[name] for name in sorted_names[: max(selected_count, 1)]}
