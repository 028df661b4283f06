"""Time the enrollment of labeled scenes, and measure how often `detect` labels an object that is not enrolled.

python benchmarks/detection.py DATA     # DATA/scenes/SET/{teach,test}, each with a boxes.json

It exits with 1 if one scene takes more than 2 seconds, from `enroll_scene` until `detect` answers.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from edgefsl import Recognizer
from edgefsl.detection.boxes import compute_ious

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from media import read_scenes

SHOT_COUNT, QUERY_COUNT, HELD_OUT_CLASS_COUNT, MAX_ENROLL_SECONDS = 5, 20, 2, 2.0


def select_scenes(scenes):
    """Take scenes until every class has SHOT_COUNT boxes."""
    counts, selected = Counter(), []
    for image, objects in scenes:
        if any(counts[name] < SHOT_COUNT for name, _ in objects):
            selected.append((image, objects))
            counts.update(name for name, _ in objects)
    return selected


def time_enrollment(gallery_path, scenes):
    """Return the seconds for each scene as the gallery grows. The first includes loading the proposal network."""
    durations = []
    with Recognizer.open(gallery_path) as recognizer:
        for image, objects in scenes:
            start = time.perf_counter()
            recognizer.enroll_scene(image, objects)
            recognizer.detect(image)
            durations.append(time.perf_counter() - start)
    return durations


def list_labeled(recognizer, scenes, name=None):
    """Return, for each true box of `scenes` (of the class `name`, if given), whether it gets any label."""
    is_labeled = []
    for image, objects in scenes:
        if expected := [[*box] for object_name, box in objects if name in (None, object_name)]:
            boxes = np.array([[*item.box] for item in recognizer.detect(image) if item.label]).reshape(-1, 4)
            is_labeled += (compute_ious(np.array(expected), boxes) >= 0.5).any(axis=1).tolist()
    return is_labeled


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    directories = sorted(path.parent for path in parser.parse_args().data.glob("scenes/*/test"))
    queries = {directory.name: read_scenes(directory / "test", QUERY_COUNT) for directory in directories}
    print("| set | most boxes | enroll: median | slowest | near | far |\n|---|---|---|---|---|---|")
    slowest = 0
    for directory in directories:
        scenes, near = select_scenes(read_scenes(directory / "teach")), []
        with tempfile.TemporaryDirectory() as temporary_directory:
            durations = time_enrollment(Path(temporary_directory, "all.db"), scenes)
            with Recognizer.open(Path(temporary_directory, "all.db")) as recognizer:
                others = [scene for name, group in queries.items() if name != directory.name for scene in group[:5]]
                far, names = list_labeled(recognizer, others), list(recognizer.classes())
            for index, held_out in enumerate(names[:HELD_OUT_CLASS_COUNT]):
                with Recognizer.open(Path(temporary_directory, f"{index}.db")) as recognizer:
                    recognizer.enroll_scenes(scenes)
                    recognizer.delete(held_out)
                    near += list_labeled(recognizer, queries[directory.name], held_out)
        slowest, box_count = max(slowest, *durations), max(len(objects) for _, objects in scenes)
        print(
            f"| `{directory.name}` | {box_count} | {statistics.median(durations):.2f} s | {max(durations):.2f} s "
            f"| {sum(near)} of {len(near)} | {sum(far)} of {len(far)} |",
            flush=True,
        )
    sys.exit(int(slowest > MAX_ENROLL_SECONDS))


if __name__ == "__main__":
    main()
