"""The latency of detection, from a frame in host memory to its detections."""

import time
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

from edgefsl.benchmark.targets import BenchmarkTarget
from edgefsl.benchmark.timing import DISTINCT_FRAME_COUNT, Percentiles, Workload
from edgefsl.imaging.geometry import Box
from edgefsl.imaging.sprites import MAX_SCENE_OBJECT_COUNT, PAINTERS, SCENE_SIZE, draw_scene

OBJECT_COUNTS = {"few": 3, "many": MAX_SCENE_OBJECT_COUNT}  # per frame
_ENROLLED_SCENE_COUNT, _ENROLLED_OBJECT_COUNT = 3, 6  # the latter per scene
_FRAMES_PER_CALL = 25  # a detection takes about as long as this many matches
_MAX_TIMED_SECONDS = 10  # for each figure; a large model takes seconds for one frame of many objects


@dataclass(frozen=True)
class DetectionTimings:
    latency_ms: dict[str, Percentiles]  # "proposals", and the keys of OBJECT_COUNTS; for one frame of every camera
    detections: dict[str, float]  # the mean count per frame, by the keys of OBJECT_COUNTS
    enroll_ms: float  # to enroll one more labeled scene and return the next detections


def measure_detection(target: BenchmarkTarget, gallery_path: Path, workload: Workload) -> DetectionTimings:
    """Create a gallery of labeled scenes at `gallery_path`, and time detection on new scenes."""
    *scenes, last_scene = (_draw_scene(workload, _ENROLLED_OBJECT_COUNT, seed) for seed in range(_ENROLLED_SCENE_COUNT))
    seeds = range(_ENROLLED_SCENE_COUNT, _ENROLLED_SCENE_COUNT + DISTINCT_FRAME_COUNT)
    frames = {key: [_draw_scene(workload, count, seed)[0] for seed in seeds] for key, count in OBJECT_COUNTS.items()}
    with target.open_recognizer(gallery_path) as recognizer:
        recognizer.enroll_scenes(scenes)
        recognizer.detect(frames["few"][0])
        start = time.perf_counter()
        recognizer.enroll_scene(*last_scene)
        recognizer.detect(frames["few"][0])
        enroll_seconds = time.perf_counter() - start

        latency, detection_counts = {}, {}
        latency["proposals"], _ = _time_calls(recognizer.get_detector().propose_boxes, frames["few"], workload)
        for key in OBJECT_COUNTS:
            latency[key], detection_counts[key] = _time_calls(recognizer.detect, frames[key], workload)
    return DetectionTimings(latency, detection_counts, round(1000 * enroll_seconds, 1))


def _draw_scene(workload: Workload, object_count: int, seed: int) -> tuple[np.ndarray, list[tuple[str, Box]]]:
    image, objects = draw_scene(list(islice(cycle(PAINTERS), object_count)), seed)
    factors = workload.width / SCENE_SIZE[0], workload.height / SCENE_SIZE[1]
    scaled_objects = [(name, box.scale_axes(*factors)) for name, box in objects]
    return cv2.resize(image, (workload.width, workload.height)), scaled_objects


def _time_calls(
    find_objects: Callable[[np.ndarray], Sized], frames: Sequence[np.ndarray], workload: Workload
) -> tuple[Percentiles, float]:
    """Return the latency of `find_objects` on one frame of every camera, and the mean length of its results."""
    find_objects(frames[0])  # warm-up
    durations: list[float] = []
    object_counts: list[int] = []
    frame_cycle = cycle(frames)
    max_call_count = workload.frames // _FRAMES_PER_CALL
    while len(durations) < 2 or (len(durations) < max_call_count and sum(durations) < _MAX_TIMED_SECONDS):
        start = time.perf_counter()
        object_counts += [len(find_objects(frame)) for frame in islice(frame_cycle, workload.cameras)]
        durations.append(time.perf_counter() - start)
    return Percentiles.compute_from_seconds(durations), sum(object_counts) / len(object_counts)
