"""From a fine-tuning recipe to the network that validates best on held-out classes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgefsl.datasets.images import Split
from edgefsl.datasets.splits import Dataset
from edgefsl.evaluation.held_out import HeldOutSet
from edgefsl.models.pretrained import PRETRAINED_MODELS
from edgefsl.networks.backbones.pretrained import PRETRAINED_INPUT_SIZE
from edgefsl.networks.heads import ProjectedBackbone
from edgefsl.networks.pretrained import load_pretrained_network
from edgefsl.networks.whitening import compute_scatter
from edgefsl.training.devices import ImageStore, create_embedder, move_to_device
from edgefsl.training.trainer import Trainer, TrainingContext
from edgefsl.training.tuning.recipe import TuningRecipe
from edgefsl.training.tuning.stage import TuningStage

_STATISTICS_IMAGE_COUNT = 2000  # training images for the center and the within-class scatter
_MAX_STATISTICS_IMAGES_PER_CLASS = 100


@dataclass(frozen=True)
class TuningResult:
    network: ProjectedBackbone
    center: np.ndarray  # the mean embedding of `sample_images`
    sample_images: np.ndarray  # (N, size, size, 3), of the training classes
    trained_classes: list[str]
    held_out: HeldOutSet


def tune_network(
    recipe: TuningRecipe, resume_path: Path, context: TrainingContext, restart: bool = False
) -> TuningResult:
    """Fine-tune `recipe.model`. The caller deletes `resume_path` after it has saved the result."""
    stage, start_weights = run_tuning_stage(recipe, resume_path, context, restart)
    return select_candidate(stage, start_weights, context)


def run_tuning_stage(
    recipe: TuningRecipe, resume_path: Path, context: TrainingContext, restart: bool
) -> tuple[TuningStage, dict[str, Tensor]]:
    """Return the trained stage, and its network's weights before training."""
    train_split, validation_split = Dataset(Path(recipe.data), seed=recipe.seed).get_tuning_splits()
    history = context.create_history(recipe.strip_directories(), train_split.fingerprint + validation_split.fingerprint)
    trainer = Trainer(context, history, resume_path, restart)
    held_out = HeldOutSet.load(validation_split, PRETRAINED_INPUT_SIZE, recipe.seed, context.track)
    context.report(
        f"Fine-tuning {recipe.model} on {len(train_split.labels)} images of {len(train_split.classes)} classes, "
        f"with {len(validation_split.classes)} classes held out ({history.hardware})."
    )
    images = ImageStore(train_split.load_images(PRETRAINED_INPUT_SIZE, context.track), context.device)
    network = load_pretrained_network(recipe.model)
    if recipe.frozen_layers:
        network.features.freeze_layers(recipe.frozen_layers)
    move_to_device(network, context.device)
    start_weights = _copy_weights(network)
    torch.manual_seed(recipe.seed)
    head = PRETRAINED_MODELS[recipe.model].read_metadata().head
    stage = TuningStage(network, head, recipe, train_split, images, held_out)
    move_to_device(stage, context.device)
    trainer.run_stages([stage])
    return stage, start_weights


def select_candidate(stage: TuningStage, start_weights: dict[str, Tensor], context: TrainingContext) -> TuningResult:
    """Validate each blend of the starting and the tuned weights under each whitening, and return the best."""
    network, recipe, held_out = stage.network, stage.recipe, stage.held_out
    tuned_weights, embed_images = _copy_weights(network), create_embedder(network, context.device)
    sample_images = _sample_class_images(stage.split, stage.images.array, recipe.seed)
    candidates = []
    for blend in context.track(recipe.blends, "Comparing candidates"):
        network.load_state_dict(blend_weights(start_weights, tuned_weights, blend))
        samples = torch.from_numpy(np.array([embed_images(images) for images in sample_images]))
        embeddings = held_out.embed_images(embed_images)
        for strength in recipe.whitenings:
            whitening = compute_whitening(samples, strength).numpy()
            center = samples.mean((0, 1)).numpy() @ whitening
            accuracies = held_out.measure_accuracies(embeddings.transform(whitening), "whitened", center, stage.head)
            context.report(f"blend {blend}, whitening {strength}: validation {accuracies.mean():.2f}%")
            candidates.append((accuracies.mean(), blend, whitening, center))
    _, blend, whitening, center = max(candidates, key=lambda candidate: candidate[0])
    network.load_state_dict(blend_weights(start_weights, tuned_weights, blend))
    network.cpu().eval().projection.data @= torch.from_numpy(whitening)
    return TuningResult(network, center, np.concatenate(sample_images), sorted(stage.split.names), held_out)


def blend_weights(start: dict[str, Tensor], tuned: dict[str, Tensor], blend: float) -> dict[str, Tensor]:
    """Interpolate from `start` (0) to `tuned` (1), as in WiSE-FT (Wortsman and others 2022)."""
    return {
        name: value.lerp(tuned[name], blend) if value.is_floating_point() else value for name, value in start.items()
    }


def compute_whitening(samples: Tensor, strength: float) -> Tensor:
    """Return (I + `strength` × S) ** -0.5 for the within-class scatter S of `samples` (classes, images, D)."""
    variances, directions = torch.linalg.eigh(compute_scatter(samples).double())
    return (directions * (1 + strength * variances.clamp_min(0)).rsqrt() @ directions.T).float()


def _sample_class_images(split: Split, images: np.ndarray, seed: int) -> np.ndarray:
    """Return an equal number of each class's `images`: (classes, N, size, size, 3)."""
    limit = min(_MAX_STATISTICS_IMAGES_PER_CLASS, int(np.median(split.counts)))
    rows = split.select_rows(max(2, min(limit, _STATISTICS_IMAGE_COUNT // len(split.classes))), seed)
    return images[rows]


def _copy_weights(network: ProjectedBackbone) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in network.state_dict().items()}
