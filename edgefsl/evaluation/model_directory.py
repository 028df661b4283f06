"""Episodic evaluation of a model directory, on the same episodes as the checkpoint that it was exported from."""

from dataclasses import replace
from pathlib import Path

from edgefsl.datasets.splits import Dataset
from edgefsl.evaluation.episodic import compute_episode_accuracies
from edgefsl.evaluation.protocol import Evaluation, EvaluationConfig
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.progress import ProgressTracker, track_silently


def evaluate_model(
    model: EmbeddingModel, data_directory: Path, config: EvaluationConfig, track: ProgressTracker = track_silently
) -> Evaluation:
    model.check_adaptable()
    config = replace(config, bfloat16=False)  # the graph fixes the precision
    if origin := model.manifest.origin:
        episodes = config.sample_episodes(Dataset(data_directory, origin.protocol, origin.seed), origin.seen_classes)
    else:
        episodes = config.sample_episodes(Dataset(data_directory), ())
    images = episodes.split.load_images(model.input_size, track)
    return episodes.build_evaluation(compute_episode_accuracies(model, images, episodes.rows, config.shots, track))
