"""A differentiable version of the whitened matcher, for learning its hyperparameters."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.networks.heads import LogitScale, l2_normalize
from edgefsl.networks.whitening import compute_scatter, compute_whitened_cosines
from edgefsl.training.projection.episodes import FeatureCache, OpenSetEpisode


class WhiteningLearner(nn.Module):
    """Weights the feature blocks, then whitens them with a prior on the within-class covariance.

    The prior is I + a × (the scatter of an instance across scenes) + b × (the scatter of a class's instances).
    """

    def __init__(self, cache: FeatureCache, block_widths: Sequence[int]) -> None:
        super().__init__()
        self.block_widths = torch.tensor(block_widths)
        self.estimate_statistics(cache)
        self.blocks = nn.Parameter(torch.zeros(len(block_widths)))  # these three are logarithms
        self.prior = nn.Parameter(torch.full((2,), math.log(0.3)))
        self.shrinkage = nn.Parameter(torch.tensor(math.log(0.5)))
        self.scale = LogitScale(12.0)
        self.unknown_cosine = nn.Parameter(torch.tensor(0.3))  # the score of the unknown class

    def estimate_statistics(self, cache: FeatureCache) -> None:
        scenes = torch.cat([cache.support[:, :, :, 0], cache.queries], dim=2).flatten(0, 1)
        self.center, self.scatters = (
            cache.unmodified.mean((0, 1)),
            torch.stack([compute_scatter(scenes), compute_scatter(cache.unmodified)]),
        )

    def compute_whitening(self) -> Tensor:
        """Return the linear map (D, D) from features to embeddings."""
        weights = (self.blocks - self.blocks.mean()).exp().repeat_interleave(self.block_widths)
        scatter = (self.prior.exp()[:, None, None] * self.scatters).sum(0) * weights * weights[:, None]
        cholesky_factor = torch.linalg.cholesky(torch.eye(len(weights)) + scatter)
        return torch.linalg.solve_triangular(cholesky_factor, torch.diag(weights), upper=False).T

    def compute_cosines(self, episode: OpenSetEpisode, whitening: Tensor) -> Tensor:
        """Return the similarities (queries, ways) that the NumPy whitened matcher ranks by."""
        support, queries = (
            l2_normalize((features - self.center) @ whitening) for features in (episode.support, episode.queries)
        )
        return compute_whitened_cosines(support.flatten(1, 2), queries, self.shrinkage.exp())

    def compute_logits(self, episode: OpenSetEpisode, whitening: Tensor) -> Tensor:
        cosines = self.compute_cosines(episode, whitening)
        return self.scale(
            torch.cat([cosines, self.unknown_cosine.expand(len(cosines), 1)], dim=1)
        )  # (queries, ways + 1)

    def compute_loss(self, episodes: Sequence[OpenSetEpisode]) -> Tensor:
        """Return the mean cross-entropy over the known classes and one unknown class."""
        whitening = self.compute_whitening()
        losses = [
            F.cross_entropy(self.compute_logits(episode, whitening), episode.query_labels) for episode in episodes
        ]
        return torch.stack(losses).mean()

    @torch.no_grad()
    def compute_projection(self, cache: FeatureCache, width: int) -> Tensor:
        """Return the whitening followed by PCA to `width` dimensions: (D, width)."""
        whitening = self.compute_whitening()
        samples = torch.cat(
            [features.flatten(0, -2) for features in (cache.support[..., :4, :], cache.queries, cache.unmodified)]
        )
        embeddings = (samples - self.center) @ whitening
        variances, eigenvectors = torch.linalg.eigh(embeddings.T.double() @ embeddings.double() / len(samples))
        return whitening @ (eigenvectors[:, -width:].flip(1) / variances[-width:].sum().sqrt()).float()
