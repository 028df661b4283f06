"""Recommend one of the benchmark results that meet a latency budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgefsl.benchmark.runner import BenchmarkResult
from edgefsl.benchmark.targets import PYTORCH

_MODELS_BY_ACCURACY = ("accurate", "fast")  # most accurate first, as measured in docs/benchmarks.md


@dataclass(frozen=True)
class Recommendation:
    result: BenchmarkResult
    reason: str  # a noun phrase, for display


def recommend_result(passing_results: Sequence[BenchmarkResult]) -> Recommendation | None:
    """Select the most accurate of `passing_results`, and the fastest among equals.

    Accuracy is the measured error, or else the known order of the pretrained models. PyTorch targets are excluded,
    since `edgefsl run` has no such engine.
    """
    candidates = sorted(
        (result for result in passing_results if result.target.engine != PYTORCH), key=lambda result: result.required_ms
    )
    if not candidates:
        return None
    if len(candidates) == 1:
        return Recommendation(candidates[0], "the only one that passes")
    errors = [result.accuracy.error for result in candidates if result.accuracy and result.accuracy.error is not None]
    if len(errors) == len(candidates):
        return Recommendation(candidates[errors.index(min(errors))], "the lowest error on --data of those that pass")
    if all(result.target.model in _MODELS_BY_ACCURACY for result in candidates):
        best = min(candidates, key=lambda result: _MODELS_BY_ACCURACY.index(result.target.model))
        return Recommendation(best, "the most accurate pretrained model that passes")
    return Recommendation(candidates[0], "the fastest that passes; add --data to choose by accuracy")
