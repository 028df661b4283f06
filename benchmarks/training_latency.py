"""The latency per frame in ONNX Runtime, on one thread, of every checkpoint's exported graph with five classes.

python benchmarks/training_latency.py models/mini-imagenet-conv4-32-proto*.safetensors
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edgefsl.api import load_model
from edgefsl.export.model_directory import export_model_directory
from edgefsl.export.profile import Profile
from edgefsl.graph.tensors import INPUT_NAME, OUTPUT_NAME

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

CLASS_COUNT, ROUND_COUNT, FRAMES_PER_ROUND = 5, 40, 50


def build_inference(checkpoint_path: Path) -> Callable[[], object]:
    """Export `checkpoint_path`, adapt it to random support images, and return a function that embeds one frame."""
    with tempfile.TemporaryDirectory() as directory:
        export_model_directory(str(checkpoint_path), Path(directory), Profile())
        model = load_model(directory, "onnxruntime")
        images = np.random.default_rng(0).integers(
            256, size=(CLASS_COUNT + 1, model.input_size, model.input_size, 3), dtype="uint8"
        )
        model = model.apply_adaptation(model.compute_adaptation(images[1:], np.ones(CLASS_COUNT, int)))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.graph, options, providers=["CPUExecutionProvider"])
    inputs = {INPUT_NAME: images[:1], **model.inputs}
    return lambda: session.run([OUTPUT_NAME], inputs)


def main(checkpoint_paths: list[Path]) -> None:
    inferences = {path: build_inference(path) for path in checkpoint_paths}
    durations: dict[Path, list[float]] = {path: [] for path in checkpoint_paths}
    for _ in range(ROUND_COUNT):  # interleaved, so that background load affects all models equally
        for path, run_inference in inferences.items():
            for _ in range(FRAMES_PER_ROUND):
                start_time = time.perf_counter()
                run_inference()
                durations[path].append(time.perf_counter() - start_time)
    for path in checkpoint_paths:
        print(f"{path.stem}: {1000 * statistics.median(durations[path]):.3f} ms")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
