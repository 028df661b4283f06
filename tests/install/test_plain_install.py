"""The README's first command, on a copy of the checkout, and then recognition from that installation alone."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from media import read_frames, write_video

ROOT = Path(__file__).parents[2]
# Measures peak RSS through a small intermediate process, since a forked child inherits its parent's peak.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[2:]).returncode
open(sys.argv[1], "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024))
sys.exit(status)
"""


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    shutil.copytree(ROOT / "edgefsl", directory / "edgefsl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".python-version", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    command = next(line for line in (ROOT / "README.md").read_text().splitlines() if "bin/edgefsl demo" in line)
    environment = os.environ | {"EDGEFSL_CACHE": str(directory / "cache"), "PYTHONPATH": ""}
    demo = subprocess.run(command, shell=True, cwd=directory, env=environment, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    shutil.rmtree(directory / "edgefsl")
    return directory, demo.stdout


def test_the_first_command_runs_the_demo_without_torch(installation):
    directory, output = installation
    assert "gear in 30 of 30" in output
    installed = subprocess.run(
        [directory / ".venv/bin/pip", "freeze"], capture_output=True, text=True, check=True
    ).stdout
    assert "onnxruntime" in installed
    assert "torch" not in installed


def test_it_enrolls_two_objects_from_real_video_in_bounded_memory(installation, test_data, tmp_path):
    bin_directory = installation[0] / ".venv/bin"
    environment = os.environ | {"EDGEFSL_CACHE": str(tmp_path / "cache")}  # so the first use is measured too

    def run_edgefsl(*arguments):
        max_bytes = 300e6 if (tmp_path / "cache").exists() else 350e6  # first use also builds and quantizes the model
        command = [
            bin_directory / "python",
            "-c",
            PEAK_MEMORY_SCRIPT,
            "peak",
            bin_directory / "edgefsl",
            *arguments,
            "--json",
        ]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
        assert int((tmp_path / "peak").read_text()) < max_bytes
        return [json.loads(line) for line in result.stdout.splitlines()]

    videos = {name: test_data / f"video/{name}.mp4" for name in ("cup", "box")}
    for name, video in videos.items():
        frames = read_frames(video)
        run_edgefsl("enroll", name, "--source", write_video(tmp_path / f"{name}.avi", frames[: len(frames) // 3]))
    for name, video in videos.items():
        labels = [line["label"] for line in run_edgefsl("recognize", video)]
        held_out_labels = labels[len(labels) // 3 :]
        assert held_out_labels.count(name) >= 0.9 * len(held_out_labels)
        assert set(held_out_labels) <= {name, None}
    assert {line["label"] for line in run_edgefsl("recognize", test_data / "video/tree.avi")} == {None}
