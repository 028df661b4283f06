"""Build and run TensorRT engines through the product, and compare each with ONNX Runtime. It needs a GPU.

    python benchmarks/tensorrt_engines.py [--images DIR] [--adapter-model PATH] [--out DIR] [--jobs N]

It covers `fast`, `accurate`, a model with an adapter and a frozen recognizer, each in FP32, FP16 and INT8. It then runs
`doctor`, `demo` and `bench`. It exits with 1 if any step fails.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import onnx

from edgefsl import Recognizer, demo
from edgefsl.api import load_model
from edgefsl.engines.comparison import TOLERANCES, measure_relative_error
from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.engines.tensorrt.cache import CachedEngine
from edgefsl.engines.verification import compare_graph_outputs
from edgefsl.graph.tensors import INPUT_NAME
from edgefsl.imaging.decoding import find_images_by_class, read_image
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.imaging.video_source import VideoSource
from edgefsl.models.embedding_model import resolve_model

PRECISIONS = ("fp32", "fp16", "int8")
ADAPTER_CHECKPOINT = Path(__file__).parents[1] / "models" / "mini-imagenet-conv4-32-proto-graph.safetensors"
CLASS_COUNT, SHOT_COUNT, QUERY_COUNT = 8, 5, 8
MIN_SAME_NEAREST = {"fp32": 0.95, "fp16": 0.95, "int8": 0.85}  # fraction of queries; a near tie may go either way
# Every layer is quantised, whatever that costs in accuracy: the engines are compared on the same graph.
INT8_RECIPE = "photos = 32\nepisodes = 2\nmax_drift = 1000.0\nmax_loss = 100.0\n"


def run_cli(*arguments):
    command = [sys.executable, "-m", "edgefsl", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(
            f"{' '.join(command[2:])} exited with {process.returncode}:\n{process.stdout}{process.stderr}"
        )
    return process.stdout


def draw_classes(directory):
    """Write one directory of frames for each of the demo's objects."""
    for seed, (name, paint) in enumerate((demo.KNOWN_OBJECTS | demo.UNKNOWN_OBJECTS).items()):
        (directory / name).mkdir(parents=True)
        with VideoSource(demo.draw_clip(directory.parent / f"{seed}.avi", paint, 1, seed)) as source:
            for frame in source:
                cv2.imwrite(str(directory / name / f"{frame.index:02}.png"), frame.image)
    return directory


def split_images(directory):
    """Return the shots of each class, and the query paths. The last class is never enrolled."""
    classes = list(find_images_by_class(directory).items())[:CLASS_COUNT]
    shots_by_class = {name: paths[::2][:SHOT_COUNT] for name, paths in classes[:-1]}
    return shots_by_class, [path for _, paths in classes for path in paths[1::2][:QUERY_COUNT]]


def export_precisions(source, image_directory, output_directory):
    """Return a model directory for each precision."""
    directories = {precision: output_directory / precision for precision in PRECISIONS}
    run_cli("export", source, "--out", directories["fp32"])
    run_cli("export", directories["fp32"], "--out", directories["fp16"], "--precision", "fp16")
    (recipe := output_directory / "int8.toml").write_text(INT8_RECIPE)
    run_cli(
        "calibrate", directories["fp32"], "--images", image_directory, "--recipe", recipe, "--out", directories["int8"]
    )
    return directories


def build_engine(model_path):
    start = time.perf_counter()
    target = json.loads(run_cli("build", model_path, "--rebuild", "--json"))["target"]
    return {"target": target, "build_seconds": round(time.perf_counter() - start, 1)}


def compare_answers(actual, expected):
    """Each argument maps `nearest`, `label` and `score` to an array with one value for each query."""
    same_nearest = actual["nearest"] == expected["nearest"]
    return {
        "queries": len(same_nearest),
        "same_nearest": float(same_nearest.mean()),
        "same_label": float((actual["label"] == expected["label"]).mean()),
        "max_score_difference": float(np.abs(actual["score"] - expected["score"]).max()),
    }


