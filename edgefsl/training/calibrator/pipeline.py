"""From a calibrator recipe to a trained calibrator."""

from pathlib import Path

import numpy as np

from edgefsl.errors import InputError
from edgefsl.matchers.calibrator import Calibrator
from edgefsl.matchers.classifier import Classifier
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.progress import ProgressTracker, track_silently
from edgefsl.training.calibrator.episodes import FAR_LABEL, NEAR_LABEL, Episode, sample_episode
from edgefsl.training.calibrator.families import load_families
from edgefsl.training.calibrator.learner import EpisodeFeatures, fit_calibrator
from edgefsl.training.calibrator.recipe import CalibratorRecipe


def train_calibrator(
    recipe: CalibratorRecipe, data_directory: Path, model: EmbeddingModel, track: ProgressTracker = track_silently
) -> Calibrator:
    """Train a calibrator for `model` and its default matcher."""
    if model.manifest.adapter:
        raise InputError(
            f"expected a model without an adapter, but the embeddings of {model.reference} depend on the gallery. "
            "Set `head.stranger_median` in its model.json instead."
        )
    return fit_calibrator(collect_features(recipe, data_directory, model, track), recipe, model.manifest.head, track)


def collect_features(
    recipe: CalibratorRecipe, data_directory: Path, model: EmbeddingModel, track: ProgressTracker
) -> list[EpisodeFeatures]:
    sources = [load_families(source, data_directory, model, recipe.seed, track) for source in recipe.sources]
    weights, rng = [source.weight for source in recipe.sources], np.random.default_rng(recipe.seed)
    return [
        _compute_episode_features(sample_episode(sources, weights, model.center, rng), model)
        for _ in track(range(recipe.episodes), "Fitting galleries")
    ]


def _compute_episode_features(episode: Episode, model: EmbeddingModel) -> EpisodeFeatures:
    support = model.build_support_set(episode.embeddings, episode.counts, episode.class_count)
    classifier, labels = Classifier.fit(model.manifest.matcher, support), episode.labels
    normalized, nearest = classifier.rank_classes(episode.queries)
    features, is_background = classifier.open_set_scorer.compute_features(normalized, nearest)
    outcomes = np.column_stack([labels == nearest, labels == NEAR_LABEL, labels == FAR_LABEL])
    rate_shares = outcomes / np.maximum([np.count_nonzero(labels >= 0), *outcomes[:, 1:].sum(axis=0)], 1)
    statistics = classifier.open_set_scorer.statistics[nearest]
    return EpisodeFeatures(features[~is_background], statistics[~is_background], rate_shares[~is_background])
