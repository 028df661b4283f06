"""Building and verifying a TensorRT engine ahead of its first use."""

import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.tensorrt import libraries
from edgefsl.engines.tensorrt.builder import ProgressCallback
from edgefsl.engines.tensorrt.cache import CachedEngine
from edgefsl.engines.verification import count_labeled_probes, get_input_size
from edgefsl.errors import InputError, ModelError
from edgefsl.filesystem import write_atomically
from edgefsl.graph.inspection import get_inputs, get_shape, read_graph
from edgefsl.graph.tensors import INPUT_NAME
from edgefsl.imaging.decoding import find_images, read_image
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.models.embedding_model import resolve_model
from edgefsl.models.pretrained import DETECTOR
from edgefsl.models.proposal_network import resolve_proposal_network

MAX_VERIFICATION_IMAGES = 48  # ONNX Runtime computes the reference outputs in one batch


@dataclass(frozen=True)
class BuildResult:
    engine_path: Path
    target: str  # the TensorRT release and the GPU
    image_count: int  # the user's images that the engine was verified on
    labeled_count: int | None  # probes that got a label; None if not verified, or not a frozen recognizer


def build_engine(
    model: str,
    output_path: Path | None = None,
    verify: bool = True,
    rebuild: bool = False,
    progress: ProgressCallback | None = None,
    image_directory: Path | None = None,
) -> BuildResult:
    """Build and cache the engine of `model`: a pretrained model, a model directory, a frozen recognizer or "detector".

    `output_path` receives a copy. With `image_directory`, even a cached engine is verified, on those images too.
    """
    if output_path and output_path.exists():
        raise InputError(f"{output_path} exists. Name a new file.")
    if image_directory and not verify:
        raise InputError("--images is for verification, which --no-verify skips. Pass only one of them.")
    libraries.import_tensorrt()
    if verify:
        try:
            libraries.open_gpu().close()
        except ModelError as error:
            raise ModelError(f"{error} To build an engine without running it, add --no-verify.") from None
    graph, limits = _load_graph(model)
    images = _read_images(image_directory, get_input_size(onnx.load_from_string(graph))) if image_directory else None
    cached_engine, labeled_count = CachedEngine(graph, limits, progress), None
    if verify:
        with closing(cached_engine.open_engine(rebuild, images)) as engine:
            labeled_count = count_labeled_probes(engine, graph, images)
    plan = cached_engine.get_plan(rebuild and not verify)
    if output_path:
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_bytes(plan)
    image_count = 0 if images is None else len(images)
    return BuildResult(output_path or cached_engine.path, cached_engine.target, image_count, labeled_count)


def _load_graph(model: str) -> tuple[bytes, EngineLimits]:
    if model == DETECTOR.name:
        graph, manifest = resolve_proposal_network("tensorrt")
        return graph, manifest.limits
    path = Path(model).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        _, graph, manifest = resolve_model(model, "tensorrt")
        return graph, manifest.limits
    frozen = read_graph(path)
    is_deepstream = any(entry.key == "edgefsl_deepstream" for entry in frozen.metadata_props)
    channel_axis = 1 if is_deepstream else 3
    channels = [(tensor.name, get_shape(tensor)[channel_axis : channel_axis + 1]) for tensor in get_inputs(frozen)]
    if channels != [(INPUT_NAME, [3])]:
        raise ModelError(f"{path} is not a frozen recognizer. To wrap it as a model: edgefsl export {path} --out DIR")
    return frozen.SerializeToString(), EngineLimits()


def _read_images(directory: Path, input_size: int) -> np.ndarray:
    """Read up to MAX_VERIFICATION_IMAGES, evenly spaced in path order, as (N, input_size, input_size, 3)."""
    paths = find_images(directory) if directory.is_dir() else []
    if not paths:
        raise InputError(f"--images expects a directory that contains images, and found none in {directory}.")
    step = math.ceil(len(paths) / MAX_VERIFICATION_IMAGES)
    return np.array([resize_to_square(read_image(path), input_size) for path in paths[::step]])
