"""The `calibrate` command."""

import shutil
from pathlib import Path

import onnx
import pytest
from engines.networks import write_model

from edgefsl import Recognizer
from edgefsl.graph.inspection import get_precision
from edgefsl.graph.lint import find_tensorrt_incompatibilities
from edgefsl.models.directory import read_model_directory
from edgefsl.quantization.ranges import measure_ranges
from export import tiny

RECIPE_PATHS = sorted((Path(__file__).parents[2] / "calibration").glob("*.toml"))


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "small")


@pytest.mark.parametrize("recipe_path", RECIPE_PATHS, ids=lambda path: path.stem)
def test_recipe_produces_a_working_int8_model(cli, tmp_path, model, recipe_path):
    image_directory, output_directory = tiny.get_image_directory(), tmp_path / "int8"
    options = ("--images", image_directory, "--out", output_directory, "--recipe", recipe_path, "--json")
    (report,) = cli("calibrate", model, *options).records
    assert (report["method"], report["labelled"]) == (recipe_path.stem, True) and report["after"] > 90
    graph, manifest = read_model_directory(output_directory)
    assert manifest.precision == get_precision(onnx.load_from_string(graph)) == "int8"
    assert not list(find_tensorrt_incompatibilities(onnx.load_from_string(graph)))
    class_directories = sorted(image_directory.iterdir())
    with Recognizer.open(tmp_path / "g.db", output_directory) as recognizer:
        recognizer.enroll_many({"a": class_directories[0], "b": class_directories[1]})
        assert recognizer.match(tiny.generate_class_images(1, 1, seed=1)[0]).label == "b"


def test_calibrates_on_gallery_shots(cli, tmp_path, model):
    cli("enroll", "--folder", tiny.get_image_directory(), "--model", model)
    (report,) = cli("calibrate", model, "--gallery", tmp_path / "gallery.db", "--out", tmp_path / "a", "--json").records
    assert report["labelled"] and report["int8_layers"] >= 1


def test_calibrates_on_unlabeled_images_if_there_are_enough(cli, tmp_path, model):
    first_class, *other_classes = sorted(tiny.get_image_directory().iterdir())
    image_directory = shutil.copytree(first_class, tmp_path / "unlabeled")
    options = ("--images", image_directory, "--out", tmp_path / "int8", "--max-loss", 5, "--json")
    assert "expected at least 8 distinct images for calibration, found 6" in cli("calibrate", model, *options).stderr
    for class_directory in other_classes:
        shutil.copy(class_directory / "0.png", image_directory / f"{class_directory.name}.png")
    (report,) = cli("calibrate", model, *options).records
    assert not report["labelled"]


def test_model_that_exceeds_max_loss_is_not_written(cli, tmp_path, model, monkeypatch):
    def measure_coarse_ranges(*args):
        return {name: 1000 * magnitude for name, magnitude in measure_ranges(*args).items()}

    monkeypatch.setattr("edgefsl.quantization.calibration.measure_ranges", measure_coarse_ranges)
    result = cli("calibrate", model, "--images", tiny.get_image_directory(), "--out", tmp_path / "int8")
    assert result.exit_code == 1 and "accuracy drops from" in result.stderr and not (tmp_path / "int8").exists()


def test_invalid_arguments_write_nothing(cli, tmp_path, model):
    images_option, output_option = ("--images", tiny.get_image_directory()), ("--out", tmp_path / "int8")
    cli("export", model, "--out", tmp_path / "fp16", "--precision", "fp16")
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text("max_los = 3")
    assert "is fp16" in cli("calibrate", tmp_path / "fp16", *images_option, *output_option).stderr
    assert "not empty" in cli("calibrate", model, *images_option, "--out", model).stderr
    assert "max_loss" in cli("calibrate", model, *images_option, *output_option, "--recipe", recipe_path).stderr
    assert "not a directory" in cli("calibrate", model, "--images", tmp_path / "missing", *output_option).stderr
    assert cli("calibrate", model, *output_option).exit_code == 2
    assert read_model_directory(model)[1].precision == "fp32" and not (tmp_path / "int8").exists()
