"""`edgefsl train --from`, and the parts of fine-tuning."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from training.toy import format_set_options, write_classes

from edgefsl import Recognizer
from edgefsl.config_files import read_toml
from edgefsl.datasets.splits import Dataset
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.models.pretrained import PRETRAINED_MODELS
from edgefsl.networks.heads import l2_normalize
from edgefsl.networks.pretrained import load_pretrained_network
from edgefsl.training.pretrained_recipe import parse_pretrained_recipe
from edgefsl.training.trainer import create_training_context
from edgefsl.training.tuning.folding import fold_batch_norms, simulate_int8
from edgefsl.training.tuning.losses import DistillationLoss, EpisodeLoss
from edgefsl.training.tuning.pipeline import blend_weights, compute_whitening, run_tuning_stage
from edgefsl.training.tuning.scenes import render_scenes

RECIPES = sorted((Path(__file__).parents[2] / "recipes" / "tuning").glob("*.toml"))


@pytest.fixture(scope="module")
def small_directory(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), class_count=6, image_count=3)


def build_recipe(directory, **overrides):
    return parse_pretrained_recipe({"from": "fast", "data": str(directory), "ways": 4}, None, overrides)


def run_stage(recipe, resume_path, report=lambda line: None, device="cpu"):
    with create_training_context(device, report=report) as context:
        return run_tuning_stage(recipe, resume_path, context, restart=False)


def test_a_run_that_ruins_the_network_returns_the_starting_one(cli, small_directory, tmp_path):
    options = format_set_options({"steps": 3, "ways": 4, "lr": 0.01, "blends": [1.0], "whitenings": [0.0]})
    result = cli("train", "--from", "fast", "--data", small_directory, "--out", tmp_path / "model", *options)
    assert result.exit_code == 0
    assert "on 2 held-out classes: fast " in result.stdout and "the result is fast, unchanged" in result.stdout
    assert (tmp_path / "model" / "model.onnx").read_bytes() == PRETRAINED_MODELS["fast"].load_graph()[0]
    assert not (tmp_path / "model.resume").exists()


@pytest.mark.slow
def test_tuning_lowers_the_error_on_held_out_characters(cli, test_data, tmp_path):
    """Handwriting is far from what `fast` has learned, so a few steps are enough."""
    alphabet = test_data / "omniglot" / "images_background" / "Korean"
    for character in sorted(alphabet.iterdir())[:25]:
        (tmp_path / "photos" / character.name).mkdir(parents=True)
        for path in sorted(character.iterdir())[:10]:
            (tmp_path / "photos" / character.name / path.name).symlink_to(path)
    options = format_set_options({"steps": 30, "blends": [1.0], "whitenings": [0.1]})
    arguments = "--data", tmp_path / "photos", "--json"
    (report,) = cli("train", "--from", "fast", "--out", tmp_path / "model", *arguments, *options).records
    assert report["is_tuned"] and report["tuned_error"] < report["start_error"]
    assert (report["held_out_classes"], report["ways"], report["shots"]) == (5, 5, 5)

    manifest = json.loads((tmp_path / "model" / "model.json").read_text())
    assert manifest["cpu_sha256"] and len(manifest["origin"]["seen_classes"]) == 20
    assert str(tmp_path) not in json.dumps(manifest)
    classes = Dataset(tmp_path / "photos").get_split("val").classes
    with Recognizer.open(tmp_path / "gallery.db", tmp_path / "model") as recognizer:
        recognizer.enroll_many({item.name: item.image_paths[:5] for item in classes[:3]})
        matches = [(item.name, recognizer.match(path)) for item in classes[:3] for path in item.image_paths[5:]]
    assert np.mean([match.nearest == name for name, match in matches]) > 0.7


def test_a_resumed_run_with_every_loss_ends_with_identical_weights(small_directory, tmp_path):
    def interrupt_training(line):
        if line.startswith("tuning 1/"):
            raise KeyboardInterrupt

    settings = {"steps": 2, "shots": 2, "instances_per_class": 2, "scene_fraction": 0.5, "quantized_fraction": 0.5}
    settings |= {"teachers": ["fast"], "loss.episodes": 1.0, "loss.distillation": 1.0, "ways": 3}
    recipe, lines = build_recipe(small_directory, **settings), []
    expected, start_weights = run_stage(recipe, tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_stage(recipe, tmp_path / "resume", interrupt_training)
    resumed, _ = run_stage(recipe, tmp_path / "resume", lines.append)
    assert lines[0] == "Resuming from step 1 of tuning."
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)
    changed = {name for name, value in resumed.network.state_dict().items() if not value.equal(start_weights[name])}
    assert any(".blocks.3." in name for name in changed) and not any(".conv_stem." in name for name in changed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--from", "resnet"], "'fast' or 'accurate'"),
        (["--from", "fast", "--method", "protonet"], "takes no --method"),
        (["--from", "fast", "--set", "stepz=3"], "The keys are: data, from"),
        (["--from", "fast", "--set", "loss.classification=0"], "expected a weight above 0"),
    ],
)
def test_a_wrong_option_is_named(cli, small_directory, tmp_path, arguments, message):
    result = cli("train", "--data", small_directory, "--out", tmp_path / "model", *arguments)
    assert result.exit_code and message in " ".join(result.stderr.replace("│", "").split())
    assert not (tmp_path / "model").exists()


def test_held_out_classes_are_never_trained_on(image_directory):
    train_split, validation_split = Dataset(image_directory).get_tuning_splits()
    assert (len(train_split.names), len(validation_split.names)) == (10, 5)
    assert not train_split.names & validation_split.names


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_every_tuning_recipe_parses(path):
    assert parse_pretrained_recipe(read_toml(path), path, {}).model in PRETRAINED_MODELS


def test_the_episode_loss_is_lowest_for_separated_ways():
    torch.manual_seed(0)
    noise, loss = torch.randn(6, 5, 256), EpisodeLoss(shot_count=3, shrinkage=0.6)
    assert loss(l2_normalize(noise + 10 * torch.randn(6, 1, 256))) < 0.3 < 1 < loss(l2_normalize(noise))


def test_the_distillation_loss_is_zero_only_for_the_teachers_embeddings():
    torch.manual_seed(0)
    targets, loss = l2_normalize(torch.randn(8, 16)), DistillationLoss(16, 16)
    loss.weight.data = torch.eye(16)
    assert loss(targets, targets).item() == pytest.approx(0, abs=1e-5)
    assert loss(targets.roll(1, 0), targets) > 1


def test_whitening_shrinks_the_direction_that_varies_within_classes():
    torch.manual_seed(0)
    samples = torch.randn(20, 1, 2) + torch.randn(20, 50, 2) * torch.tensor([3.0, 0.1])
    whitening = compute_whitening(samples, strength=4.0)
    assert whitening.diagonal().tolist() == pytest.approx([1 / 3, 1], abs=0.01)
    torch.testing.assert_close(compute_whitening(samples, 0.0), torch.eye(2))


def test_blending_interpolates_weights_and_keeps_counters():
    start, tuned = ({"weight": torch.tensor(value), "count": torch.tensor(int(value))} for value in (0.0, 4.0))
    assert blend_weights(start, tuned, 0.25) == {"weight": 1, "count": 0}


@pytest.mark.parametrize("seed", range(3))
def test_scenes_of_one_image_differ_and_stay_in_range(seed):
    torch.manual_seed(seed)
    images = torch.randint(256, (1, 8, 8, 3), dtype=torch.uint8).expand(16, -1, -1, -1)
    scenes = render_scenes(images, 24)
    assert scenes.shape == (16, 24, 24, 3) and 0 <= scenes.min() < scenes.max() <= 255
    assert torch.pdist(scenes.flatten(1)).min() > 100


def test_the_folded_network_computes_the_same_embeddings():
    network, images = load_pretrained_network("fast"), torch.from_numpy(generate_synthetic_images(2, 192))
    expected = network(images)
    with fold_batch_norms(network):
        torch.testing.assert_close(network(images), expected, rtol=0, atol=1e-3)
    with fold_batch_norms(network, is_quantized=True):
        assert not torch.allclose(network(images), expected, atol=1e-3)
    assert network(images).equal(expected)


def test_simulated_int8_rounds_values_and_passes_gradients():
    values = torch.linspace(-1, 1, 1000, requires_grad=True)
    rounded = simulate_int8(values)
    rounded.sum().backward()
    assert len(rounded.round(decimals=5).unique()) == 255 and values.grad.eq(1).all()
