"""Training the proposal network, and the network that the package ships."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from edgefsl.config_files import read_toml
from edgefsl.detection.grid import build_targets
from edgefsl.detection.head_fit import CellSamples, fit_residual
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.export.from_torch.detector import convert_proposal_model, load_proposal_model
from edgefsl.export.from_torch.pretrained import remove_weights
from edgefsl.imaging.synthetic import generate_synthetic_image
from edgefsl.models.pretrained import DETECTOR, GRAPH_SUFFIX, WEIGHTS_SUFFIX
from edgefsl.models.proposal_network import OUTPUT_NAMES, ProposalNetwork
from edgefsl.training.detector.losses import compute_detection_loss
from edgefsl.training.detector.scene_cache import stack_targets
from edgefsl.training.detector.stages import fit_differentiable_residual
from edgefsl.training.pretrained_recipe import parse_pretrained_recipe

RECIPE_PATH = Path(__file__).parents[2] / "recipes" / "detection" / "detector.toml"


def test_the_loss_is_lowest_at_the_targets():
    targets = stack_targets([build_targets(np.array([[10.0, 20, 50, 30], [70, 70, 4, 20]]), (12, 12))])
    perfect = torch.cat([targets[..., :1].logit(1e-6), targets[..., 1:5]], dim=2)
    assert compute_detection_loss(perfect, targets) < 1e-3
    assert all(compute_detection_loss(perfect + 0.5 * offset, targets) > 0.01 for offset in torch.eye(5)[1:])
    assert compute_detection_loss(perfect * torch.tensor([0, 1, 1, 1, 1]), targets) > 0.5


def test_the_differentiable_fit_equals_the_devices_fit_and_has_its_gradient():
    generator = torch.Generator().manual_seed(0)
    features, predictions, direction = (torch.randn(60, width, generator=generator) for width in (6, 5, 6))
    targets, weights = torch.rand(60, 7, generator=generator), torch.rand(60, generator=generator)

    def fit_on_device(inputs):
        tensors = inputs, predictions, targets[:, 0], weights, targets[:, 1:5], weights
        return fit_residual(CellSamples(*(tensor.detach().numpy() for tensor in tensors)))

    residual = fit_differentiable_residual(features.requires_grad_(), predictions, targets, weights, weights)
    assert residual.detach().numpy() == pytest.approx(fit_on_device(features), abs=1e-3)
    (gradient,) = torch.autograd.grad(residual[:, 0].sum(), features)
    difference = fit_on_device(features + 0.02 * direction) - fit_on_device(features - 0.02 * direction)
    assert (gradient * direction).sum().item() == pytest.approx(difference[:, 0].sum() / 0.04, rel=0.05)


def test_the_committed_recipe_has_both_stages():
    recipe = parse_pretrained_recipe(read_toml(RECIPE_PATH), RECIPE_PATH, {})
    assert recipe.scenes.steps and recipe.episodes.steps


def test_the_packaged_graph_is_what_the_exporter_writes_and_matches_torch_at_another_size():
    network = load_proposal_model(DETECTOR.get_asset_path(WEIGHTS_SUFFIX))
    assert (
        remove_weights(convert_proposal_model(network)).graph == onnx.load(DETECTOR.get_asset_path(GRAPH_SUFFIX)).graph
    )
    images = generate_synthetic_image(0)[None, :96, :160].copy()
    outputs = OnnxEngine(DETECTOR.load_graph()[0]).run({"image": images})
    for name, expected in zip(OUTPUT_NAMES, network(torch.from_numpy(images)), strict=True):
        assert outputs[name] == pytest.approx(expected.detach().numpy(), abs=2e-3)


def test_train_writes_a_network_that_detection_uses(cli, compositing_directory, tmp_path, monkeypatch):
    settings = "size=96 domains=2 validation_domains=1 scenes.steps=2 scenes.batch=4 episodes.steps=1".split()
    options = [argument for setting in settings for argument in ("--set", setting)]
    monkeypatch.setattr("edgefsl.export.from_torch.detector._CALIBRATION_SCENE_COUNT", 3)
    result = cli("train", RECIPE_PATH, "--data", compositing_directory, *options, "--out", tmp_path / "own")
    assert result.exit_code == 0 and "EDGEFSL_DETECTOR=" in result.stdout and "episodes 1/1" in result.stderr
    packaged = ProposalNetwork.load()
    monkeypatch.setenv("EDGEFSL_DETECTOR", str(tmp_path / "own"))
    trained = ProposalNetwork.load()
    assert trained.manifest.sha256 != packaged.manifest.sha256
    assert trained.compute_output(generate_synthetic_image(0)[:90]).predictions.shape == (12, 32, 5)
