"""Latency and memory, from a frame in host memory to its match. `isolation` runs each job in a subprocess."""

import math
import resource
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

from edgefsl.api import Recognizer
from edgefsl.benchmark.targets import BenchmarkTarget
from edgefsl.engines.base import Engine
from edgefsl.imaging.geometry import Zone
from edgefsl.imaging.synthetic import generate_synthetic_image

STAGES = ("total", "preprocess", "inference", "match")
BATCH_SIZES = (1, 4, 16)
REPEAT_COUNT = 3  # for enrollment and cold start; the median is reported
DISTINCT_FRAME_COUNT = 4
_WARM_UP_FRAME_COUNT = 20
_JPEG_QUALITY, _SENSOR_NOISE_LEVELS = 85, 10
_STATUS_PATH, _SCHEDSTAT_PATH = Path("/proc/self/status"), Path("/proc/thread-self/schedstat")


@dataclass(frozen=True)
class Workload:
    """The field names are keys of `bench --json`."""

    width: int = 640
    height: int = 480
    frames: int = 500
    classes: int = 20
    shots: int = 5
    cameras: int = 1
    zones: int = 0  # per camera; 0 is the whole frame

    def generate_frames(self, first_seed: int, frame_count: int) -> Iterator[np.ndarray]:
        """Generate synthetic frames. Inference time does not depend on a frame's content."""
        return (
            cv2.resize(generate_synthetic_image(seed), (self.width, self.height))
            for seed in range(first_seed, first_seed + frame_count)
        )

    def generate_shots(self, class_index: int) -> Iterator[np.ndarray]:
        return self.generate_frames(DISTINCT_FRAME_COUNT + class_index * self.shots, self.shots)

    def create_zones(self) -> list[Zone | None]:
        """Return `zones` equal cells of a grid over the frame, or [None] for the whole frame."""
        if not self.zones:
            return [None]
        column_count = math.ceil(math.sqrt(self.zones))
        row_count = math.ceil(self.zones / column_count)
        width, height = max(1, self.width // column_count), max(1, self.height // row_count)
        cells = (divmod(index, column_count) for index in range(self.zones))
        return [
            Zone(f"{row}-{column}", column * self.width // column_count, row * self.height // row_count, width, height)
            for row, column in cells
        ]


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p95: float
    p99: float

    @classmethod
    def compute_from_seconds(cls, durations: Sequence[float] | np.ndarray) -> "Percentiles":
        """Return the percentiles of `durations` (seconds), in milliseconds."""
        return cls(*(1000 * np.percentile(durations, (50, 95, 99))).round(3).tolist())


@dataclass(frozen=True)
class Timings:
    latency_ms: dict[str, Percentiles]  # by stage, for one frame of every camera
    decoding_ms: dict[str, Percentiles]  # "decode" alone, and the "total" with it
    frames_per_second: dict[int, float]  # by batch size
    enroll_ms: float  # to enroll one more class and return the next match
    peak_memory_mb: float  # during enrollment and matching at batch size 1
    waited: float  # the fraction of the latency spent in the run queue; 0 if the system does not report it


def measure_timings(target: BenchmarkTarget, gallery_path: Path, workload: Workload) -> Timings:
    """Create a gallery at `gallery_path`, enroll the workload, and time it. The gallery is kept."""
    frames = list(workload.generate_frames(0, DISTINCT_FRAME_COUNT))
    with target.open_recognizer(gallery_path) as recognizer:
        recognizer.enroll_many({f"class {index}": workload.generate_shots(index) for index in range(workload.classes)})
        measure_stage_seconds(recognizer, frames, _WARM_UP_FRAME_COUNT, workload)
        initial_wait_seconds = _read_run_queue_seconds()
        stage_seconds = measure_stage_seconds(recognizer, frames, workload.frames, workload)
        wait_fraction = (_read_run_queue_seconds() - initial_wait_seconds) / float(stage_seconds[:, 0].sum())
        peak_bytes = _read_peak_memory_bytes()
        decoding = _measure_with_decoding(recognizer, frames, workload)
        throughput = {size: _measure_throughput(recognizer, frames, size, workload.frames // 3) for size in BATCH_SIZES}
        shots = list(workload.generate_shots(workload.classes))
        enroll_seconds = statistics.median(
            _measure_enrollment_seconds(recognizer, shots, frames[0]) for _ in range(REPEAT_COUNT)
        )
    return Timings(
        latency_ms=dict(zip(STAGES, map(Percentiles.compute_from_seconds, stage_seconds.T), strict=True)),
        decoding_ms=decoding,
        frames_per_second=throughput,
        enroll_ms=round(1000 * enroll_seconds, 1),
        peak_memory_mb=round(peak_bytes / 1e6, 1),
        waited=round(wait_fraction, 3),
    )


def time_first_match(target: BenchmarkTarget, gallery_path: Path, workload: Workload) -> float:
    """Open the gallery, match one frame, and return `time.monotonic()`, which is comparable between processes."""
    with target.open_recognizer(gallery_path) as recognizer:
        recognizer.match(np.full((workload.height, workload.width, 3), 128, np.uint8))
        return time.monotonic()


def measure_stage_seconds(
    recognizer: Recognizer, frames: list[np.ndarray], call_count: int, workload: Workload
) -> np.ndarray:
    """Time calls that each match every zone of every camera in one batch, as `run` does: (call_count, STAGES).

    Preprocessing ends at the first engine call, and matching is what remains after the engine calls.
    """
    model, zones, frame_cycle, rows = recognizer.get_classifier().model, workload.create_zones(), cycle(frames), []
    model.engine = timer = _TimedEngine(model.engine)
    for _ in range(call_count):
        regions = [(frame, zone) for frame in islice(frame_cycle, workload.cameras) for zone in zones]
        timer.intervals.clear()
        start = time.perf_counter()
        recognizer.match_many(regions)
        total = time.perf_counter() - start
        preprocess = timer.intervals[0][0] - start
        inference = sum(run_end - run_start for run_start, run_end in timer.intervals)
        rows.append((total, preprocess, inference, total - preprocess - inference))
    model.engine = timer.engine
    return np.array(rows)


@dataclass
class _TimedEngine:
    """Records the start and end of each `run`, which includes the copies to and from a GPU."""

    engine: Engine
    intervals: list[tuple[float, float]] = field(default_factory=list)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        start = time.perf_counter()
        outputs = self.engine.run(inputs)
        self.intervals.append((start, time.perf_counter()))
        return outputs


def _measure_with_decoding(
    recognizer: Recognizer, frames: list[np.ndarray], workload: Workload
) -> dict[str, Percentiles]:
    """Time the decoding of one MJPEG frame per camera, followed by matching on the same thread."""
    # Decoding time depends on the bit rate, which sensor noise raises to a camera's.
    noise = np.random.default_rng(0).integers(0, _SENSOR_NOISE_LEVELS, frames[0].shape, np.uint8)
    options = cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY
    jpeg_cycle = cycle([cv2.imencode(".jpg", cv2.add(frame, noise), options)[1] for frame in frames])
    zones, decode_seconds, total_seconds = workload.create_zones(), [], []
    for _ in range(max(workload.frames // 5, 2)):
        start = time.perf_counter()
        images = [np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR)) for jpeg in islice(jpeg_cycle, workload.cameras)]
        decode_seconds.append(time.perf_counter() - start)
        recognizer.match_many([(image, zone) for image in images for zone in zones])
        total_seconds.append(time.perf_counter() - start)
    return {
        "decode": Percentiles.compute_from_seconds(decode_seconds),
        "total": Percentiles.compute_from_seconds(total_seconds),
    }


def _measure_throughput(recognizer: Recognizer, frames: list[np.ndarray], batch_size: int, frame_count: int) -> float:
    regions = [(frame, None) for frame in islice(cycle(frames), batch_size)]
    call_count = max(frame_count // batch_size, 2)
    for _ in range(2):  # warm-up: TensorRT captures a CUDA graph on the second call with a new shape
        recognizer.match_many(regions)
    start = time.perf_counter()
    for _ in range(call_count):
        recognizer.match_many(regions)
    return round(call_count * batch_size / (time.perf_counter() - start), 1)


def _measure_enrollment_seconds(recognizer: Recognizer, shots: list[np.ndarray], frame: np.ndarray) -> float:
    start = time.perf_counter()
    recognizer.enroll("extra class", shots)
    recognizer.match(frame)
    seconds = time.perf_counter() - start
    recognizer.delete("extra class")
    recognizer.get_classifier()
    return seconds


def _read_run_queue_seconds() -> float:
    return int(_SCHEDSTAT_PATH.read_text().split()[1]) / 1e9 if _SCHEDSTAT_PATH.exists() else 0


def _read_peak_memory_bytes() -> int:
    """Read VmHWM on Linux, where `ru_maxrss` inherits the parent process's peak."""
    if not _STATUS_PATH.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS
    return 1024 * int(_STATUS_PATH.read_text().partition("VmHWM:")[2].split()[0])
