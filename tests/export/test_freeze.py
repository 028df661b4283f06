import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from export.tiny import generate_class_images

from edgefsl import Recognizer
from edgefsl.datasets.open_set import read_image_sets
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.export import agreement
from edgefsl.export.freeze import freeze_gallery
from edgefsl.export.profile import Profile
from edgefsl.graph.editing import replace_weights
from edgefsl.graph.inspection import get_precision
from edgefsl.imaging.decoding import read_image
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.matchers import open_set
from edgefsl.matchers.classifier import MATCHERS
from export import tiny

QUERIES = [
    *(generate_class_images(index, 1, noise, seed=1)[0] for index in range(5) for noise in (5, 30, 60)),
    *generate_synthetic_images(12, 64)[5:],
]


@pytest.fixture(autouse=True)
def small_comparison(monkeypatch):
    monkeypatch.setattr(agreement, "IMAGE_COUNT", 40)


def assert_frozen_matches_recognizer(cli, tmp_path, recognizer, *options, atol=1e-3, gallery=None):
    output_path = tmp_path / "frozen.onnx"
    result = cli("export", "--gallery", (gallery or recognizer.gallery).path, "--out", output_path, *options)
    assert result.exit_code == 0, result.stderr
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(output_path).metadata_props}
    labels = [*metadata["names"], None]
    images = np.array([resize_to_square(query, metadata["input_size"]) for query in QUERIES])
    actual = OnnxEngine(output_path.read_bytes()).run({"image": images})
    expected = recognizer.match_many([(query, None) for query in QUERIES])
    assert [labels[index] for index in actual["nearest"]] == [match.nearest for match in expected]
    assert [labels[index] for index in actual["label"]] == [match.label for match in expected]
    np.testing.assert_allclose(actual["score"], [match.score for match in expected], atol=atol)
    assert (actual["scores"].argmax(axis=1) == actual["nearest"]).all()
    assert metadata["threshold"] == recognizer.threshold
    assert len({match.label is None for match in expected}) == 2
    return onnx.load(output_path), actual


def enroll_classes(recognizer):
    recognizer.enroll_many({f"thing {index} ✓": generate_class_images(index, 1 + index) for index in range(3)})
    recognizer.enroll_background(generate_class_images(3, 2))


@pytest.mark.parametrize("matcher", MATCHERS)
def test_every_matcher_freezes(cli, tmp_path, small_model, matcher):
    with Recognizer.open(tmp_path / "g.db", small_model, matcher=matcher, tolerance=0.1) as recognizer:
        enroll_classes(recognizer)
        _, outputs = assert_frozen_matches_recognizer(cli, tmp_path, recognizer)
    assert (outputs["score"] == 0).any()  # a background shot was nearest


@tiny.needs_torch
@pytest.mark.parametrize(
    ("method", "precision"),
    [*((name, "fp32") for name in tiny.METHODS), ("proto-graph", "fp16"), ("proto-graph", "int8"), ("maml", "int8")],
)
def test_every_method_freezes(cli, tmp_path, method, precision):
    model_directory = tiny.get_model_directory(method, precision)
    with Recognizer.open(tmp_path / "g.db", model_directory, engine="onnxruntime") as recognizer:
        enroll_classes(recognizer)
        frozen, _ = assert_frozen_matches_recognizer(cli, tmp_path, recognizer, atol=0.005)
    assert ([tensor.name for tensor in frozen.graph.input], get_precision(frozen)) == (["image"], precision)


def test_one_class_of_the_default_model_freezes_for_the_oldest_jetpack(cli, tmp_path, request):
    assert cli("export", "fast", "--out", tmp_path / "float").exit_code == 0
    with Recognizer.open(tmp_path / "g.db", tmp_path / "float", engine="onnxruntime") as recognizer:
        recognizer.enroll("thing", generate_class_images(0, 3))
        profile = request.config.rootpath / "export" / "jetpack-5.1.toml"
        frozen, _ = assert_frozen_matches_recognizer(cli, tmp_path, recognizer, "--profile", profile, atol=0.03)
    assert (get_precision(frozen), frozen.opset_import[0].version, frozen.ir_version) == ("fp16", 16, 8)


