"""Compare the project's INT8 quantizer for CPUs with ONNX Runtime's `quantize_static`, on the model `fast`.

    python benchmarks/cpu_quantizers.py DATA --out models/

DATA holds mini-imagenet/ and field/. Every quantizer is calibrated on the same mosaics of miniImageNet's training
classes. The table has the cosine similarity of centered embeddings to FP32 on the tuning sets, and the latency at batch
size 1, with the variants interleaved in one process. `--out` receives one model directory per variant, for measuring
few-shot error.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.graph.tensors import INPUT_NAME, OUTPUT_NAME
from edgefsl.imaging.decoding import find_images, read_image
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.models.directory import write_model_directory
from edgefsl.models.pretrained import PRETRAINED_MODELS
from edgefsl.quantization.activation_ranges import build_calibration_images

# isort: split
from onnxruntime import quantization  # must follow the import of graph.ort, which disables telemetry

TUNING_SETS = ("grocery", "hands", "toys", "steel")
IMAGES_PER_SET = 50
CALIBRATION_BATCH_SIZE = 8
TIMING_ROUND_COUNT, RUNS_PER_ROUND = 40, 10

# name: (format, percentile or None for min-max, reduce_range). reduce_range uses 7-bit weights, which an x86 CPU
# without VNNI needs to avoid saturation.
VARIANTS = {
    "qdq-minmax-7bit": (quantization.QuantFormat.QDQ, None, True),
    "qdq-99.999-7bit": (quantization.QuantFormat.QDQ, 99.999, True),
    "qdq-99.99-7bit": (quantization.QuantFormat.QDQ, 99.99, True),
    "qdq-99.9-7bit": (quantization.QuantFormat.QDQ, 99.9, True),
    "qdq-99.99-8bit": (quantization.QuantFormat.QDQ, 99.99, False),
    "qoperator-99.99-7bit": (quantization.QuantFormat.QOperator, 99.99, True),
    "qoperator-99.99-8bit": (quantization.QuantFormat.QOperator, 99.99, False),
}


class BatchReader(quantization.CalibrationDataReader):
    """Supports `CalibStridedMinMax`, which calibrates on one slice at a time and so bounds memory use."""

    def __init__(self, images: np.ndarray) -> None:
        self._batches = [{INPUT_NAME: batch} for batch in np.split(images, len(images) // CALIBRATION_BATCH_SIZE)]
        self.set_range(0, len(self))

    def __len__(self) -> int:
        return len(self._batches)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._iterator = iter(self._batches[start_index:end_index])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._iterator, None)


def quantize_with_onnxruntime(graph: bytes, images: np.ndarray, variant: str) -> bytes:
    """Quantize the convolutions, residual sums and projection: uint8 activations, per-channel int8 weights."""
    quant_format, percentile, reduce_range = VARIANTS[variant]
    methods = quantization.CalibrationMethod
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        output_path = Path(directory, "model.onnx")
        quantization.quantize_static(
            onnx.load_from_string(graph),
            output_path,
            BatchReader(images),
            quant_format=quant_format,
            op_types_to_quantize=["Conv", "Relu", "Add", "MatMul"],
            per_channel=True,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            calibrate_method=methods.Percentile if percentile else methods.MinMax,
            extra_options={"CalibPercentile": percentile, "CalibStridedMinMax": 1},
        )
        return output_path.read_bytes()


def load_tuning_images(data_directory: Path, size: int) -> np.ndarray:
    rng, images = np.random.default_rng(0), []
    for name in TUNING_SETS:
        paths = find_images(data_directory / "field" / name / "teach")
        images += [
            resize_to_square(read_image(paths[index]), size) for index in rng.permutation(len(paths))[:IMAGES_PER_SET]
        ]
    return np.array(images)


def compute_normalized_embeddings(engine: OnnxEngine, images: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return the centered, L2-normalized embeddings (N, D) that the matchers compare."""
    embeddings = np.concatenate([engine.run({INPUT_NAME: image[None]})[OUTPUT_NAME] for image in images]) - center
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def measure_latencies(engines: dict[str, OnnxEngine], image: np.ndarray) -> dict[str, list[float]]:
    """Return each engine's latencies in milliseconds. Rounds alternate, so that background load affects all alike."""
    latencies: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(TIMING_ROUND_COUNT):
        for name, engine in engines.items():
            for _ in range(RUNS_PER_ROUND):
                start = time.perf_counter()
                engine.run({INPUT_NAME: image[None]})
                latencies[name].append(1000 * (time.perf_counter() - start))
    return latencies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, dest="output_directory")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()

    fp32_graph, manifest = PRETRAINED_MODELS["fast"].load_graph()
    size, center = manifest.input_size, np.array(manifest.centre)
    images = build_calibration_images(find_images(args.data / "mini-imagenet/train"), size)
    graphs = {"fp32": fp32_graph, "edgefsl": PRETRAINED_MODELS["fast"].load_graph("cpu_int8")[0]}
    graphs |= {variant: quantize_with_onnxruntime(fp32_graph, images, variant) for variant in args.variants}
    if args.output_directory:
        for name, graph in graphs.items():
            write_model_directory(args.output_directory / name, fp32_graph, manifest, cpu_graph=graph)

    engines = {name: OnnxEngine(graph) for name, graph in graphs.items()}
    tuning_images = load_tuning_images(args.data, size)
    embeddings = {
        name: compute_normalized_embeddings(engine, tuning_images, center) for name, engine in engines.items()
    }
    latencies = measure_latencies(engines, tuning_images[0])
    print("| Quantizer | Mean cosine | Minimum cosine | Median ms | Minimum ms |\n|---|---|---|---|---|")
    for name in engines:
        cosines = (embeddings[name] * embeddings["fp32"]).sum(axis=1)
        timings = f"{np.median(latencies[name]):.2f} | {min(latencies[name]):.2f}"
        print(f"| {name} | {cosines.mean():.3f} | {cosines.min():.3f} | {timings} |")


if __name__ == "__main__":
    main()
