"""From a projection recipe to a pretrained model's network, embedding center and matcher settings."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgefsl.datasets.splits import Dataset
from edgefsl.matchers.classifier import Classifier
from edgefsl.matchers.config import MatcherConfig
from edgefsl.matchers.support import SupportSet
from edgefsl.networks.backbones import BackboneConfig, build_backbone
from edgefsl.networks.backbones.pretrained import PRETRAINED_INPUT_SIZE, PretrainedBackbone
from edgefsl.networks.heads import ProjectedBackbone
from edgefsl.training.devices import move_to_device
from edgefsl.training.projection.episodes import FeatureCache
from edgefsl.training.projection.learner import WhiteningLearner
from edgefsl.training.projection.recipe import ProjectionRecipe
from edgefsl.training.projection.stage import ProjectionStage
from edgefsl.training.trainer import Trainer, TrainingContext

_CALIBRATION_EPISODE_COUNT = 200


@dataclass(frozen=True)
class ProjectionResult:
    network: ProjectedBackbone
    center: Tensor  # the mean embedding of the training images
    head: MatcherConfig


def train_projection(
    recipe: ProjectionRecipe, resume_path: Path, context: TrainingContext, restart: bool = False
) -> ProjectionResult:
    """Train the projection. The caller deletes `resume_path` after it has saved the result."""
    split = Dataset(Path(recipe.data), seed=recipe.seed).get_split("train")
    history = context.create_history(recipe.strip_directories(), split.fingerprint)
    trainer = Trainer(context, history, resume_path, restart)
    backbone = build_backbone(recipe.model, BackboneConfig(PRETRAINED_INPUT_SIZE, pretrained=True))
    assert isinstance(backbone, PretrainedBackbone)
    move_to_device(backbone, context.device)
    cache = FeatureCache.extract_features(split, backbone, recipe, context.device, context.track)
    learner = fit_whitening(cache, backbone.block_widths, recipe, trainer)
    projection = learner.compute_projection(cache, recipe.width).half().float()  # the package stores it in FP16
    center = learner.center @ projection
    head = recipe.head.model_copy(update={"shrinkage": round(learner.shrinkage.exp().item(), 3)})
    if "unknowns" in recipe.use:
        head = calibrate_open_set_score(head, cache, projection, center, recipe.seed)
    return ProjectionResult(ProjectedBackbone(backbone.cpu(), projection), center, head)


def fit_whitening(
    cache: FeatureCache, block_widths: list[int], recipe: ProjectionRecipe, trainer: Trainer
) -> WhiteningLearner:
    """Train a learner, then replace the parameters that are not in `recipe.use` with the recipe's values."""
    stage = ProjectionStage(cache, block_widths, recipe)
    trainer.run_stages([stage])
    learner = stage.learner
    learned_values = {
        name: np.round(learner.get_parameter(name).detach().exp().tolist(), 2)
        for name in ("blocks", "prior", "shrinkage")
    }
    trainer.context.report("Learned " + ", ".join(f"{name} {value}" for name, value in learned_values.items()))
    for name, value in {"blocks": 1.0, "prior": recipe.prior, "shrinkage": recipe.head.shrinkage}.items():
        if name not in recipe.use:
            learner.get_parameter(name).data.copy_(torch.tensor(value).log())
    learner.estimate_statistics(cache)
    return learner


def calibrate_open_set_score(
    head: MatcherConfig, cache: FeatureCache, projection: Tensor, center: Tensor, seed: int
) -> MatcherConfig:
    """Return `head` with a logistic distribution fitted to the open-set logits of unknown-class queries."""
    rng, logits = np.random.default_rng(seed), []
    for _ in range(_CALIBRATION_EPISODE_COUNT):
        episode = cache.sample_episode(rng)
        way_count, shot_count = episode.support.shape[:2]
        embeddings = (episode.support.flatten(0, 1) @ projection).numpy()
        support = SupportSet(embeddings, np.full(way_count, shot_count), way_count, center.numpy(), head)
        classifier = Classifier.fit("whitened", support)
        unknowns = (episode.queries[episode.query_labels == way_count] @ projection).numpy()
        logits.append(classifier.open_set_scorer.compute_logits(*classifier.rank_classes(unknowns)))
    median, upper_decile = np.quantile(np.concatenate(logits), [0.5, 0.9]).tolist()
    scale = (upper_decile - median) / math.log(9)
    return head.model_copy(update={"stranger_median": round(median, 3), "stranger_scale": round(scale, 3)})
