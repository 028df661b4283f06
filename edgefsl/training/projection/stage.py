"""The training stage of the whitening parameters, on cached features."""

import numpy as np
import torch
from torch import Tensor

from edgefsl.training.devices import DistributedContext
from edgefsl.training.projection.episodes import FeatureCache, OpenSetEpisode
from edgefsl.training.projection.learner import WhiteningLearner
from edgefsl.training.projection.recipe import ProjectionRecipe
from edgefsl.training.recipe import StageOptions
from edgefsl.training.stages import Stage

_EPISODES_PER_STEP, _VALIDATION_EPISODE_COUNT = 4, 20


class ProjectionStage(Stage):
    """Scatter matrices and episodes come from disjoint halves of the classes; otherwise the prior would overfit.

    Validation episodes share the training episodes' classes, so they monitor progress but select no weights.
    """

    name = "episodes"
    warmup_fraction = 0.0
    keeps_best_weights = False

    def __init__(self, cache: FeatureCache, block_widths: list[int], recipe: ProjectionRecipe) -> None:
        super().__init__(
            StageOptions(steps=recipe.steps, head_lr=recipe.lr, validate_start=False, clip=1e9), recipe.seed
        )
        scatter_cache, self.episode_cache = cache.split_classes()
        self.learner = WhiteningLearner(scatter_cache, block_widths)
        self.rng, self.next_step = np.random.default_rng(recipe.seed), 0

    def sample_batch(self, step: int, distributed: DistributedContext) -> tuple[OpenSetEpisode, ...]:
        """All episodes come from one RNG stream, so `step` must increase; a resumed run skips the earlier ones."""
        episode_count = _EPISODES_PER_STEP * distributed.world_size
        for _ in range((step - self.next_step) * episode_count):
            self.episode_cache.sample_episode(self.rng)
        self.next_step = step + 1
        episodes = tuple(self.episode_cache.sample_episode(self.rng) for _ in range(episode_count))
        return episodes[distributed.rank :: distributed.world_size]

    def compute_loss(self, *batch: OpenSetEpisode) -> Tensor:
        return self.learner.compute_loss(batch)

    @torch.no_grad()
    def measure_accuracy(self) -> float:
        rng, whitening = np.random.default_rng(self.derive_seed(0, 0)), self.learner.compute_whitening()
        episodes = (self.episode_cache.sample_episode(rng) for _ in range(_VALIDATION_EPISODE_COUNT))
        is_correct = [
            self.learner.compute_logits(episode, whitening).argmax(1) == episode.query_labels for episode in episodes
        ]
        return 100 * torch.cat(is_correct).float().mean().item()
