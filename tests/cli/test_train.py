import importlib.util
import json
import subprocess
import sys

import pytest
from training.toy import build_tiny_settings, format_set_options, write_classes

pytest.importorskip("torch")

from edgefsl.cli import train as commands
from edgefsl.errors import EdgeFSLError
from edgefsl.training.checkpoint import Checkpoint

EDGEFSL = [sys.executable, "-m", "edgefsl"]


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("EDGEFSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.chdir(tmp_path)
    return write_classes(tmp_path / "images", class_count=8, image_count=4)


def run_edgefsl(*arguments):
    return subprocess.run([*EDGEFSL, *arguments], capture_output=True, text=True, timeout=300)


def test_a_small_directory_trains_and_evaluates_with_options_alone(tmp_path):
    result = run_edgefsl(
        "train", "--method", "proto-graph", "--data", "images", *format_set_options(build_tiny_settings("proto-graph"))
    )
    assert result.returncode == 0, result.stderr
    assert "episodes 4/4" in result.stderr
    assert "edgefsl evaluate proto-graph.safetensors --data images" in result.stdout
    assert (tmp_path / "proto-graph.png").exists()

    name = "proto-graph.safetensors"
    record = json.loads(run_edgefsl("evaluate", name, "--data", "images", "--against", name, "--save", "--json").stdout)
    assert [record[key] for key in ("split", "ways", "queries", "episodes", "lead")] == ["test", 2, 3, 600, 0]
    assert 0 < record["ci95"] < record["accuracy"] <= 100
    assert Checkpoint.load(tmp_path / name).metadata.scores[-1].accuracy == record["accuracy"]


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    settings = build_tiny_settings("protonet") | {"episodes.steps": 150, "episodes.validate_every": 10}
    arguments = ["train", "--data", "images", "--device", "cpu", *format_set_options(settings)]
    with subprocess.Popen([*EDGEFSL, *arguments], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("episodes 10/"))
        process.kill()
    assert "Resuming" in run_edgefsl(*arguments).stderr
    assert json.loads(run_edgefsl(*arguments, "--out", "uninterrupted.safetensors", "--json").stdout)["split"] == "val"
    resumed, uninterrupted = (
        Checkpoint.load(tmp_path / f"{name}.safetensors") for name in ("protonet", "uninterrupted")
    )
    assert resumed.metadata.training.validations == uninterrupted.metadata.training.validations
    assert all(a.equal(b) for a, b in zip(resumed.method.parameters(), uninterrupted.method.parameters(), strict=True))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("train", 2, "Give a recipe"),
        ("train absent.toml", 1, "absent.toml: No such file"),
        ("train --method maml --data images --set episodes.step=3", 1, "unknown key episodes.step"),
        ("train --method maml --data images --set validation.ways=5", 1, "need 5 classes"),
        ("evaluate images/class00/0.png --data images", 1, "not a safetensors file"),
    ],
)
def test_invalid_input_is_explained_without_a_traceback(arguments, status, message):
    result = run_edgefsl(*arguments.split())
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_missing_extra_reports_the_install_command(image_directory, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(EdgeFSLError, match=r"pip install '\.\[train\]'"):
        commands.train(method="protonet", data_directory=image_directory)
