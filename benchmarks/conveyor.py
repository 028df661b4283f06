"""Measure `run --detect`: counts, speed and memory on a conveyor, then with many objects and many classes.

    python benchmarks/conveyor.py [conveyor] [belts] [memory] [objects] [classes]

Requires Linux and EDGEFSL_TEST_DATA. Exits with status 1 if a result is outside its limit.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from edgefsl import Box, Pipeline, Recognizer
from edgefsl.imaging.synthetic import generate_synthetic_image
from edgefsl.live.service import create_monitor
from edgefsl.live.settings import Settings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from live.belts import FPS, count_objects, enroll_belt, load_conveyor, render_belt, score_labels

RENDERED_BELTS = {
    "one lane": {"seed": 1},
    "three lanes, downward": {"seed": 2, "lane_count": 3, "is_vertical": True, "speed": 16},
    "behind a bar": {"seed": 4, "bar_width": 40},
    "thin metal parts, any direction": {"seed": 3, "is_metal": True, "lane_count": 2},
}
CELL_SIDE, SPRITE_SIDE = 64, 44  # pixels


def report_labels(title, events, expected_labels):
    """Print the counts of `events`, and return whether they are exact, with no wrong label and one null at most."""
    right_count, wrong_count = score_labels([event.label for event in events], expected_labels)
    print(f"{title}: {len(events)} counted of {len(expected_labels)}, {right_count} right, {wrong_count} wrong")
    return len(events) == len(expected_labels) and right_count >= len(events) - 1 and not wrong_count


def benchmark_conveyor(test_data, directory):
    belt, results = load_conveyor(test_data), []
    for omitted in ((), ("lemon", "broccoli")):
        enroll_belt(belt, gallery_path := directory / f"conveyor-{len(omitted)}.db", omitted)
        expected_labels = [None if label in omitted else label for label in belt.labels]
        with Recognizer.open(gallery_path) as recognizer:
            for step in (1, 3):
                title = f"{9 - len(omitted)} classes, speed x{step}"
                results.append(report_labels(title, count_objects(recognizer, belt, step), expected_labels))
    settings = Settings(gallery=directory / "conveyor-0.db", detect=True, cameras={"a": {"source": str(belt.video)}})
    with create_monitor(settings) as monitor:
        camera, times = monitor.cameras["a"], []
        monitor.observers.append(lambda _: times.append(time.perf_counter()))
        monitor.run_loop()
    fps, inference_rate = (len(times) - 1) / (times[-1] - times[0]), camera.inference_count / len(times)
    print(f"run --detect: {fps:.0f} frames/s with decoding (at least 30), {inference_rate:.2f} inferences per frame")
    return all(results) and fps >= 30


def benchmark_belts(test_data, directory):
    """Rendered belts have no limit: they include cases that the detector does not solve."""
    for index, (title, options) in enumerate(RENDERED_BELTS.items()):
        belt = render_belt(directory / f"belt-{index}.avi", test_data, **options)
        enroll_belt(belt, gallery_path := directory / f"belt-{index}.db")
        with Recognizer.open(gallery_path) as recognizer:
            report_labels(title, count_objects(recognizer, belt), belt.labels)
    return True


def draw_grid(sprites, object_count, frame_index):
    """Return a frame with `object_count` objects in rows of ten, which sway sideways, and the (name, box) of each."""
    image, objects = np.full((11 * CELL_SIDE, 11 * CELL_SIDE, 3), 150, np.uint8), []
    for index in range(object_count):
        name = list(sprites)[index % len(sprites)]
        x = CELL_SIDE * (index % 10) + 40 + round(20 * np.sin(frame_index / 10))
        y, alpha = CELL_SIDE * (index // 10) + 40, sprites[name][..., 3:] / 255
        image[y : y + SPRITE_SIDE, x : x + SPRITE_SIDE] = sprites[name][..., :3] * alpha + 150 * (1 - alpha)
        objects.append((name, Box(x, y, SPRITE_SIDE, SPRITE_SIDE)))
    return image, objects


def open_grid_gallery(test_data, path):
    paths = sorted((test_data / "cutouts").glob("*.webp"))[::211]
    sprites = {
        path.stem: cv2.resize(
            cv2.imread(str(path), cv2.IMREAD_UNCHANGED), (SPRITE_SIDE,) * 2, interpolation=cv2.INTER_AREA
        )
        for path in paths
    }
    recognizer = Recognizer.open(path)
    recognizer.enroll_scenes([draw_grid(sprites, 15, frame_index) for frame_index in (0, 7)])
    return recognizer, sprites


def time_grid(recognizer, sprites, object_count, title):
    """Print and return the median seconds per frame."""
    recognizer.detect(draw_grid(sprites, 1, 0)[0])
    pipeline, durations = Pipeline(recognizer, detect=True), []
    for index in range(60):
        image, start_time = draw_grid(sprites, object_count, index)[0], time.perf_counter()
        pipeline.process_frame(image, index / FPS)
        durations.append(time.perf_counter() - start_time)
    pipeline.end_video()
    count = sum(pipeline.counts[None].total.values())
    print(
        f"{title}: {count} counted, {1000 * median(durations):.1f} ms per frame, {1000 * max(durations):.0f} at worst"
    )
    return median(durations), count


def benchmark_objects(test_data, directory):
    recognizer, sprites = open_grid_gallery(test_data, directory / "objects.db")
    with recognizer:
        (few_seconds, _), (seconds, count) = (time_grid(recognizer, sprites, n, f"{n} objects") for n in (10, 100))
    return count == 100 and seconds <= 10 * few_seconds


def benchmark_classes(test_data, directory):
    recognizer, sprites = open_grid_gallery(test_data, directory / "classes.db")
    with recognizer:
        few_seconds, _ = time_grid(recognizer, sprites, 10, f"{len(sprites)} classes")
        for start in range(len(sprites), 1000, 100):  # at the objects' own scale, from which the input size is chosen
            seeds = range(start, min(start + 100, 1000))
            images = {f"class {seed}": generate_synthetic_image(seed, SPRITE_SIDE) for seed in seeds}
            patches = {name: cv2.cvtColor(image, cv2.COLOR_BGR2BGRA) for name, image in images.items()}
            recognizer.enroll_scene(*draw_grid(patches, len(patches), 0))
        seconds, count = time_grid(recognizer, sprites, 10, "1,000 classes")
    return count == 10 and seconds <= 2 * few_seconds


def benchmark_memory(test_data, directory):
    belt, megabytes = render_belt(directory / "memory.avi", test_data, 2, lane_count=3, speed=16), []
    enroll_belt(belt, directory / "memory.db")
    capture, frame_count = cv2.VideoCapture(str(belt.video)), 0
    with Recognizer.open(directory / "memory.db") as recognizer:
        pipeline = Pipeline(recognizer, detect=True)
        for _ in range(12):
            capture.set(cv2.CAP_PROP_POS_FRAMES, 0)
            while (image := capture.read()[1]) is not None:
                frame_count += 1
                pipeline.process_frame(image, frame_count / FPS)
            megabytes.append(int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)
        count = sum(pipeline.counts[None].total.values())
    print(f"MB over {frame_count:,} frames and {count} objects: {' '.join(f'{value:.1f}' for value in megabytes)}")
    return megabytes[-1] < 1.02 * megabytes[1]


BENCHMARKS = {
    "conveyor": benchmark_conveyor,
    "belts": benchmark_belts,
    "memory": benchmark_memory,
    "objects": benchmark_objects,
    "classes": benchmark_classes,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", help="default: all")
    names = parser.parse_args().benchmarks or list(BENCHMARKS)
    if set(names) - BENCHMARKS.keys() or "EDGEFSL_TEST_DATA" not in os.environ:
        parser.error(f"set EDGEFSL_TEST_DATA, and choose among: {', '.join(BENCHMARKS)}")
    with tempfile.TemporaryDirectory() as directory:
        test_data = Path(os.environ["EDGEFSL_TEST_DATA"])
        failures = [name for name in names if not BENCHMARKS[name](test_data, Path(directory))]
    sys.exit(f"outside the limits: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
