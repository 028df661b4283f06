"""Fitting a calibrator to the open-set features of episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefsl.matchers.calibrator import FEATURE_COUNT, STATISTIC_COUNT, Calibrator
from edgefsl.matchers.config import MatcherConfig
from edgefsl.progress import ProgressTracker
from edgefsl.training.calibrator.recipe import CalibratorRecipe

_BATCH_SIZE = 64  # episodes
_TOLERANCES = (0.05, 0.15, 0.3, 0.5)  # at which each episode's false accept rate is penalized
_STEP_SHARPNESS = 3  # of the sigmoid that stands in for a threshold, per logit
_EVEN_ODDS_LOGIT = 1.2  # the score logit at which a query is as likely correct as unknown
_FAR_WEIGHT = 0.3  # of the far queries in the cross-entropy
_OFFSET_GAIN = 3  # the offset spans several logits, and a log weight about one
_WEIGHT_DECAY = 0.02


@dataclass(frozen=True)
class EpisodeFeatures:
    """One row for each query that no background shot rejects."""

    features: np.ndarray  # (N, FEATURE_COUNT)
    statistics: np.ndarray  # (N, STATISTIC_COUNT), of the nearest class
    # (N, 3): what accepting the query adds to the true accept rate, and to the near and far false accept rates
    rate_shares: np.ndarray


class _Network(nn.Module):
    """A Calibrator on standardized inputs, whose output is the logit of the score."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(STATISTIC_COUNT, width), nn.Linear(width, FEATURE_COUNT + 1)
        self.output.weight.data *= 0.1
        self.output.bias.data[:-1] = math.log(0.5)

    def forward(self, features: Tensor, statistics: Tensor) -> Tensor:
        outputs = self.output(self.hidden(statistics).tanh())
        return (outputs[..., :-1].exp() * features).sum(dim=-1) + _OFFSET_GAIN * outputs[..., -1]


def fit_calibrator(
    episodes: Sequence[EpisodeFeatures], recipe: CalibratorRecipe, config: MatcherConfig, track: ProgressTracker
) -> Calibrator:
    """Return a calibrator for a model whose `stranger_median` and `stranger_scale` are those of `config`."""
    features, feature_means, feature_deviations = _standardize_rows([episode.features for episode in episodes])
    statistics, means, deviations = _standardize_rows([episode.statistics for episode in episodes])
    rate_shares = _pad_rows([episode.rate_shares for episode in episodes])
    torch.manual_seed(recipe.seed)
    network = _Network(recipe.width)
    parameter_groups = [
        {"params": [network.hidden.weight, network.output.weight], "weight_decay": _WEIGHT_DECAY},
        {"params": [network.hidden.bias, network.output.bias], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, recipe.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.steps)
    for _ in track(range(recipe.steps), "Training"):
        batch = torch.randint(len(episodes), (_BATCH_SIZE,))
        optimizer.zero_grad()
        _compute_loss(network(features[batch], statistics[batch]), rate_shares[batch], recipe.penalty).backward()
        optimizer.step()
        schedule.step()
    network.requires_grad_(False)
    gain, offset = _fit_logit_map(network(features, statistics).numpy(), rate_shares[..., 1].numpy(), recipe)

    # Fold the standardization and the map to the model's logits into the layers.
    hidden_weight = network.hidden.weight.double().numpy() / deviations
    hidden_layer = np.column_stack([hidden_weight, network.hidden.bias.numpy() - hidden_weight @ means])
    output_layer = np.column_stack([network.output.weight.double().numpy(), network.output.bias.numpy()])
    output_layer[:-1, -1] += np.log(config.stranger_scale * gain / feature_deviations)
    output_layer[-1] *= config.stranger_scale * gain * _OFFSET_GAIN
    output_layer[-1, -1] += config.stranger_scale * offset + config.stranger_median
    return Calibrator(
        hidden_layer=hidden_layer.round(5).tolist(),
        output_layer=output_layer.round(5).tolist(),
        feature_means=feature_means.round(5).tolist(),
    )


def _compute_loss(logits: Tensor, rate_shares: Tensor, penalty: float) -> Tensor:
    """Return the cross-entropy of correct against unknown queries, plus each episode's excess over the tolerances."""
    correct_shares, near_shares, far_shares = rate_shares.unbind(dim=2)  # (episodes, queries)
    log_odds = logits - _EVEN_ODDS_LOGIT
    losses = functional.softplus(-log_odds) * correct_shares
    losses = losses + functional.softplus(log_odds) * (near_shares + _FAR_WEIGHT * far_shares)
    tolerances = torch.tensor(_TOLERANCES)
    is_accepted = torch.sigmoid(_STEP_SHARPNESS * (logits[..., None] - torch.logit(1 - tolerances)))
    false_accept_rates = (is_accepted * near_shares[..., None]).sum(dim=1)  # (episodes, tolerances)
    return losses.sum(dim=1).mean() + penalty * functional.relu(false_accept_rates - tolerances).square().mean()


def _fit_logit_map(logits: np.ndarray, near_shares: np.ndarray, recipe: CalibratorRecipe) -> tuple[float, float]:
    """Return the gain and offset at which the mean false accept rate is `recipe.rate_fraction` of each tolerance."""
    order = np.argsort(-logits, axis=None)
    rates = near_shares.ravel()[order].cumsum(dtype=np.float64) / len(logits)
    tolerances = np.array(_TOLERANCES)
    thresholds = np.interp(recipe.rate_fraction * tolerances, rates, logits.ravel()[order])
    gain, offset = np.polyfit(thresholds, np.log(1 / tolerances - 1), 1)
    return float(gain), float(offset)


def _standardize_rows(arrays: Sequence[np.ndarray]) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Return the standardized and padded `arrays`, and each column's mean and standard deviation."""
    rows = np.concatenate(arrays, dtype=np.float64)
    means, deviations = rows.mean(axis=0), np.maximum(rows.std(axis=0), 1e-3)
    return _pad_rows([(array - means) / deviations for array in arrays]), means, deviations


def _pad_rows(arrays: Sequence[np.ndarray]) -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.from_numpy(array).float() for array in arrays], batch_first=True)
