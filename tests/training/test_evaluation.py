import numpy as np
import pytest
import torch
from training.toy import build_tiny_recipe, train_to_checkpoint

from edgefsl.datasets.episodes import EpisodeSampler
from edgefsl.datasets.splits import Dataset
from edgefsl.errors import EdgeFSLError, InputError
from edgefsl.evaluation.protocol import EvaluationConfig, compute_mean_and_ci95
from edgefsl.training import evaluation
from edgefsl.training.devices import ImageStore
from edgefsl.training.evaluation import compute_episode_accuracies, evaluate_checkpoint


@pytest.fixture
def checkpoint(image_directory, tmp_path):
    return train_to_checkpoint(
        build_tiny_recipe("proto-attention", image_directory), tmp_path / "model.safetensors", "cpu"
    )


@pytest.mark.parametrize("memory_budget", [0, 2**30], ids=["encoding every episode", "encoding once"])
def test_batched_episodes_score_as_they_do_one_by_one(checkpoint, image_directory, monkeypatch, memory_budget):
    monkeypatch.setattr(evaluation, "get_memory_budget", lambda _: memory_budget)
    monkeypatch.setitem(evaluation.PIXELS_PER_BATCH, "cpu", 25 * 32**2)
    split = Dataset(image_directory).get_split("test")
    indices, images = (
        EpisodeSampler(split, 3, 2, 2).sample_episodes(7, 0),
        ImageStore(split.load_images(32), torch.device("cpu")),
    )
    labels = torch.tensor([0, 0, 1, 1, 2, 2])
    scores = [
        checkpoint.method(images[episode[:, :2].ravel()], labels, images[episode[:, 2:].ravel()]) for episode in indices
    ]
    expected = [100 * (logits.argmax(1) == labels).sum().item() / 6 for logits in scores]
    assert compute_episode_accuracies(checkpoint.method, images, indices, 2) == pytest.approx(expected)


def test_the_interval_is_196_standard_errors():
    assert compute_mean_and_ci95(np.array([40.0, 60.0])) == (50, 19.6)


def test_a_paired_difference_requires_the_same_episodes(checkpoint, image_directory):
    first, again, other = (
        evaluate_checkpoint(checkpoint, image_directory, EvaluationConfig(episodes=9, seed=seed), "cpu")
        for seed in (0, 0, 1)
    )
    assert first.score.ci95 > 0
    assert first.compute_paired_difference(again) == (0, 0)
    with pytest.raises(InputError, match="cannot be compared"):
        first.compute_paired_difference(other)


def test_classes_used_in_training_are_never_tested(checkpoint, image_directory):
    with pytest.raises(InputError, match="less the 10 classes used in training, has 5"):
        evaluate_checkpoint(checkpoint, image_directory, EvaluationConfig(ways=6), "cpu")


def test_scores_that_are_not_finite_are_an_error(checkpoint, image_directory):
    checkpoint.method.scale.log.data.fill_(torch.nan)
    with pytest.raises(EdgeFSLError, match="not finite"):
        evaluate_checkpoint(checkpoint, image_directory, EvaluationConfig(episodes=2), "cpu")