def test_the_default_model_freezes_in_fp32_without_modifying_the_gallery(cli, tmp_path, recognizer):
    enroll_classes(recognizer)
    assert cli("export", "fast", "--out", tmp_path / "float").exit_code == 0
    original_bytes = recognizer.gallery.path.read_bytes()
    with Recognizer.open(tmp_path / "float.db", tmp_path / "float", engine="onnxruntime") as fp32_recognizer:
        enroll_classes(fp32_recognizer)
        frozen, _ = assert_frozen_matches_recognizer(cli, tmp_path, fp32_recognizer, gallery=recognizer.gallery)
    assert get_precision(frozen) == "fp32"
    assert recognizer.gallery.path.read_bytes() == original_bytes


def test_the_cpu_option_freezes_the_int8_graph_with_identical_scores(cli, tmp_path):
    with Recognizer.open(tmp_path / "g.db", engine="onnxruntime") as recognizer:
        # With this many shots, the metric is a dense matrix.
        recognizer.enroll_many({f"thing {index}": generate_class_images(index, 30) for index in range(3)})
        frozen, _ = assert_frozen_matches_recognizer(cli, tmp_path, recognizer, "--cpu")
    assert get_precision(frozen) == "int8"
    assert cli("export", "fast", "--cpu", "--out", tmp_path / "model").exit_code == 2


@pytest.mark.parametrize("options", [[], ["--deepstream"], ["--precision", "fp16"]], ids=" ".join)
def test_the_difference_from_recognize_is_stated_and_the_printed_steps_remove_it(cli, tmp_path, recognizer, options):
    enroll_classes(recognizer)
    command = "export", "--gallery", recognizer.gallery.path, *options, "--out"
    difference = cli(*command, tmp_path / "first", "--json").records[0]["difference"]
    assert difference["reference_precision"] == "int8" and difference["max_score_difference"] > 0.01
    assert 0 < difference["labeled_count"] < difference["image_count"] == 40

    text = cli(*command, tmp_path / "second").stdout
    assert f"{difference['label_mismatch_percent']:.1f}% of labels disagree" in text
    assert ("--cpu" in text) == ("--deepstream" not in options)
    steps = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  edgefsl ")]
    assert [cli(*(tmp_path / "model" if word == "DIR" else word for word in step)).exit_code for step in steps] == [
        0,
        0,
    ]
    difference = cli(*command, tmp_path / "third", "--json").records[0]["difference"]
    assert difference["label_mismatch_percent"] == 0 and difference["max_score_difference"] < 0.002


def test_a_changed_threshold_is_measured_as_label_mismatches_only(tmp_path, small_model):
    images = [resize_to_square(query, 32) for query in QUERIES]
    with Recognizer.open(tmp_path / "g.db", small_model, tolerance=0.5) as recognizer:
        enroll_classes(recognizer)
        frozen = freeze_gallery(recognizer, Profile())
    with Recognizer.open(tmp_path / "g.db", tolerance=0.01) as recognizer:
        matches = [recognizer.match(image) for image in images]
    difference = agreement.compare_answers(frozen, images, matches, "fp32")
    expected = 100 * np.mean([0.5 <= match.score < 0.99 for match in matches])
    assert difference.label_mismatch_percent == pytest.approx(expected, abs=0.01) and expected > 0
    assert difference.max_score_difference < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("shot_count", [1, 12])
