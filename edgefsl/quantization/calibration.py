"""Post-training quantization of an FP32 model to an INT8 model directory, with an accuracy check."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from edgefsl.api import open_inner_loop
from edgefsl.errors import InputError, ModelError
from edgefsl.evaluation.episodic import compute_episode_accuracies
from edgefsl.export.pipeline import convert_for_profile
from edgefsl.export.profile import Profile
from edgefsl.graph.inspection import get_precision
from edgefsl.graph.lint import check_graph
from edgefsl.graph.tensors import INPUT_NAME
from edgefsl.models.directory import read_checkpoint, require_empty_directory, write_model_directory
from edgefsl.models.embedding_model import EmbeddingModel, resolve_model
from edgefsl.models.manifest import build_manifest
from edgefsl.progress import ProgressTracker, track_silently
from edgefsl.quantization.config import CalibrationConfig
from edgefsl.quantization.qdq import insert_qdq_nodes
from edgefsl.quantization.ranges import Batch, measure_ranges
from edgefsl.quantization.samples import CalibrationSamples
from edgefsl.quantization.sensitivity import compute_drift, compute_embeddings, select_robust_layers

_BATCH_SIZE = 8
_SENSITIVITY_BATCH_COUNT = 4


@dataclass(frozen=True)
class CalibrationReport:
    """Field names are the keys of `calibrate --json`."""

    int8_layers: int
    float_layers: list[str]
    drift: float
    before: float  # one-shot accuracy in FP32, in percent
    after: float  # the same in INT8
    ways: int
    episodes: int
    labelled: bool


def calibrate_model(
    source: str,
    load_samples: Callable[[int], CalibrationSamples],
    output_directory: Path,
    config: CalibrationConfig,
    track: ProgressTracker = track_silently,
) -> CalibrationReport:
    """Write an INT8 copy of the model `source` to `output_directory`. `load_samples` receives the input size.

    Raise ModelError, and write nothing, if one-shot accuracy drops by more than `config.max_loss` points.
    """
    require_empty_directory(output_directory)
    fp32_model = EmbeddingModel(*resolve_model(source), inner_loop_loader=open_inner_loop)
    fp32_model.check_adaptable()
    fp32_graph, adapter = onnx.load_from_string(fp32_model.graph), fp32_model.manifest.adapter
    if (precision := get_precision(fp32_graph)) != "fp32":
        raise InputError(f"expected an fp32 model, but {source} is {precision}. Export it with --precision fp32.")
    fp32_graph = convert_for_profile(fp32_graph, Profile(), keep_weights=fp32_model.manifest.has_adapted_weights)
    samples = load_samples(fp32_model.input_size)
    episodes = samples.sample_episodes(config.episodes, config.seed)
    batches = _build_batches(fp32_model, samples, episodes, config)

    ranges = measure_ranges(fp32_graph, batches, config.method, config.percentile)
    int8_ranges = select_robust_layers(fp32_graph, ranges, batches[:_SENSITIVITY_BATCH_COUNT], config.max_drift, track)
    int8_graph = insert_qdq_nodes(fp32_graph, int8_ranges)
    check_graph(int8_graph)
    actual, expected = compute_embeddings(int8_graph, batches), compute_embeddings(fp32_graph, batches)
    center = fp32_model.center + (actual - expected).mean(axis=0)
    metadata = fp32_model.manifest.model_copy(update={"precision": "int8", "centre": center.tolist()})
    serialized_graph = int8_graph.SerializeToString()
    manifest = build_manifest(serialized_graph, metadata)
    int8_model = EmbeddingModel(fp32_model.reference, serialized_graph, manifest, inner_loop_loader=open_inner_loop)

    fp32_accuracy = float(compute_episode_accuracies(fp32_model, samples.images, episodes, 1, track).mean())
    int8_accuracy = float(compute_episode_accuracies(int8_model, samples.images, episodes, 1, track).mean())
    if fp32_accuracy - int8_accuracy > config.max_loss:
        raise ModelError(
            f"in INT8, one-shot accuracy drops from {fp32_accuracy:.1f}% to {int8_accuracy:.1f}%, and max_loss is "
            f"{config.max_loss:g} points. Nothing was written. Try more images, another --method, or a lower "
            "max_drift in a recipe, which keeps more layers in float. Or use FP16."
        )
    checkpoint = read_checkpoint(Path(fp32_model.reference), adapter)
    write_model_directory(output_directory, serialized_graph, metadata, checkpoint)
    return CalibrationReport(
        int8_layers=len(int8_ranges),
        float_layers=[name for name in ranges if name not in int8_ranges],
        drift=compute_drift(actual, expected),
        before=fp32_accuracy,
        after=int8_accuracy,
        ways=episodes.shape[1],
        episodes=len(episodes),
        labelled=samples.is_labeled,
    )


def _build_batches(
    model: EmbeddingModel, samples: CalibrationSamples, episodes: np.ndarray, config: CalibrationConfig
) -> list[Batch]:
    """Return engine inputs for shuffled images. Adapter inputs come from a different episode in each batch."""
    image_indices = np.random.default_rng(config.seed).permutation(len(samples.images))[: config.photos]
    batches: list[Batch] = []
    for batch_index, start in enumerate(range(0, len(image_indices), _BATCH_SIZE)):
        adapted_model = model
        if model.inputs:
            shots = samples.images[episodes[batch_index % len(episodes), :, 0]]
            adaptation = model.compute_adaptation(shots, np.ones(len(shots), int))
            adapted_model = model.apply_adaptation(adaptation, recenter=False)
        images = samples.images[image_indices[start : start + _BATCH_SIZE]]
        batches.append({INPUT_NAME: images, **adapted_model.inputs})
    return batches
