"""Measure the latency, memory and accuracy of each benchmark target."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from edgefsl.benchmark import isolation
from edgefsl.benchmark.detection_timing import DetectionTimings
from edgefsl.benchmark.targets import BenchmarkTarget
from edgefsl.benchmark.timing import Percentiles, Timings, Workload
from edgefsl.errors import EdgeFSLError, InputError
from edgefsl.evaluation.open_set import OpenSetConfig, OpenSetMetrics, measure_accuracy
from edgefsl.progress import ProgressTracker, track_silently

_MAX_RUN_QUEUE_FRACTION = 0.05

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkResult:
    target: BenchmarkTarget
    timings: Timings
    cold_start_ms: float
    accuracy: OpenSetMetrics | None
    sets: dict[str, OpenSetMetrics]
    detection: DetectionTimings | None = None

    @property
    def latency(self) -> Percentiles:
        return self.timings.latency_ms["total"]

    @property
    def required_ms(self) -> float:
        """The p95 latency that a budget applies to: that of detection with few objects, if it was measured."""
        return (self.detection.latency_ms["few"] if self.detection else self.latency).p95

    def to_record(self) -> dict[str, object]:
        fields = asdict(self)
        del fields["target"]["source"]  # may be a temporary directory
        return fields.pop("target") | fields.pop("timings") | fields


def measure_targets(
    targets: Sequence[BenchmarkTarget],
    workload: Workload,
    accuracy_config: OpenSetConfig | None = None,
    track: ProgressTracker = track_silently,
    detection_targets: Collection[BenchmarkTarget] = (),
) -> Iterator[BenchmarkResult | str]:
    """Yield a result or an error message for each target. An InputError applies to all targets, so it propagates."""
    for position, target in enumerate(targets, 1):
        log.info("Measuring %d of %d: %s", position, len(targets), target)
        try:
            yield _measure_target(target, workload, accuracy_config, track, target in detection_targets)
        except InputError:
            raise
        except EdgeFSLError as error:
            yield f"{target} was not measured: {error}"


def _measure_target(
    target: BenchmarkTarget,
    workload: Workload,
    accuracy_config: OpenSetConfig | None,
    track: ProgressTracker,
    with_detection: bool,
) -> BenchmarkResult:
    with tempfile.TemporaryDirectory(prefix="edgefsl-bench-") as directory:
        accuracy, set_metrics = _measure_target_accuracy(
            target, Path(directory, "accuracy.db"), workload, accuracy_config, track
        )
        gallery_path = Path(directory, "timing.db")
        timings = isolation.measure_in_subprocess(target, gallery_path, workload)
        if timings.waited > _MAX_RUN_QUEUE_FRACTION:
            log.warning("The machine is busy: %.0f%% of that time was spent waiting for a core.", 100 * timings.waited)
        cold_start_ms = isolation.measure_cold_start_ms(target, gallery_path, workload)
        detection = None
        if with_detection:
            detection = isolation.measure_detection_in_subprocess(target, Path(directory, "detection.db"), workload)
    return BenchmarkResult(target, timings, cold_start_ms, accuracy, set_metrics, detection)


def _measure_target_accuracy(
    target: BenchmarkTarget,
    gallery_path: Path,
    workload: Workload,
    config: OpenSetConfig | None,
    track: ProgressTracker,
) -> tuple[OpenSetMetrics | None, dict[str, OpenSetMetrics]]:
    if config is None:
        return None, {}
    with target.open_recognizer(gallery_path) as recognizer:
        return measure_accuracy(recognizer, config, workload.classes, workload.shots, track)
