"""Meta-training a pretrained model's projection."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from edgefsl import Recognizer
from edgefsl.config_files import read_toml
from edgefsl.matchers import whitened
from edgefsl.matchers.config import MatcherConfig
from edgefsl.matchers.support import SupportSet, l2_normalize
from edgefsl.models.pretrained import METADATA_SUFFIX, PRETRAINED_MODELS
from edgefsl.training.checkpoint import TrainingHistory
from edgefsl.training.pretrained_recipe import parse_pretrained_recipe
from edgefsl.training.projection.episodes import FeatureCache
from edgefsl.training.projection.learner import WhiteningLearner
from edgefsl.training.projection.pipeline import fit_whitening
from edgefsl.training.projection.recipe import ProjectionRecipe
from edgefsl.training.trainer import Trainer, create_training_context

RECIPES = Path(__file__).parents[2] / "recipes" / "matchers"


@pytest.fixture
def cache():
    """Two blocks of 16 features. Only the first identifies the class and the instance."""
    torch.manual_seed(0)
    instances = (torch.randn(12, 1, 32) + torch.randn(12, 6, 32) / 2) * (torch.arange(32) < 16)
    shots = instances[:, :, None, None] + torch.randn(12, 6, 2, 1, 32) / 2 + torch.randn(12, 6, 2, 4, 32) / 20
    return FeatureCache(
        shots, instances[:, :, None] + torch.randn(12, 6, 3, 32) / 2, instances + torch.randn(12, 6, 32) / 2
    )


def test_every_episode_has_unknown_queries_and_queries_for_every_class(cache):
    rng = np.random.default_rng(0)
    for episode in (cache.sample_episode(rng) for _ in range(20)):
        assert set(episode.query_labels.tolist()) == set(range(len(episode.support) + 1))
        assert torch.cdist(episode.queries, episode.support.flatten(0, 2)).min() > 0.1


@torch.no_grad()
def test_the_learner_scores_as_the_real_matcher_does(cache):
    learner, episode = WhiteningLearner(cache, [16, 16]), cache.sample_episode(np.random.default_rng(1))
    whitening, (way_count, shots) = learner.compute_whitening(), episode.support.shape[:2]
    support, queries, center = (
        (features @ whitening).numpy() for features in (episode.support.flatten(0, 1), episode.queries, learner.center)
    )
    ranker, _ = whitened.fit_whitened(
        SupportSet(support, np.full(way_count, shots), way_count, center, MatcherConfig(shrinkage=0.5))
    )
    expected = l2_normalize(ranker.compute_scores(queries, l2_normalize(queries - center)))
    assert np.allclose(l2_normalize(learner.compute_cosines(episode, whitening).numpy()), expected, atol=2e-3)


def train_learner(cache, recipe, resume_path, report=lambda line: None):
    history = TrainingHistory[ProjectionRecipe](recipe=recipe, data="", hardware="", processes=1)
    with create_training_context("cpu", report=report) as context:
        return fit_whitening(cache, [16, 16], recipe, Trainer(context, history, resume_path))


def test_a_resumed_run_ends_with_identical_parameters(cache, tmp_path):
    def interrupt_training(line):
        raise KeyboardInterrupt

    recipe, lines = ProjectionRecipe(model="fast", data="", steps=54), []
    expected = train_learner(cache, recipe, tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_learner(cache, recipe, tmp_path / "resume", interrupt_training)
    resumed = train_learner(cache, recipe, tmp_path / "resume", lines.append)
    assert lines[0] == "Resuming from step 50 of episodes."
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_training_weights_the_informative_block_and_keeps_only_parameters_in_use(cache, tmp_path):
    recipe = ProjectionRecipe(model="fast", data="", steps=25, use=["blocks"], head=MatcherConfig(shrinkage=2))
    learner = train_learner(cache, recipe, tmp_path / "resume")
    assert learner.blocks[0] > learner.blocks[1] + 0.5
    assert learner.shrinkage.exp().item() == pytest.approx(recipe.head.shrinkage)


@pytest.mark.parametrize("name", PRETRAINED_MODELS)
def test_every_pretrained_model_matches_its_recipe(name):
    path = RECIPES / f"{name}.toml"
    recipe = parse_pretrained_recipe(read_toml(path), path, {})
    shipped = json.loads(PRETRAINED_MODELS[name].get_asset_path(METADATA_SUFFIX).read_text())
    assert (recipe.model, recipe.width, recipe.head) == (name, len(shipped["centre"]), MatcherConfig(**shipped["head"]))


def test_train_writes_a_usable_model_directory(cli, test_data, synthetic_frames, tmp_path):
    for directory in sorted((test_data / "mini-imagenet" / "train").iterdir())[:16]:
        (tmp_path / "photos" / directory.name).mkdir(parents=True)
        for image_path in sorted(directory.iterdir())[:8]:
            (tmp_path / "photos" / directory.name / image_path.name).symlink_to(image_path)
    (recipe := tmp_path / "mine.toml").write_text('model = "fast"\ndata = "photos"\nthings = 4\nshots = 1\nsteps = 2')
    result = cli("train", recipe, "--out", tmp_path / "mine")
    assert (result.exit_code, "needs 6 classes of 40" in result.stderr) == (1, True)
    assert cli("train", recipe, "--out", tmp_path / "mine", "--set", "photos=8", "--set", "width=128").exit_code == 0
    assert not (tmp_path / "mine.resume").exists()
    with Recognizer.open(tmp_path / "gallery.db", tmp_path / "mine") as recognizer:
        recognizer.enroll_many({name: synthetic_frames[name][:5] for name in ("gear", "mug")})
        assert [recognizer.match(synthetic_frames[name][-1]).nearest for name in ("gear", "mug")] == ["gear", "mug"]
        assert recognizer.model.manifest.head.stranger_median != MatcherConfig().stranger_median
