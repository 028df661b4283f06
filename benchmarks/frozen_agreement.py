"""Check the difference that `export --gallery` states against the difference on test images.

    python benchmarks/frozen_agreement.py DIR

DIR holds SET/teach/CLASS/ and SET/test/CLASS/. Each set is enrolled whole with the default settings, and frozen.
"""

import argparse
import tempfile
from pathlib import Path

from edgefsl import Recognizer
from edgefsl.datasets.open_set import read_image_sets
from edgefsl.export.agreement import AnswerDifference, compare_answers, measure_difference
from edgefsl.export.freeze import freeze_gallery
from edgefsl.export.profile import Profile
from edgefsl.recognizer.shot_loader import load_region


def format_difference(difference: AnswerDifference) -> str:
    return (
        f"{difference.label_mismatch_percent:.1f}% of {difference.image_count} labels "
        f"({difference.labeled_count} labeled), scores {difference.mean_score_difference:.3f} on average, "
        f"{difference.max_score_difference:.2f} at most"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, metavar="DIR")
    for image_set in read_image_sets(parser.parse_args().directory):
        with (
            tempfile.TemporaryDirectory() as directory,
            Recognizer.open(Path(directory, "gallery.db"), engine="onnxruntime") as recognizer,
        ):
            recognizer.enroll_many(image_set.support)
            frozen, size = freeze_gallery(recognizer, Profile()), recognizer.model.input_size
            queries = [load_region(path, None, size) for paths in image_set.queries.values() for path in paths]
            print(f"{image_set.name}\n  stated: {format_difference(measure_difference(frozen, recognizer))}")
            matches = recognizer.match_many([(query, None) for query in queries])
            actual = compare_answers(frozen, queries, matches, recognizer.model.manifest.precision)
            print(f"  actual: {format_difference(actual)}", flush=True)


if __name__ == "__main__":
    main()
