"""The recipes and checkpoints in the repository."""

from pathlib import Path

import pytest
import torch

from edgefsl.config_files import read_toml
from edgefsl.evaluation.protocol import EvaluationConfig
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.evaluation import evaluate_checkpoint
from edgefsl.training.recipe import parse_recipe

ROOT = Path(__file__).parents[2]
NAMES = sorted({path.stem for path in [*ROOT.glob("recipes/*.toml"), *ROOT.glob("models/*.safetensors")]})
parametrize_models = pytest.mark.parametrize("name", NAMES)


def load_checkpoint(name):
    return Checkpoint.load(ROOT / "models" / f"{name}.safetensors")


@parametrize_models
def test_every_checkpoint_was_trained_by_its_recipe_and_still_runs(name):
    recipe_path = ROOT / "recipes" / f"{name}.toml"
    checkpoint, recipe = load_checkpoint(name), parse_recipe(read_toml(recipe_path), recipe_path, {})
    skipped = {stage for stage in ("pretrain", "episodes") if not getattr(checkpoint.recipe, stage).steps}
    assert not any(getattr(recipe, stage).steps for stage in skipped)
    assert checkpoint.recipe.model_dump(exclude=skipped) == recipe.strip_directories().model_dump(exclude=skipped)
    image_size = recipe.data.size
    images = torch.randint(256, (3, 4, 4, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    images = images.repeat_interleave(image_size // 4, 1).repeat_interleave(image_size // 4, 2)
    assert checkpoint.method(images, torch.arange(3), images).argmax(1).tolist() == [0, 1, 2]


@parametrize_models
def test_the_docs_give_every_checkpoints_own_figures(name):
    page = (ROOT / "docs" / "training-results.md").read_text("utf-8")
    scores = load_checkpoint(name).metadata.scores
    for score in [candidate for candidate in scores if candidate.split == "test"] or scores:
        assert f"{score.accuracy:.2f} ± {score.ci95:.2f}" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "mini-imagenet-conv4-32-protonet",
        "mini-imagenet-conv4-32-proto-graph",
        "mini-imagenet-conv4-32-cavia",
        "omniglot-conv4-64-protonet",
        "omniglot-lake-conv4-48-siamese-pairs",
    ],
)
def test_a_published_score_reproduces(name, test_data):
    checkpoint = load_checkpoint(name)
    stored = next(score for score in checkpoint.metadata.scores if score.split == "test")
    trial = EvaluationConfig(ways=stored.ways, shots=stored.shots, episodes=stored.episodes, seed=stored.seed)
    assert evaluate_checkpoint(checkpoint, test_data / stored.data, trial).score.accuracy == pytest.approx(
        stored.accuracy, abs=0.3
    )
