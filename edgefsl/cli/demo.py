"""edgefsl demo"""

import shlex
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from edgefsl.cli.enroll import print_report
from edgefsl.cli.options import EngineOption, ModelOption, format_class_name
from edgefsl.cli.output import print_table, print_warning, stdout
from edgefsl.errors import ModelError

if TYPE_CHECKING:
    from edgefsl.api import Recognizer

_NEXT_COMMANDS = {
    "enroll mug --camera 0": "enroll from a camera",
    "enroll mug photos/": "or from images, or --source mug.mp4",
    "recognize photo.jpg": "recognize an image, a directory or a video",
    "detect photo.jpg --save .": "find and count the objects, and draw their boxes",
}


def demo(model: ModelOption = None, engine: EngineOption = None) -> None:
    """Enroll, recognize, find and count synthetic objects, in a temporary gallery. Needs no camera and no files."""
    from edgefsl.api import Recognizer
    from edgefsl.demo import enroll_demo_clips, recognize_demo_clips

    stdout.print(
        "The images in this demo are synthetic drawings. The enrollment, recognition and detection are the real ones."
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        Recognizer.open(Path(directory, "demo.db"), model, engine=engine or "auto") as recognizer,
    ):
        stdout.print("\nEnrolling two objects, from three seconds of video each:", style="bold")
        for report in enroll_demo_clips(recognizer, Path(directory)):
            print_report(report, recognizer.gallery.path)
        stdout.print("\nRecognizing new clips:", style="bold")
        print_table(
            {
                "object": result.object_name if result.expected else f"{result.object_name} (not enrolled)",
                "labels": ", ".join(
                    f"{format_class_name(label)} in {frame_count} of {len(result.matches)} frames"
                    for label, frame_count in Counter(match.label for match in result.matches).most_common()
                ),
                "median score": f"{statistics.median(match.score for match in result.matches):.2f}",
            }
            for result in recognize_demo_clips(recognizer, Path(directory))
        )
        stdout.print(f"A label needs a score of {recognizer.threshold:.2f}.")
        stdout.print("\nFinding and counting objects in a new scene, after enrolling one labeled scene:", style="bold")
        try:
            _print_counts(recognizer)
        except ModelError as error:  # a device with no network may have only the embedding model
            print_warning(f"detection is not available: {error}")
    program = "edgefsl" if shutil.which("edgefsl") or Path(sys.argv[0]).name != "edgefsl" else shlex.quote(sys.argv[0])
    stdout.print("\nNext, with your own objects:", style="bold")
    for command, description in _NEXT_COMMANDS.items():
        stdout.print(f"  {program} {command:27}# {description}")


def _print_counts(recognizer: "Recognizer") -> None:
    from edgefsl.demo import KNOWN_OBJECTS, SCENE_COUNTS, detect_demo_scene

    detections, rows = detect_demo_scene(recognizer), []
    for name, true_count in SCENE_COUNTS.items():
        label = name if name in KNOWN_OBJECTS else None
        centers = sorted(detection.box.center for detection in detections if detection.label == label)
        rows.append(
            {
                "object": name if label else f"{name} (not enrolled)",
                "in the scene": true_count,
                "found": f"{len(centers)} as {format_class_name(label)}",
                "at x,y": " ".join(f"{x:.0f},{y:.0f}" for x, y in centers),
            }
        )
    print_table(rows)