def test_the_stated_difference_tracks_the_difference_on_test_images(tmp_path, test_data, monkeypatch, shot_count):
    monkeypatch.setattr(agreement, "IMAGE_COUNT", 400)
    (image_set,) = read_image_sets(test_data / "field" / "hands")
    with Recognizer.open(tmp_path / "g.db", engine="onnxruntime") as recognizer:
        recognizer.enroll_many({name: paths[:shot_count] for name, paths in image_set.support.items()})
        frozen, size = freeze_gallery(recognizer, Profile()), recognizer.model.input_size
        queries = [resize_to_square(read_image(path), size) for paths in image_set.queries.values() for path in paths]
        stated = agreement.measure_difference(frozen, recognizer)
        actual = agreement.compare_answers(frozen, queries, [recognizer.match(query) for query in queries], "int8")
    assert 160 < stated.labeled_count < 240
    assert stated.label_mismatch_percent == pytest.approx(actual.label_mismatch_percent, abs=7)  # 3 standard errors
    assert stated.mean_score_difference == pytest.approx(actual.mean_score_difference, rel=0.5)


def test_a_threshold_beyond_the_resolution_of_float32_gives_the_same_labels(tmp_path, small_model):
    images = [resize_to_square(query, 32) for query in QUERIES]
    manifest = json.loads((manifest_path := Path(small_model, "model.json")).read_text())
    manifest_path.write_text(json.dumps(manifest | {"head": {"stranger_median": -4.5}}))  # adds 18 to every logit
    with Recognizer.open(tmp_path / "g.db", small_model) as recognizer:
        enroll_classes(recognizer)
        tolerances = sorted(1 - recognizer.match(image).score for image in images)
    with Recognizer.open(tmp_path / "g.db", tolerance=(tolerances[1] * tolerances[2]) ** 0.5) as recognizer:
        assert np.float32(recognizer.threshold) == 1
        frozen = freeze_gallery(recognizer, Profile())
        expected = [recognizer.match(image).label is not None for image in images]
    labels = OnnxEngine(frozen.graph.SerializeToString()).run({"image": np.array(images)})["label"]
    assert (labels >= 0).tolist() == expected and sum(expected) == 2


def test_a_non_finite_embedding_gets_no_label(cli, tmp_path, small_model):
    with Recognizer.open(tmp_path / "g.db", small_model) as recognizer:
        enroll_classes(recognizer)
        frozen, _ = assert_frozen_matches_recognizer(cli, tmp_path, recognizer)
    corrupt_graph = replace_weights(frozen.SerializeToString(), {"head/center": np.full(24, np.nan)})
    outputs = OnnxEngine(corrupt_graph).run({"image": generate_synthetic_images(2, 32)})
    assert np.isnan(outputs["score"]).all() and (outputs["label"] == -1).all()


def test_a_graph_that_differs_from_the_open_set_scorer_is_not_written(cli, tmp_path, small_model, monkeypatch):
    with Recognizer.open(tmp_path / "g.db", small_model) as recognizer:
        enroll_classes(recognizer)
    monkeypatch.setattr(
        open_set.OpenSetScorer, "compute_scores", lambda self, directions, nearest: np.full(len(nearest), 0.5)
    )
    result = cli("export", "--gallery", tmp_path / "g.db", "--out", tmp_path / "frozen.onnx")
    assert result.exit_code == 1 and "reproduce the gallery's predictions" in result.stderr
    assert not (tmp_path / "frozen.onnx").exists()


def test_an_empty_or_missing_gallery_and_an_existing_file_are_rejected(cli, tmp_path, small_model):
    gallery_path, output_path = tmp_path / "g.db", tmp_path / "frozen.onnx"
    command = "export", "--gallery", gallery_path, "--out", output_path
    assert cli(*command).exit_code == 1 and not gallery_path.exists()
    with Recognizer.open(gallery_path, small_model) as recognizer:
        assert "is empty" in cli(*command).stderr
        enroll_classes(recognizer)
    output_path.write_text("existing")
    assert "exists" in cli(*command).stderr and output_path.read_text() == "existing"
