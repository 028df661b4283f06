"""A fine-tuned network as a model directory, unless the starting network is as accurate."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgefsl.evaluation.held_out import HeldOutSet, is_more_accurate
from edgefsl.export.from_torch.graph import convert_to_onnx
from edgefsl.graph.editing import simplify_graph
from edgefsl.graph.int8_cpu import quantize_for_cpu
from edgefsl.models.channel_ranges import measure_channel_ranges
from edgefsl.models.directory import write_model_directory
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.models.manifest import TrainingProvenance, build_manifest
from edgefsl.models.pretrained import PRETRAINED_MODELS
from edgefsl.training.tuning.pipeline import TuningResult
from edgefsl.training.tuning.recipe import TuningRecipe

_RANGE_IMAGE_COUNT = 200


@dataclass(frozen=True)
class TuningReport:
    """Errors are in percent, on the held-out classes, with the graph that a CPU runs."""

    start_error: float
    tuned_error: float
    is_tuned: bool  # whether the directory holds the tuned network; otherwise it holds the starting one
    held_out_classes: int
    ways: int
    shots: int


def write_tuned_model(directory: Path, recipe: TuningRecipe, result: TuningResult) -> TuningReport:
    start_model, held_out = PRETRAINED_MODELS[recipe.model], result.held_out
    start_graph, start_manifest = start_model.load_graph()
    origin = TrainingProvenance(
        method="fine-tuning", seen_classes=result.trained_classes, protocol="standard", seed=recipe.seed
    )
    start_metadata = start_manifest.model_copy(update={"origin": origin})
    metadata = start_metadata.model_copy(
        update={
            "name": f"{recipe.model}-tuned",
            "credit": f"{start_manifest.credit} Fine-tuned on {Path(recipe.data).absolute().name}.",
            "centre": [round(value, 6) for value in result.center.tolist()],
        }
    )
    model = simplify_graph(convert_to_onnx(result.network, metadata.input_size))
    graph, cpu_graph = model.SerializeToString(), None
    if start_model.quantization_version:
        images = result.sample_images[:: math.ceil(len(result.sample_images) / _RANGE_IMAGE_COUNT)]
        cpu_graph = quantize_for_cpu(model, measure_channel_ranges(graph, images)).SerializeToString()
    tuned_model = EmbeddingModel(str(directory), cpu_graph or graph, build_manifest(graph, metadata))
    accuracies = _measure_accuracies(tuned_model, held_out)
    start_accuracies = _measure_accuracies(EmbeddingModel(recipe.model, *start_model.load_graph("cpu_int8")), held_out)
    is_tuned = not recipe.require_gain or is_more_accurate(accuracies, start_accuracies)
    if is_tuned:
        write_model_directory(directory, graph, metadata, cpu_graph=cpu_graph)
    else:
        start_model.write_directory(directory, start_graph, start_metadata)
    return TuningReport(
        start_error=round(100 - float(start_accuracies.mean()), 2),
        tuned_error=round(100 - float(accuracies.mean()), 2),
        is_tuned=is_tuned,
        held_out_classes=len(held_out.pool_rows),
        ways=held_out.way_count,
        shots=held_out.shot_count,
    )


def _measure_accuracies(model: EmbeddingModel, held_out: HeldOutSet) -> np.ndarray:
    embeddings = held_out.embed_images(model.embed_images)
    return held_out.measure_accuracies(embeddings, model.manifest.matcher, model.center, model.manifest.head)
