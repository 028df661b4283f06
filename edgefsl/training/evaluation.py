"""Accuracy over seeded episodes. All checkpoints get the same episodes, which allows paired comparisons."""

from pathlib import Path

import numpy as np
import torch

from edgefsl.datasets.splits import Dataset
from edgefsl.errors import EdgeFSLError
from edgefsl.evaluation.protocol import Evaluation, EvaluationConfig
from edgefsl.progress import ProgressTracker, track_silently
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.devices import (
    ImageStore,
    choose_device,
    copy_to_device,
    create_autocast,
    get_memory_budget,
    move_to_device,
)
from edgefsl.training.methods.base import Method, split_episodes

PIXELS_PER_BATCH = {"cpu": 2**20, "cuda": 2**24}
_PIXELS_PER_ENCODING_BATCH = {"cpu": 2**16, "cuda": 2**24}  # a CPU is fastest while the feature maps fit its cache


def evaluate_checkpoint(
    checkpoint: Checkpoint,
    data_directory: Path,
    trial: EvaluationConfig,
    device: str = "auto",
    track: ProgressTracker = track_silently,
) -> Evaluation:
    recipe, metadata = checkpoint.recipe, checkpoint.metadata
    episodes = trial.sample_episodes(
        Dataset(data_directory, recipe.data.protocol, recipe.seed), {*metadata.trained_on, *metadata.validated_on}
    )
    images = ImageStore(episodes.split.load_images(recipe.data.size, track), choose_device(device))
    move_to_device(checkpoint.method, images.device)
    with create_autocast(images.device, trial.bfloat16):
        return episodes.build_evaluation(
            compute_episode_accuracies(checkpoint.method, images, episodes.rows, trial.shots, track)
        )


@torch.no_grad()
def compute_episode_accuracies(
    method: Method, images: ImageStore, indices: np.ndarray, shot_count: int, track: ProgressTracker = track_silently
) -> np.ndarray:
    """Return the accuracy in percent of every episode in `indices` (episodes, ways, shots + queries)."""
    method.eval()
    device = images.device
    batch_size = max(1, PIXELS_PER_BATCH[device.type] // method.backbone.input_size**2)
    unique_indices, cache_indices = np.unique(indices, return_inverse=True)
    sample = method.encode_images(images[unique_indices[:1]])
    cache = None
    if sample.nbytes * len(unique_indices) < get_memory_budget(device):  # encode every image only once
        cache = sample.new_empty(len(unique_indices), *sample.shape[1:])
        encoding_batch_size = max(2, _PIXELS_PER_ENCODING_BATCH[device.type] // method.backbone.input_size**2)
        for start in track(range(0, len(unique_indices), encoding_batch_size), "Encoding images"):
            rows = slice(start, start + encoding_batch_size)
            cache[rows] = method.encode_images(images[unique_indices[rows]])
        indices = cache_indices.reshape(indices.shape)

    tasks_per_batch = max(1, batch_size // indices[0].size)
    batch_accuracies = []
    for start in track(range(0, len(indices), tasks_per_batch), "Episodes"):
        batch = indices[start : start + tasks_per_batch]
        encoded = (
            method.encode_images(images[batch.ravel()])
            if cache is None
            else cache[copy_to_device(batch.ravel(), device)]
        )
        support, support_one_hot, queries, query_one_hot = split_episodes(encoded.unflatten(0, batch.shape), shot_count)
        scores = method.score_queries(method.fit_support(support, support_one_hot), queries)
        accuracy = (scores.argmax(-1) == query_one_hot.argmax(-1)).double().mean(1)
        batch_accuracies.append(accuracy.masked_fill(~scores.isfinite().flatten(1).all(1), torch.nan))
    accuracies = 100 * torch.cat(batch_accuracies).cpu().numpy()
    if np.isnan(accuracies).any():
        raise EdgeFSLError("The model produces scores that are not finite. Train it with lower learning rates.")
    return accuracies
