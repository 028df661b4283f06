import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def test_data():
    directory = os.environ.get("EDGEFSL_TEST_DATA")
    if not directory:
        pytest.skip("needs real images and videos: set EDGEFSL_TEST_DATA (see docs/development.md)")
    return Path(directory)


@pytest.fixture(autouse=True)
def _isolated_default_gallery(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFSL_GALLERY", str(tmp_path / "gallery.db"))


@pytest.fixture(scope="session")
def fast_model():
    from edgefsl.models.embedding_model import EmbeddingModel

    return EmbeddingModel.load("fast")


@pytest.fixture(scope="session")
def synthetic_clips(tmp_path_factory):
    """Synthetic videos of a gear, a circuit board, a mug and the empty table, for tests that need no real images."""
    from edgefsl import demo

    directory = tmp_path_factory.mktemp("clips")
    painters = dict(
        zip(("gear", "board", "mug", "table"), (demo.KNOWN_OBJECTS | demo.UNKNOWN_OBJECTS).values(), strict=True)
    )
    return {
        name: demo.draw_clip(directory / f"{name}.avi", draw_sprite, 3, seed=0)
        for name, draw_sprite in painters.items()
    }


@pytest.fixture(scope="session")
def synthetic_frames(synthetic_clips):
    """Nine frames of each clip."""
    from media import read_frames

    return {name: read_frames(clip)[::5] for name, clip in synthetic_clips.items()}


@pytest.fixture(scope="session")
def compositing_directory(test_data, tmp_path_factory):
    """A few of the cutouts and background photos that synthetic scenes are made of."""
    directory = tmp_path_factory.mktemp("compositing")
    for name in "cutouts", "backgrounds":
        (directory / name).mkdir()
        for path in sorted((test_data / name).iterdir())[:4]:
            shutil.copy(path, directory / name)
    return directory


@pytest.fixture
def enrolled_recognizer(recognizer, synthetic_frames):
    """`recognizer`, with the gear and the board enrolled from their even-indexed `synthetic_frames`."""
    recognizer.enroll_many({name: synthetic_frames[name][::2] for name in ("gear", "board")})
    return recognizer


@pytest.fixture(scope="session")
def _scene_gallery_path(tmp_path_factory):
    from edgefsl import Recognizer
    from edgefsl.imaging.sprites import draw_scene

    path = tmp_path_factory.mktemp("scenes") / "gallery.db"
    scenes = [draw_scene(["gear", "circuit board"] * 3, seed) for seed in range(2)]
    with Recognizer.open(path) as recognizer:
        recognizer.enroll_scenes(scenes)
        recognizer.detect(scenes[0][0])  # caches the fit
    return path


@pytest.fixture
def scene_recognizer(_scene_gallery_path, tmp_path, request):
    """`recognizer`, with gears and circuit boards enrolled from `draw_scene`'s seeds 0 and 1. List it first."""
    shutil.copy(_scene_gallery_path, tmp_path / "gallery.db")
    return request.getfixturevalue("recognizer")


@pytest.fixture
def recognizer(tmp_path):
    """A recognizer on an empty gallery, which is also this test's default gallery."""
    from edgefsl import Recognizer

    with Recognizer.open(tmp_path / "gallery.db") as recognizer:
        yield recognizer


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process. An unhandled exception fails the test."""
    from edgefsl.cli.app import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["edgefsl", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


@pytest.fixture
def small_model(tmp_path):
    from engines.networks import write_model

    return write_model(tmp_path / "small")


@pytest.fixture
def run_without_torch(tmp_path, monkeypatch, pytestconfig):
    """Run the command line in a subprocess that, like its children, cannot import torch, timm or matplotlib."""
    (site_directory := tmp_path / "site").mkdir()
    (site_directory / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(torch=None, timm=None, matplotlib=None)"
    )
    monkeypatch.setenv("PYTHONPATH", f"{site_directory}:{pytestconfig.rootpath}")

    def run_command(*arguments):
        command = [sys.executable, "-m", "edgefsl", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return run_command


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def records(self):
        return [json.loads(line) for line in self.stdout.splitlines()]
