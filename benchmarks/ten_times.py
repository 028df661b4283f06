"""Check that time and memory scale at most linearly: run each command at a typical input size and at ten times that.

    python benchmarks/ten_times.py

The inputs are synthetic, and each command runs in its own process. Time is CPU time, minus that of the same command on
the smallest input. Exits with status 1 if ten times the input takes over 15 times the time or 10 times the memory.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

MAX_TIME_RATIO, MAX_MEMORY_RATIO = 15, 10
MIN_CPU_SECONDS = 0.25  # shorter times are rounded up to this, which is about the variation in start-up time
SCALES = (0, 1, 10)  # multiples of the typical size; 0 is the smallest valid input
# A child inherits its parent's peak RSS, so a small intermediate process runs and measures the command.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "edgefsl", *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
# Unit of size, typical size and command. They run in this order, in one directory for each scale.
CASES = [
    ("classes of 10 shots", 20, "enroll --folder classes"),
    ("classes in the gallery", 20, "enroll another extra/0"),
    ("classes in the gallery", 20, "recognize extra"),
    ("classes in the gallery", 20, "gallery check"),
    ("classes in the gallery", 20, "gallery export all.zip"),
    ("classes in the export", 20, "gallery import all.zip --gallery imported.db"),
    ("images", 200, "recognize classes"),
    ("megapixels", 12, "recognize large.jpg"),
    ("megapixels", 12, "recognize large.png"),
    ("frames", 150, "enroll video --source video.avi --gallery video.db"),
    ("frames", 150, "run --source video.avi --gallery video.db"),
    ("zones", 3, "run --source short.avi --gallery video.db {zones}"),
]


def generate_image(class_seed, view_index, size=(320, 240)):
    """Return a smooth random color pattern that depends on `class_seed`, with noise that depends on `view_index`."""
    class_rng, view_rng = np.random.default_rng(class_seed), np.random.default_rng([class_seed, view_index])
    pattern = class_rng.uniform(0, 255, (6, 8, 3)) + view_rng.normal(0, 20, (6, 8, 3))
    return cv2.resize(pattern.clip(0, 255).astype(np.uint8), size, interpolation=cv2.INTER_CUBIC)


def write_inputs(directory, scale):
    """Write the images and videos into `directory`, at `scale` times the typical size."""
    for name, class_seeds in (("classes", range(20 * scale or 1)), ("extra", [1000])):
        for class_index, class_seed in enumerate(class_seeds):
            class_directory = directory / name / str(class_index)
            class_directory.mkdir(parents=True)
            for view_index in range(10 if scale or name == "extra" else 1):
                cv2.imwrite(str(class_directory / f"{view_index}.jpg"), generate_image(class_seed, view_index))
    large_image = generate_image(0, 0, (round(4000 * scale**0.5) or 320, round(3000 * scale**0.5) or 240))
    for suffix in ("jpg", "png"):
        cv2.imwrite(str(directory / f"large.{suffix}"), large_image)
    for name, frame_count in (("video", 150 * scale or 1), ("short", 60 if scale else 1)):
        writer = cv2.VideoWriter(str(directory / f"{name}.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 30, (640, 480))
        for view_index in range(frame_count):
            writer.write(generate_image(0, view_index, (640, 480)))
        writer.release()


def format_zone_options(scale):
    return " ".join(f"--zone=z{index}={10 * index},100,200,200" for index in range(3 * scale or 1))


def measure_command(directory, command):
    """Run `edgefsl COMMAND` in `directory`. Return its CPU seconds and peak RSS in megabytes."""
    arguments = [sys.executable, "-c", MEASUREMENT_SCRIPT, *command.split()]
    environment = os.environ | {"EDGEFSL_GALLERY": "gallery.db"}
    result = subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"edgefsl {command} failed:\n{result.stderr}")
    return tuple(map(float, result.stdout.split()))


def main():
    any_failed = False
    with tempfile.TemporaryDirectory() as work_directory:
        directories = {scale: Path(work_directory, str(scale)) for scale in SCALES}
        for scale, directory in directories.items():
            write_inputs(directory, scale)
        measure_command(work_directory, "download")
        print("| Command | Size | CPU seconds | Peak MB |\n|---|---|---|---|")
        for unit, size, command in CASES:
            (startup_seconds, _), (typical_seconds, typical_rss), (large_seconds, large_rss) = (
                measure_command(directory, command.format(zones=format_zone_options(scale)))
                for scale, directory in directories.items()
            )
            typical_seconds = max(typical_seconds - startup_seconds, 0)
            large_seconds = max(large_seconds - startup_seconds, 0)
            max_seconds = MAX_TIME_RATIO * max(typical_seconds, MIN_CPU_SECONDS)
            failed = large_seconds > max_seconds or large_rss > MAX_MEMORY_RATIO * typical_rss
            any_failed |= failed
            cells = [
                f"`{command.split(' --gallery')[0]}`",
                f"{size:,} → {10 * size:,} {unit}",
                f"{typical_seconds:.1f} → {large_seconds:.1f}",
                f"{typical_rss:.0f} → {large_rss:.0f}" + (" MISSED" if failed else ""),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(any_failed)


if __name__ == "__main__":
    main()
