"""Run timing jobs in subprocesses, so that no target inherits another's memory, threads or imports."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from edgefsl.benchmark import timing
from edgefsl.benchmark.detection_timing import DetectionTimings, measure_detection
from edgefsl.benchmark.targets import BenchmarkTarget
from edgefsl.benchmark.timing import Timings, Workload
from edgefsl.errors import EdgeFSLError

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from edgefsl.benchmark.isolation import run_worker; run_worker()"

_Job = Callable[[BenchmarkTarget, Path, Workload], object]
_JOBS: list[_Job] = [timing.measure_timings, timing.time_first_match, measure_detection]


def measure_in_subprocess(target: BenchmarkTarget, gallery_path: Path, workload: Workload) -> Timings:
    return TypeAdapter(Timings).validate_python(_run_job(timing.measure_timings, target, gallery_path, workload))


def measure_detection_in_subprocess(
    target: BenchmarkTarget, gallery_path: Path, workload: Workload
) -> DetectionTimings:
    return TypeAdapter(DetectionTimings).validate_python(_run_job(measure_detection, target, gallery_path, workload))


def measure_cold_start_ms(target: BenchmarkTarget, gallery_path: Path, workload: Workload) -> float:
    """Measure the median time from process start to the first match, with a warm file system cache."""
    durations = []
    for _ in range(timing.REPEAT_COUNT):
        start = time.monotonic()
        durations.append(_run_job(timing.time_first_match, target, gallery_path, workload) - start)
    return round(1000 * statistics.median(durations), 1)


def run_worker() -> None:
    """The subprocess's entry point: read a job from stdin, and print its result as the last line of stdout."""
    job_name, target, gallery_path, workload = json.load(sys.stdin)
    job = next(job for job in _JOBS if job.__name__ == job_name)
    try:
        result = job(BenchmarkTarget(**target), Path(gallery_path), Workload(**workload))
    except EdgeFSLError as error:
        sys.exit(" ".join(str(error).splitlines()))
    print("\n" + json.dumps(result, default=asdict))


def _run_job(job: _Job, target: BenchmarkTarget, gallery_path: Path, workload: Workload) -> Any:
    request = json.dumps([job.__name__, asdict(target), str(gallery_path), asdict(workload)])
    command = [sys.executable, "-c", _PROGRAM, *sys.path]
    process = subprocess.run(command, input=request, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode < 0:
        advice = "If memory ran out, lower --classes or --frame-size."
        raise EdgeFSLError(f"its process was terminated by signal {-process.returncode}. {advice}")
    if process.returncode:
        raise EdgeFSLError("".join(process.stderr.splitlines()[-1:]))
    return json.loads(process.stdout.splitlines()[-1])