def check_model(model_directory, shots_by_class, query_paths):
    """Enrol and recognise with each engine, in a gallery of its own."""
    result, answers, embeddings = build_engine(model_directory), [], []
    for engine in ("tensorrt", "onnxruntime"):
        with Recognizer.open(
            model_directory.with_suffix(f".{engine}.db"), model_directory, engine=engine
        ) as recognizer:
            recognizer.enroll_many(shots_by_class)
            matches = [recognizer.match(path) for path in query_paths]
            embeddings.append(
                recognizer.get_classifier().model.embed_images([read_image(path) for path in query_paths])
            )
        answers.append({key: np.array([getattr(m, key) for m in matches]) for key in ("nearest", "label", "score")})
    return result | {"error": measure_relative_error(*embeddings)} | compare_answers(*answers)


def check_frozen_recognizer(model_directory, shots_by_class, query_paths):
    gallery_path, frozen_path = model_directory.with_suffix(".frozen.db"), model_directory.with_suffix(".onnx")
    with Recognizer.open(gallery_path, model_directory, engine="onnxruntime") as recognizer:
        recognizer.enroll_many(shots_by_class)
        size = recognizer.model.input_size
    run_cli("export", "--gallery", gallery_path, "--out", frozen_path)
    result, model = build_engine(frozen_path), onnx.load(frozen_path)
    inputs = {INPUT_NAME: np.array([resize_to_square(read_image(path), size) for path in query_paths])}
    with closing(CachedEngine(model.SerializeToString(), EngineLimits()).open_engine()) as engine:
        actual, expected = engine.run(inputs), OnnxEngine(model.SerializeToString()).run(inputs)
    return result | {"error": compare_graph_outputs(model, actual, expected)} | compare_answers(actual, expected)


def run_check(name, precision, check, *arguments):
    try:
        result = check(*arguments)
        passed = result["error"] <= TOLERANCES[precision] and result["same_nearest"] >= MIN_SAME_NEAREST[precision]
    except Exception:
        result, passed = {"failure": traceback.format_exc(limit=-2)}, False
    record = {"model": name, "precision": precision, "passed": passed} | result
    print(json.dumps(record), flush=True)
    return record


def run_command(*arguments):
    try:
        output, passed = run_cli(*arguments), True
    except RuntimeError as error:
        output, passed = str(error), False
    print(f"\n$ edgefsl {' '.join(arguments)}\n{output}", flush=True)
    return {"command": arguments, "passed": passed, "output": output}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="one subdirectory of photos for each class; default: drawn images")
    parser.add_argument(
        "--adapter-model",
        default=ADAPTER_CHECKPOINT,
        help="a checkpoint, which needs torch, or an FP32 model directory exported from one",
    )
    parser.add_argument("--out", type=Path, help="write every result to this JSON file")
    parser.add_argument("--jobs", type=int, default=1, help="checks that run at once; timings always run alone")
    options = parser.parse_args()
    load_model("fast", "tensorrt")  # fails at once, with the reason, where TensorRT cannot run
    resolve_model("accurate")

    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(options.jobs) as pool:
        root = Path(temporary_directory)
        image_directory = options.images or draw_classes(root / "images")
        images = split_images(image_directory)
        sources = {"fast": "fast", "adapter": options.adapter_model, "accurate": "accurate"}
        exports = {
            name: pool.submit(export_precisions, path, image_directory, root / name) for name, path in sources.items()
        }
        checks = [(name, name, check_model) for name in sources] + [("frozen fast", "fast", check_frozen_recognizer)]
        futures = [
            pool.submit(run_check, name, precision, check, directory, *images)
            for name, source_name, check in checks
            for precision, directory in exports[source_name].result().items()
        ]
        records = [future.result() for future in futures]
        records.append(run_command("doctor", "--engine", "tensorrt"))
        records.append(run_command("demo", "--engine", "tensorrt"))
        models = ("--model", "fast", "--model", str(root / "fast" / "int8"), "--model", "accurate")
        records.append(run_command("bench", *models, "--engine", "tensorrt", "--frames", "300"))
        records.append(run_command("bench", "--model", "fast", "--engine", "onnxruntime", "--frames", "300"))
    if options.out:
        options.out.write_text(json.dumps(records, indent=1))
    failure_count = sum(not record["passed"] for record in records)
    print(f"{len(records) - failure_count} passed, {failure_count} failed")
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
