"""Comparison of the outputs of two executions of one network."""

from collections.abc import Mapping

import numpy as np

from edgefsl.errors import ModelError
from edgefsl.graph.tensors import Precision

# FP32 allows for TF32, which TensorRT uses by default. In INT8, one rounding difference changes every later layer.
TOLERANCES: dict[Precision, float] = {"fp32": 0.02, "fp16": 0.05, "int8": 0.3}
_MIN_RELATIVE_DEVIATION = 1e-3  # of an output's magnitude; an output that is constant by design may still be rounded


def compare_outputs(
    actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], precision: Precision, description: str
) -> float:
    """Return the largest relative error of any output, of any rank. Raise if one exceeds the tolerance of `precision`.

    Integer outputs must be equal. `description` starts each error message.
    """
    require_same_layout(actual, expected, description)
    max_error = 0.0
    for name, expected_values in expected.items():
        if expected_values.dtype.kind == "f":
            error = measure_relative_error(actual[name], expected_values)
            max_error = max(max_error, require_tolerance(name, error, precision, description))
        else:
            require_equal(name, actual[name], expected_values, description)
    return max_error


def require_same_layout(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], description: str) -> None:
    """Raise unless every expected output is present, has the expected shape and is finite."""
    for name, expected_values in expected.items():
        if name not in actual or actual[name].shape != expected_values.shape:
            shape = actual[name].shape if name in actual else "no such output"
            raise ModelError(f"{description}: expected output '{name}' of shape {expected_values.shape}, got {shape}.")
        if not np.isfinite(actual[name]).all() or not np.isfinite(expected_values).all():
            raise ModelError(f"{description}: the output '{name}' is not finite.")


def require_equal(name: str, actual: np.ndarray, expected: np.ndarray, description: str) -> None:
    if mismatch_count := np.count_nonzero(actual != expected):
        raise ModelError(f"{description}: {mismatch_count} of {expected.size} values of the output '{name}' are wrong.")


def require_tolerance(name: str, error: float, precision: Precision, description: str) -> float:
    if error > (tolerance := TOLERANCES[precision]):
        raise ModelError(
            f"{description}: the output '{name}' differs by {error:.1%}, and {precision} allows {tolerance:.0%}."
        )
    return error


def measure_relative_error(actual: np.ndarray, expected: np.ndarray, min_deviation: float = 1e-6) -> float:
    """RMS error divided by the RMS deviation of `expected` (N, ...) from its batch mean, so a constant output fails.

    `min_deviation` is the lower bound of that divisor.
    """
    expected = np.atleast_1d(expected).astype(np.float64)
    deviation = np.sqrt(np.square(expected - expected.mean(axis=0)).mean())
    rounding_floor = _MIN_RELATIVE_DEVIATION * np.sqrt(np.square(expected).mean())
    return float(np.sqrt(np.square(actual - expected).mean()) / max(deviation, rounding_floor, min_deviation))
