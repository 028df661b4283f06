import shutil

import pytest
import torch
from PIL import Image
from training.toy import build_tiny_recipe, run_first_episodic_step, train_to_checkpoint, write_classes

from edgefsl.errors import EdgeFSLError, InputError
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.devices import DistributedContext
from edgefsl.training.evaluation import EvaluationConfig, evaluate_checkpoint
from edgefsl.training.methods import METHODS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "model.safetensors"


def interrupt_at(prefix):
    def report(line):
        if line.startswith(prefix):
            raise KeyboardInterrupt

    return report


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name for name in METHODS if name != "baseline"])
def test_episodes_lower_every_methods_loss(name, device, image_directory, output_path):
    overrides = {
        "pretrain__steps": 40,
        "pretrain__validate_every": 40,
        "episodes__steps": 40,
        "episodes__validate_every": 20,
        "episodes__lr": 0.003,
    }
    history = train_to_checkpoint(
        build_tiny_recipe(name, image_directory, episodes__queries=3, **overrides), output_path, device
    ).metadata.training.validations
    assert history[-1].loss < history[-2].loss


def test_pretraining_generalizes_to_unseen_classes(image_directory, output_path):
    overrides = {"pretrain__validate_every": 20, "pretrain__lr": 0.01, "augment__flip": False}
    untrained, trained = (
        evaluate_checkpoint(
            train_to_checkpoint(
                build_tiny_recipe("baseline", image_directory, pretrain__steps=n, **overrides), output_path, "cpu", True
            ),
            image_directory,
            EvaluationConfig(),
        )
        for n in (0, 150)
    )
    assert trained.compute_paired_difference(untrained)[0] > 10
    assert Image.open(output_path.with_suffix(".png")).width > 300


def test_validation_picks_the_checkpoint(image_directory, output_path):
    recipe = build_tiny_recipe(
        "protonet", image_directory, pretrain__steps=40, episodes__lr=3.0, episodes__optimizer="sgd"
    )
    metadata = train_to_checkpoint(recipe, output_path, "cpu").metadata
    accuracies = [record.accuracy for record in metadata.training.validations if record.stage == "episodes"]
    assert accuracies[0] == metadata.training.get_best_validation("pretrain").accuracy
    assert metadata.scores[0].accuracy == pytest.approx(max(accuracies), abs=1e-3)
    assert max(accuracies) > accuracies[-1]


@pytest.mark.parametrize("stop", ["pretrain 2/4", "pretrain 4/4", "episodes 2/4", "episodes 4/4"])
@pytest.mark.parametrize(("name", "optimizer"), [("siamese-triplet", "sgd"), ("inner-graph", "adam")])
def test_a_resumed_run_ends_bit_for_bit_the_same(name, optimizer, stop, image_directory, output_path):
    small = {"pretrain__small_steps": 3, "pretrain__small_size": 16, "pretrain__turned": 0.5}
    small["episodes__validate_start"] = optimizer == "sgd"
    recipe = build_tiny_recipe(
        name, image_directory, pretrain__optimizer=optimizer, episodes__optimizer=optimizer, **small
    )
    uninterrupted = train_to_checkpoint(recipe, output_path.with_stem("uninterrupted"), "cpu")
    with pytest.raises(KeyboardInterrupt):
        train_to_checkpoint(recipe, output_path, "cpu", report=interrupt_at(stop))
    lines = []
    resumed = train_to_checkpoint(recipe, output_path, "cpu", report=lines.append)
    assert lines[0].startswith("Resuming")
    assert resumed.metadata.training.validations == uninterrupted.metadata.training.validations
    torch.testing.assert_close(resumed.method.state_dict(), uninterrupted.method.state_dict(), rtol=0, atol=0)
    assert not output_path.with_suffix(".resume").exists()


def test_another_run_is_never_resumed_or_overwritten_without_restart(image_directory, output_path, tmp_path):
    copy = shutil.copytree(image_directory, tmp_path / image_directory.name)
    with pytest.raises(KeyboardInterrupt):
        train_to_checkpoint(build_tiny_recipe("protonet", copy), output_path, "cpu", report=interrupt_at("pretrain 2"))
    with pytest.raises(InputError, match=r"model\.resume is from a run with another recipe"):
        train_to_checkpoint(build_tiny_recipe("matching", copy), output_path, "cpu")
    train_to_checkpoint(build_tiny_recipe("matching", copy), output_path, "cpu", restart=True)
    written = output_path.read_bytes()
    train_to_checkpoint(build_tiny_recipe("matching", copy), output_path, "cpu")
    write_classes(copy, 3, first_index=15)
    with pytest.raises(InputError, match=r"model\.safetensors is from a run with other images"):
        train_to_checkpoint(build_tiny_recipe("matching", copy), output_path, "cpu")
    assert output_path.read_bytes() == written


def test_a_corrupt_resume_point_suggests_restart(image_directory, output_path):
    output_path.with_suffix(".resume").write_bytes(b"half a file")
    with pytest.raises(InputError, match=r"damaged.*--restart"):
        train_to_checkpoint(build_tiny_recipe("protonet", image_directory), output_path, "cpu")


def test_a_backbone_loads_from_another_checkpoint(image_directory, output_path):
    source = train_to_checkpoint(build_tiny_recipe("baseline", image_directory), output_path.with_stem("source"), "cpu")
    overrides = {
        "backbone__checkpoint": str(output_path.with_stem("source")),
        "pretrain__steps": 0,
        "episodes__steps": 0,
    }
    train_to_checkpoint(build_tiny_recipe("cavia", image_directory, **overrides), output_path, "cpu")
    torch.testing.assert_close(
        Checkpoint.load(output_path).method.backbone.state_dict(), source.method.backbone.state_dict()
    )
    with pytest.raises(InputError, match="holds conv4 of width 8"):
        train_to_checkpoint(
            build_tiny_recipe("cavia", image_directory, backbone__width=4, **overrides),
            output_path,
            "cpu",
            restart=True,
        )


@pytest.mark.parametrize("train_norm", [False, True])
def test_episodes_move_batchnorms_statistics_only_on_request(train_norm, image_directory):
    stage = run_first_episodic_step(
        build_tiny_recipe("protonet", image_directory, episodes__train_norm=train_norm), DistributedContext()
    )
    assert stage.method.backbone.blocks[0][2].running_mean.any() == train_norm


def test_mixed_precision_follows_full_precision(image_directory, output_path):
    full, mixed = (
        train_to_checkpoint(
            build_tiny_recipe("proto-graph", image_directory, precision=precision), output_path, "cpu", restart=True
        )
        .metadata.training.validations[1]
        .loss
        for precision in ("float32", "bfloat16")
    )
    assert full != mixed == pytest.approx(full, rel=0.05)


def test_a_run_that_diverges_stops_with_advice(image_directory, output_path):
    with pytest.raises(EdgeFSLError, match="not finite"):
        train_to_checkpoint(build_tiny_recipe("protonet", image_directory, pretrain__head_lr=1e30), output_path, "cpu")
    assert not output_path.exists()


def test_validating_on_training_classes_is_rejected(tmp_path, output_path):
    for part in "train", "val":
        write_classes(tmp_path / part, 3)
    with pytest.raises(InputError, match="share 3 classes, such as class00"):
        train_to_checkpoint(build_tiny_recipe("protonet", tmp_path), output_path, "cpu")
