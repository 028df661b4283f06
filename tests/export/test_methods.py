"""Every trained method, from its checkpoint to predictions on a device."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
from export.tiny import METHODS, SIZE, generate_class_images

from edgefsl import Recognizer
from edgefsl.api import load_model, open_inner_loop
from edgefsl.engines import registry
from edgefsl.errors import ModelError
from edgefsl.export.model_directory import export_model_directory
from edgefsl.export.profile import Profile
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.matchers.classifier import MATCHERS
from export import tiny

pytestmark = tiny.needs_torch


def standardize_scores(scores):
    """A matcher may drop a positive factor, and a term that all of a query's classes share."""
    centered = scores - scores.mean(axis=1, keepdims=True)
    return centered / np.linalg.norm(centered, axis=1, keepdims=True)


def assert_scores_match_torch(path, directory, atol):
    import torch

    from edgefsl.training.checkpoint import Checkpoint

    model, shot_counts = load_model(directory, "onnxruntime"), np.array([1, 3, 2, 1, 2, 1, 1])
    shots, queries = np.split(generate_synthetic_images(shot_counts.sum() + 9, model.input_size), [shot_counts.sum()])
    method = Checkpoint.load(path).method
    with torch.no_grad():
        labels = torch.arange(len(shot_counts)).repeat_interleave(torch.tensor(shot_counts))
        expected = method(torch.tensor(shots), labels, torch.tensor(queries)).numpy()
    model = model.apply_adaptation(model.compute_adaptation(shots, shot_counts))
    ranker, _ = MATCHERS[model.manifest.matcher](
        model.build_support_set(model.embed_images(shots)[:, None], shot_counts, len(shot_counts))
    )
    embeddings = model.embed_images(queries)
    actual = ranker.compute_scores(embeddings, model.normalize_embeddings(embeddings))
    np.testing.assert_allclose(standardize_scores(actual), standardize_scores(expected), atol=atol)


def test_every_method_that_trains_is_tested_here():
    from edgefsl.training.methods import METHODS as REGISTERED_METHODS

    assert set(METHODS) == set(REGISTERED_METHODS)


@pytest.mark.parametrize(("precision", "atol"), [("fp32", 2e-4), ("fp16", 0.02)])
@pytest.mark.parametrize("method", METHODS)
def test_an_exported_model_scores_imbalanced_classes_as_torch_does(method, precision, atol):
    assert_scores_match_torch(tiny.get_checkpoint_path(method), tiny.get_model_directory(method, precision), atol)


@pytest.mark.parametrize(
    ("method", "recipe_overrides"),
    [
        ("protonet", {"method__distance": "euclidean"}),
        ("maml", {"backbone__name": "resnet12", "backbone__width": 4, "backbone__frozen_layers": 2}),
        ("proto-graph", {"backbone__name": "mobilenetv3_small_050", "backbone__width": 64, "data__size": 64}),
    ],
)
def test_other_distances_and_backbones_export_too(tmp_path, method, recipe_overrides):
    export_model_directory(str(path := tiny.get_checkpoint_path(method, **recipe_overrides)), tmp_path, Profile())
    assert_scores_match_torch(path, tmp_path, 2e-3)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_enrolls_recognizes_and_rejects_unknowns(tmp_path, method):
    with Recognizer.open(tmp_path / "g.db", tiny.get_model_directory(method), engine="onnxruntime") as recognizer:
        for class_index in range(3):
            recognizer.enroll(f"class{class_index}", generate_class_images(class_index, 2 + class_index))
            labels = [
                recognizer.match(generate_class_images(index, 1, seed=1)[0]).label for index in range(class_index + 1)
            ]
            assert labels == [f"class{index}" for index in range(class_index + 1)]
        unknown_labels = [recognizer.match(image).label for image in generate_synthetic_images(48, SIZE)[8:]]
        assert unknown_labels.count(None) >= 30
        recognizer.delete("class1")
        assert recognizer.match(generate_class_images(1, 1)[0]).nearest != "class1"


