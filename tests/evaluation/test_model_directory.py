"""A model directory is evaluated on the same episodes as its checkpoint, and has the same accuracy."""

import pytest
from engines.networks import write_model
from training.toy import write_classes

from edgefsl.api import load_model
from edgefsl.evaluation.model_directory import evaluate_model
from edgefsl.evaluation.protocol import EvaluationConfig
from export import tiny


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = write_classes(tmp_path_factory.mktemp("data_directory"), class_count=7)
    (directory / "class00").rename(directory / "thing0")  # the tiny checkpoints were trained on this one
    return directory


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EDGEFSL_CACHE", str(tmp_path_factory.getbasetemp() / "decoded"))


@tiny.needs_torch
@pytest.mark.parametrize("method", tiny.METHODS)
def test_a_model_directory_has_the_accuracy_of_its_checkpoint(data_directory, method):
    from edgefsl.training.checkpoint import Checkpoint
    from edgefsl.training.evaluation import evaluate_checkpoint

    config = EvaluationConfig(shots=2, episodes=20, seed=3)
    expected = evaluate_checkpoint(Checkpoint.load(tiny.get_checkpoint_path(method)), data_directory, config, "cpu")
    actual = evaluate_model(load_model(tiny.get_model_directory(method), "onnxruntime"), data_directory, config)
    assert abs(actual.compute_paired_difference(expected)[0]) <= 0.3
    assert (actual.accuracies != expected.accuracies).sum() <= 1 and len(set(actual.accuracies)) > 3


def test_a_model_without_provenance_is_evaluated_on_every_class(tmp_path):
    model = load_model(write_model(tmp_path), "onnxruntime")
    actual = evaluate_model(model, tiny.get_image_directory(), EvaluationConfig(ways=6, episodes=4))
    assert actual.score.accuracy > 95 and actual.score.queries == 5


@tiny.needs_torch
def test_the_command_compares_a_model_directory_with_its_checkpoint(cli, data_directory):
    directory, checkpoint = tiny.get_model_directory("proto-graph"), tiny.get_checkpoint_path("proto-graph")
    (record,) = cli(
        "evaluate", directory, "--data", data_directory, "--against", checkpoint, "--episodes", 8, "--json"
    ).records
    assert abs(record["lead"]) <= 0.3 and record["episodes"] == 8 and 0 < record["accuracy"] < 100
    assert cli("evaluate", directory, "--data", data_directory, "--against", checkpoint, "--save").exit_code == 2


def test_a_model_directory_is_evaluated_without_torch_and_a_checkpoint_requires_it(
    run_without_torch, small_model, data_directory
):
    process = run_without_torch("evaluate", small_model, "--data", data_directory, "--episodes", 4)
    assert process.returncode == 0 and "5-way 1-shot, over 4 test episodes" in process.stdout, process.stderr
    rejected = run_without_torch("evaluate", small_model / "model.json", "--data", data_directory)
    assert rejected.returncode == 1 and ".[train]" in rejected.stderr


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("absent", 1, "absent does not exist"),
        ("fast --bfloat16", 2, "--bfloat16 is for a checkpoint"),
        ("fast --gallery g.db", 2, "--gallery is for a gallery"),
        ("--shots 5", 2, "--shots is for a model"),
    ],
)
def test_options_that_do_not_apply_are_rejected(cli, data_directory, arguments, exit_code, message):
    result = cli("evaluate", *arguments.split(), "--data", data_directory)
    assert result.exit_code == exit_code and message in result.stderr
