"""The accuracy of each checkpoint's exported models, relative to torch on the same episodes.

    python benchmarks/export_accuracy.py DATA models/*.safetensors --episodes 100

DATA holds mini-imagenet/ and omniglot/. INT8 is calibrated on training classes, with the default recipe. The exit
status is 1 if a difference exceeds the tolerance for its precision.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from edgefsl.api import load_model
from edgefsl.datasets.splits import Dataset
from edgefsl.evaluation.model_directory import evaluate_model
from edgefsl.evaluation.protocol import EvaluationConfig
from edgefsl.export.model_directory import export_model_directory
from edgefsl.export.profile import Profile
from edgefsl.quantization.calibration import calibrate_model
from edgefsl.quantization.config import CalibrationConfig
from edgefsl.quantization.samples import load_image_samples
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.evaluation import evaluate_checkpoint

TOLERANCES = {"fp32": 0.3, "fp16": 0.5, "int8": 1.5}  # percentage points
# The default recipe with a minimal accuracy check, since this script measures accuracy itself.
CALIBRATION_CONFIG = CalibrationConfig(episodes=16, max_loss=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--episodes", type=int, default=600)
    args = parser.parse_args()

    print("| Checkpoint | Episodes | torch | FP32 | FP16 | INT8 | Layers in INT8 |\n|---|---|---|---|---|---|---|")
    config, failures = EvaluationConfig(episodes=args.episodes), []
    for path in args.checkpoints:
        checkpoint = Checkpoint.load(path)
        data_directory = args.data / Path(checkpoint.recipe.data.path).name
        reference = evaluate_checkpoint(checkpoint, data_directory, config, "cpu")
        split = Dataset(data_directory, checkpoint.recipe.data.protocol, checkpoint.recipe.seed).get_split("train")
        class_paths = [image_class.image_paths for image_class in split.classes]
        load_samples = partial(load_image_samples, split.title, class_paths, seed=0)
        with tempfile.TemporaryDirectory() as temporary_directory:
            directories = {precision: Path(temporary_directory, precision) for precision in TOLERANCES}
            export_model_directory(str(path), directories["fp32"], Profile())
            export_model_directory(str(directories["fp32"]), directories["fp16"], Profile(precision="fp16"))
            report = calibrate_model(str(directories["fp32"]), load_samples, directories["int8"], CALIBRATION_CONFIG)
            differences = {}  # (mean, half-width of the 95% interval)
            for precision, directory in directories.items():
                evaluation = evaluate_model(load_model(directory, "onnxruntime"), data_directory, config)
                differences[precision] = evaluation.compute_paired_difference(reference)
        cells = [
            path.stem,
            str(reference.score.episodes),
            f"{reference.score.accuracy:.2f}",
            f"{differences['fp32'][0]:+.2f}",
            f"{differences['fp16'][0]:+.2f}",
            "{:+.2f} ± {:.2f}".format(*differences["int8"]),
            f"{report.int8_layers} of {report.int8_layers + len(report.float_layers)}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        for precision, (difference, _) in differences.items():
            if abs(difference) > TOLERANCES[precision]:
                failures.append(f"{path.stem} in {precision}")
    sys.exit(f"the difference from torch exceeds the tolerance: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
