import cv2
import numpy as np
import pytest

pytest.importorskip("torch")

from edgefsl import Recognizer
from edgefsl.errors import InputError
from edgefsl.imaging.sprites import PAINTERS, render_sprite
from edgefsl.matchers.calibrator import FEATURE_COUNT, STATISTIC_COUNT
from edgefsl.matchers.config import MatcherConfig
from edgefsl.progress import track_silently
from edgefsl.training.calibrator.__main__ import train_and_store
from edgefsl.training.calibrator.learner import EpisodeFeatures, fit_calibrator
from edgefsl.training.calibrator.recipe import CalibratorRecipe, Source, read_recipe
from export import tiny

SOURCES = {"classes": "images", "instances": "images", "objects": "assets", "textures": "assets/backgrounds"}


def generate_episode(rng, offset):
    """Return 50 correct and 50 unknown queries. `offset` is added to feature 0, and statistic 0 reveals it."""
    is_correct = np.arange(100) < 50
    features, statistics = rng.normal(size=(100, FEATURE_COUNT)), np.zeros((100, STATISTIC_COUNT))
    features[:, 0] += 2 * is_correct + offset
    statistics[:, 0] = offset
    return EpisodeFeatures(features, statistics, np.column_stack([is_correct, ~is_correct, np.zeros(100)]) / 50)


def test_the_tolerance_holds_for_galleries_whose_features_differ_by_an_offset():
    rng, config = np.random.default_rng(0), MatcherConfig()
    episodes = [generate_episode(rng, offset) for offset in rng.uniform(-2, 2, 200)]
    recipe = CalibratorRecipe(sources=[Source(kind="classes", directories="unused")], steps=200, lr=0.03)
    calibrator = fit_calibrator(episodes, recipe, config, track_silently)
    for offset in (-1.5, 0, 1.5):
        is_accepted = []
        for episode in (generate_episode(rng, offset) for _ in range(40)):
            weights, biases = calibrator.compute_coefficients(episode.statistics)
            logits = (
                (weights * episode.features).sum(axis=1) + biases - config.stranger_median
            ) / config.stranger_scale
            is_accepted.append(logits >= np.log(0.85 / 0.15))
        assert np.mean(is_accepted, axis=0)[:50].mean() > 0.75
        assert np.mean(is_accepted, axis=0)[50:].mean() == pytest.approx(0.15, abs=0.05)


@pytest.fixture
def recipe_path(tmp_path):
    (tmp_path / "images").symlink_to(tiny.get_image_directory())
    (tmp_path / "assets/cutouts").mkdir(parents=True)
    (tmp_path / "assets/backgrounds").symlink_to(tiny.get_image_directory() / "thing0")
    cv2.imwrite(str(tmp_path / "assets/cutouts/gear.png"), render_sprite(PAINTERS["gear"]))
    tables = [
        f'[[sources]]\nkind = "{kind}"\ndirectories = "{pattern}"\nclasses = 3\nshots = 2\nqueries = 2\n'
        for kind, pattern in SOURCES.items()
    ]
    (path := tmp_path / "recipe.toml").write_text("episodes = 30\nsteps = 20\n" + "".join(tables))
    return path


def test_training_for_a_model_directory_changes_the_scores_of_its_galleries(recipe_path, tmp_path, small_model):
    def compute_score():
        with Recognizer.open(tmp_path / "gallery.db", small_model) as recognizer:
            if not recognizer.classes():
                recognizer.enroll("thing0", tmp_path / "images/thing0/0.png")
            return recognizer.match(tmp_path / "images/thing0/1.png").score

    initial_score = compute_score()
    written_path = train_and_store(recipe_path, tmp_path, str(small_model))
    first_bytes = written_path.read_bytes()
    assert written_path.name == "model.json" and compute_score() != initial_score
    assert train_and_store(recipe_path, tmp_path, str(small_model)).read_bytes() == first_bytes


def test_a_missing_source_is_reported(recipe_path, tmp_path, small_model):
    with pytest.raises(InputError, match="expected a directory that matches 'images'"):
        train_and_store(recipe_path, tmp_path / "assets", str(small_model))


def test_the_packaged_recipe_is_valid(pytestconfig):
    recipe = read_recipe(pytestconfig.rootpath / "recipes/calibrator/calibrator.toml")
    assert {source.kind for source in recipe.sources} == SOURCES.keys()
