"""Write docs/detection.jpg: the output of `edgefsl detect --save` on a photo that was not enrolled.

    python benchmarks/detection_picture.py DATA

DATA contains scenes/chess, from Roboflow's Chess Pieces data set (public domain). It also prints the true counts.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cv2

from edgefsl import Recognizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from media import read_annotations

OUTPUT_PATH = Path(__file__).parents[1] / "docs/detection.jpg"
ENROLLED_FILES, TEST_FILE = ("000.jpg", "001.jpg", "003.jpg", "005.jpg", "009.jpg"), "019.jpg"
SCALE = 2  # the photo is enlarged first, so that the captions are sharp
JPEG_QUALITY = 82


def read_objects(directory):
    """Return the objects of each file. Both colors of a piece form one class, which keeps the captions short."""
    return {
        path.name: [(name.partition("-")[2], box) for name, box in objects]
        for path, objects in read_annotations(directory).items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    teach_directory, test_directory = (parser.parse_args().data / "scenes/chess" / name for name in ("teach", "test"))
    objects = read_objects(teach_directory)
    with tempfile.TemporaryDirectory() as directory:
        gallery_path, image_path = Path(directory, "gallery.db"), Path(directory, "chess.png")
        with Recognizer.open(gallery_path) as recognizer:
            recognizer.enroll_scenes([(teach_directory / name, objects[name]) for name in ENROLLED_FILES])
        image = cv2.imread(str(test_directory / TEST_FILE))
        cv2.imwrite(str(image_path), cv2.resize(image, None, fx=SCALE, fy=SCALE, interpolation=cv2.INTER_CUBIC))
        arguments = "detect", image_path, "--save", directory, "--gallery", gallery_path
        subprocess.run([sys.executable, "-m", "edgefsl", *arguments], check=True)
        annotated = cv2.imread(str(Path(directory, "chess.annotated.jpg")))
    cv2.imwrite(str(OUTPUT_PATH), annotated, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    print("True counts:", dict(sorted(Counter(name for name, _ in read_objects(test_directory)[TEST_FILE]).items())))


if __name__ == "__main__":
    main()