@pytest.mark.parametrize("method", ["proto-graph", "inner-attention", "cavia"])
def test_a_new_class_changes_the_embeddings_but_not_the_engine(tmp_path, monkeypatch, method):
    with Recognizer.open(tmp_path / "g.db", tiny.get_model_directory(method), engine="onnxruntime") as recognizer:
        monkeypatch.setattr(registry, "OnnxEngine", None)  # opening another would fail
        embeddings = []
        for class_index in range(3):
            recognizer.enroll(f"class{class_index}", generate_class_images(class_index, 2))
            embeddings.append(recognizer.get_classifier().model.embed_images(generate_class_images(5, 1)))
    assert np.abs(embeddings[2] - embeddings[1]).max() > 1e-4


@pytest.mark.parametrize("method", ["maml", "cavia"])
def test_without_torch_an_enrolled_gallery_matches_and_rejects_changes(tmp_path, monkeypatch, method):
    query = generate_class_images(1, 1, seed=1)[0]
    with Recognizer.open(tmp_path / "g.db", tiny.get_model_directory(method)) as recognizer:
        recognizer.enroll_many({"a": generate_class_images(0, 2), "b": generate_class_images(1, 2)})
        expected = recognizer.match(query)
    open_inner_loop.cache_clear()
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else find_spec(name))
    with Recognizer.open(tmp_path / "g.db") as recognizer:
        assert recognizer.match(query) == expected
        with pytest.raises(ModelError, match=r"pip install .*\[train\]"):
            recognizer.enroll("c", generate_class_images(2, 2))
        assert recognizer.classes() == {"a": 2, "b": 2}


def test_another_checkpoint_in_the_directory_is_rejected(tmp_path):
    directory = shutil.copytree(tiny.get_model_directory("maml"), tmp_path / "model")
    shutil.copy(tiny.get_checkpoint_path("cavia"), directory / "checkpoint.safetensors")
    with Recognizer.open(tmp_path / "g.db", directory) as recognizer, pytest.raises(ModelError, match="damaged"):
        recognizer.enroll("a", generate_class_images(0, 2))


def test_the_command_line_goes_from_checkpoint_to_predictions(cli, tmp_path):
    image_directory, output_directory = tiny.get_image_directory(), tmp_path / "model"
    (result,) = cli(
        "export",
        tiny.get_checkpoint_path("proto-graph"),
        "--out",
        output_directory,
        "--images",
        image_directory,
        "--json",
    ).records
    assert (result["precision"], result["matcher"]) == ("fp32", "prototype-cosine") and result["error"] < 1e-3
    assert cli("enroll", "--folder", image_directory, "--model", output_directory).exit_code == 0
    predictions = cli("recognize", image_directory / "thing3", "--engine", "onnxruntime", "--json").records
    assert [prediction["nearest"] for prediction in predictions] == ["thing3"] * 6
    assert cli("gallery", "check").exit_code == 0
    centers = [
        json.loads((path / "model.json").read_text())["centre"]
        for path in (output_directory, tiny.get_model_directory("proto-graph"))
    ]
    assert centers[0] != centers[1]


def test_a_graph_that_disagrees_with_torch_is_not_written(tmp_path, monkeypatch):
    from edgefsl.export.from_torch import methods

    def convert_modified_network(network, *arguments):
        network.backbone.mean += 40
        return convert_to_onnx(network, *arguments)

    path, convert_to_onnx = tiny.get_checkpoint_path("protonet"), methods.convert_to_onnx
    monkeypatch.setattr(methods, "convert_to_onnx", convert_modified_network)
    with pytest.raises(ModelError, match="disagrees with torch"):
        export_model_directory(str(path), tmp_path / "out", Profile())
    assert not (tmp_path / "out").exists()


def test_a_timm_model_exports_for_the_whitened_matcher(cli, tmp_path):
    name = "timm:mobilenetv4_conv_small.e2400_r224_in1k"
    (result,) = cli("export", name, "--size", 64, "--precision", "fp16", "--out", tmp_path / "m", "--json").records
    embeddings = load_model(tmp_path / "m").embed_images(generate_class_images(0, 2))
    assert (result["precision"], result["matcher"]) == ("fp16", "whitened")
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    assert "Unknown backbone" in cli("export", "timm:nothing", "--out", tmp_path / "n").stderr
