import json

import pytest
from training.toy import build_tiny_recipe, train_to_checkpoint, write_classes

from edgefsl.training.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def larger_directory(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), image_count=16)


def test_export_uses_the_matcher_that_validates_best(cli, larger_directory, tmp_path):
    """Color and phase vary within a class, and a barely trained network keeps both: class means suit it badly."""
    path, lines = tmp_path / "protonet.safetensors", []
    train_to_checkpoint(build_tiny_recipe(data=larger_directory), path, report=lines.append)
    best_matcher = Checkpoint.load(path).metadata.matcher
    assert best_matcher not in (None, "prototype-cosine")
    assert "prototype-cosine" in lines[-1]

    accuracies = {}
    for name, options in {best_matcher: [], "prototype-cosine": ["--matcher", "prototype-cosine"]}.items():
        assert cli("export", path, "--out", tmp_path / name, *options).exit_code == 0
        assert json.loads((tmp_path / name / "model.json").read_text())["matcher"] == name
        arguments = "--data", larger_directory, "--shots", 5, "--episodes", 20, "--json"
        accuracies[name] = cli("evaluate", tmp_path / name, *arguments).records[0]["accuracy"]
    assert accuracies[best_matcher] > accuracies["prototype-cosine"]


def test_a_method_with_an_adapter_keeps_its_matcher(image_directory, tmp_path):
    recipe = build_tiny_recipe("proto-graph", image_directory)
    assert train_to_checkpoint(recipe, tmp_path / "graph.safetensors").metadata.matcher is None


def test_an_unknown_matcher_is_refused(cli, tmp_path):
    result = cli("export", "fast", "--out", tmp_path / "model", "--matcher", "nearest")
    assert result.exit_code == 1 and "no matcher named 'nearest'" in result.stderr
    assert not (tmp_path / "model").exists()
