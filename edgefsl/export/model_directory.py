"""Write a model directory from a checkpoint, a timm model, an ONNX embedding network or another model."""

import importlib.util
import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from edgefsl.engines.comparison import compare_outputs
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.engines.verification import generate_synthetic_inputs
from edgefsl.errors import InputError, ModelError
from edgefsl.export.from_onnx import OnnxInputSpec, wrap_onnx_model
from edgefsl.export.pipeline import TIMM_PREFIX, VERIFICATION_IMAGE_COUNT, ExportGraph, convert_for_profile
from edgefsl.export.profile import Profile
from edgefsl.graph.editing import replace_repeated_field
from edgefsl.graph.inspection import get_precision
from edgefsl.graph.lint import check_graph
from edgefsl.graph.tensors import OUTPUT_NAME
from edgefsl.imaging.decoding import find_images, read_image
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.matchers.classifier import check_matcher
from edgefsl.models.directory import read_checkpoint, require_empty_directory, write_model_directory
from edgefsl.models.embedding_model import EmbeddingModel, resolve_model
from edgefsl.models.manifest import Manifest, ModelMetadata, build_manifest
from edgefsl.models.pretrained import PRETRAINED_MODELS

_MIN_CENTER_IMAGE_COUNT, _MAX_CENTER_IMAGE_COUNT = 20, 512
_SYNTHETIC_CENTER_IMAGE_COUNT = 128

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportResult:
    manifest: Manifest
    error: float  # on synthetic images, as a fraction of the variation between them
    reference_name: str


def export_model_directory(
    source: str,
    output_directory: Path,
    profile: Profile,
    image_directory: Path | None = None,
    input_spec: OnnxInputSpec | None = None,
    matcher: str | None = None,
) -> ExportResult:
    """Export `source`. Nothing is written unless the graph reproduces the source's outputs and passes the lint.

    `image_directory` holds varied images, whose mean embedding becomes the center for the open-set score.
    `matcher` replaces the source's.
    """
    require_empty_directory(output_directory)
    overrides: dict[str, object] = {} if matcher is None else {"matcher": check_matcher(matcher)}
    if profile.limits:
        overrides["limits"] = profile.limits
    image_paths = _sample_image_paths(image_directory) if image_directory else []
    export_graph = _build_export_graph(source, profile, input_spec or OnnxInputSpec())
    adapter = export_graph.fields.get("adapter")
    model = convert_for_profile(export_graph.graph, profile, keep_weights=bool(adapter and adapter.replaces_weights))
    shapes = {name: ["batch", *values.shape[1:]] for name, values in export_graph.expected.items()}
    replace_repeated_field(
        model.graph.output,
        (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()),
    )
    check_graph(model, profile.opset)

    graph, precision = model.SerializeToString(), get_precision(model)
    try:
        actual = OnnxEngine(graph).run(export_graph.inputs)
        description = f"the export disagrees with {export_graph.reference_name}"
        relative_error = compare_outputs(actual, export_graph.expected, precision, description)
    except ModelError as error:
        advice = " Does the network accept a batch of any size?" if Path(source).suffix.lower() == ".onnx" else ""
        raise ModelError(f"{error} Nothing was written.{advice}") from None

    fields = (
        {"centre": [0.0] * export_graph.expected[OUTPUT_NAME].shape[1]} | export_graph.fields | {"precision": precision}
    )
    metadata = ModelMetadata.model_validate(fields | overrides)
    if image_paths or "centre" not in export_graph.fields:
        center = _compute_center(EmbeddingModel(source, graph, build_manifest(graph, metadata)), image_paths)
        metadata = metadata.model_copy(update={"centre": center})
    write_model_directory(output_directory, graph, metadata, export_graph.checkpoint)
    return ExportResult(build_manifest(graph, metadata), relative_error, export_graph.reference_name)


def has_torch() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "timm"))


def _build_export_graph(source: str, profile: Profile, input_spec: OnnxInputSpec) -> ExportGraph:
    path, is_timm = Path(source).expanduser(), source.startswith(TIMM_PREFIX)
    if not is_timm and path.suffix.lower() == ".onnx" and not path.is_dir():
        return wrap_onnx_model(path, input_spec)
    if input_spec != OnnxInputSpec(size=input_spec.size if is_timm else None):
        raise InputError("--mean, --std, --bgr and --output are for an ONNX file, and --size for that or timm:NAME.")
    if source in PRETRAINED_MODELS or path.is_dir():
        return _load_export_graph(source)
    if not (is_timm or path.is_file()):
        raise InputError(
            f"{source} does not exist. Pass a checkpoint, timm:NAME, an ONNX file, a model directory or the name of "
            "a pretrained model."
        )
    if not has_torch():
        raise ModelError(
            f"exporting {source} needs torch and timm. In the edgefsl repository, run: pip install '.[train]'"
        )
    from edgefsl.export.from_torch import methods

    if is_timm:
        return methods.export_timm_model(source.removeprefix(TIMM_PREFIX), input_spec.size, profile.opset)
    return methods.export_checkpoint(path, profile.opset)


def _load_export_graph(source: str) -> ExportGraph:
    reference, graph, manifest = resolve_model(source)
    engine, model = OnnxEngine(graph), onnx.load_from_string(graph)
    inputs = generate_synthetic_inputs(model, VERIFICATION_IMAGE_COUNT)
    fields = {name: getattr(manifest, name) for name in ModelMetadata.model_fields}
    return ExportGraph(
        model, fields, inputs, engine.run(inputs), source, read_checkpoint(Path(reference), manifest.adapter)
    )


def _sample_image_paths(directory: Path) -> list[Path]:
    image_paths = find_images(directory) if directory.is_dir() else []
    if len(image_paths) < _MIN_CENTER_IMAGE_COUNT:
        raise InputError(
            f"--images expects a directory of {_MIN_CENTER_IMAGE_COUNT} or more varied images, "
            f"and {directory} has {len(image_paths)}."
        )
    return image_paths[:: math.ceil(len(image_paths) / _MAX_CENTER_IMAGE_COUNT)]


def _compute_center(model: EmbeddingModel, image_paths: list[Path]) -> list[float]:
    """Return the mean embedding of `image_paths`, or of synthetic images if there are none."""
    size = model.input_size
    if image_paths:
        images = np.array([resize_to_square(read_image(path, size), size) for path in image_paths])
    else:
        log.info("The open-set score is centered on synthetic images. Varied real ones are better: pass --images DIR.")
        images = generate_synthetic_images(_SYNTHETIC_CENTER_IMAGE_COUNT, size)
    return [float(f"{value:.6g}") for value in model.embed_images(images).mean(axis=0)]
