"""An entry in METHODS is all that a new method needs."""

import json

import pytest
from export.test_methods import assert_scores_match_torch
from training.toy import build_tiny_settings, format_set_options

from edgefsl.networks.heads import compute_cosines
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.methods import METHODS
from edgefsl.training.methods.base import Method, MethodOptions, compute_class_means


class FixedScaleOptions(MethodOptions):
    scale: float = 5.0


class FixedScale(Method):
    options_class = FixedScaleOptions
    matcher = "prototype-cosine"

    def fit_support(self, support, support_one_hot):
        return {"prototypes": compute_class_means(support, support_one_hot)}

    def score_queries(self, state, queries):
        return self.options.scale * compute_cosines(queries, state["prototypes"])


@pytest.fixture
def checkpoint_path(cli, image_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "fixed-scale", FixedScale)
    path = tmp_path / "model.safetensors"
    options = format_set_options(build_tiny_settings("fixed-scale") | {"method.scale": 7.0})
    result = cli("train", "--data", image_directory, "--out", path, *options)
    assert result.exit_code == 0, result.stderr
    return path


def test_a_registered_method_trains_evaluates_and_exports(cli, checkpoint_path, image_directory, tmp_path):
    method = Checkpoint.load(checkpoint_path).method
    assert (type(method), method.options.scale) == (FixedScale, 7.0)
    assert cli("export", checkpoint_path, "--out", tmp_path / "model", "--matcher", method.matcher).exit_code == 0
    assert json.loads((tmp_path / "model" / "model.json").read_text())["origin"]["method"] == "fixed-scale"
    assert_scores_match_torch(checkpoint_path, tmp_path / "model", 2e-3)
    (from_checkpoint,), (from_export,) = (
        cli("evaluate", model, "--data", image_directory, "--episodes", 20, "--json").records
        for model in (checkpoint_path, tmp_path / "model")
    )
    assert from_export["accuracy"] == pytest.approx(from_checkpoint["accuracy"], abs=0.5)


def test_exporting_a_method_without_a_matcher_names_the_attribute(cli, checkpoint_path, tmp_path, monkeypatch):
    monkeypatch.setattr(FixedScale, "matcher", None)
    assert "set `matcher` on FixedScale" in cli("export", checkpoint_path, "--out", tmp_path / "model").stderr
