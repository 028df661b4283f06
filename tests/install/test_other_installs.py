"""Enrollment and recognition from each package format, on the oldest and newest Python and the minimum dependencies."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from media import write_images

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--outdir", directory, ROOT)
    return {
        "wheel": next(directory.glob("*.whl")),
        "sdist": next(directory.glob("*.tar.gz")),
        "git": f"git+{ROOT.as_uri()}",
    }


def list_minimum_pins(wheel):
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("METADATA"))).decode()
    requirements = [line for line in re.findall(r"Requires-Dist: (.*)", metadata) if "extra ==" not in line]
    assert all(">=" in line for line in requirements)
    return [line.replace(">=", "==", 1) for line in requirements]


def test_the_packages_exclude_checkpoints_and_environments(packages):
    with zipfile.ZipFile(packages["wheel"]) as wheel:
        assert all(name.startswith("edgefsl") for name in wheel.namelist())
    with tarfile.open(packages["sdist"]) as sdist:
        assert not any(name.split("/")[1] in ("models", ".venv") for name in sdist.getnames())


@pytest.mark.parametrize(
    ("version", "package", "pin_minimum"),
    [
        ("3.10", "wheel", True),
        ("3.10", "sdist", False),
        ("3.10", "git", False),
        ("3.14", "wheel", False),
        ("3.14", "sdist", False),
        ("3.14", "git", False),
    ],
)
def test_the_installed_commands_run(
    packages, synthetic_clips, synthetic_frames, tmp_path, version, package, pin_minimum
):
    if not (python := os.environ.get(f"EDGEFSL_PYTHON_{version.replace('.', '')}") or shutil.which(f"python{version}")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Python {version}")
    run_command(python, "-m", "venv", tmp_path / "venv")
    pins = list_minimum_pins(packages["wheel"]) if pin_minimum else []
    run_command(tmp_path / "venv/bin/pip", "install", "--no-compile", packages[package], *pins)
    (tmp_path / "libGL.so.1").touch()  # shadows the real one, so that whatever needs it fails as on a bare server
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "EDGEFSL_CACHE": str(tmp_path / "cache")}

    def run_edgefsl(*arguments):
        return run_command(tmp_path / "venv/bin/edgefsl", *arguments, cwd=tmp_path, env=environment)

    run_edgefsl("enroll", "gear", "--source", synthetic_clips["gear"])
    run_edgefsl("enroll", "board", *write_images(tmp_path / "board", synthetic_frames["board"][::2]))
    image_paths = write_images(tmp_path / "new", [frames[1] for frames in synthetic_frames.values()])
    json_lines = run_edgefsl("recognize", *image_paths, "--json", "--save", "out").splitlines()
    assert [json.loads(line)["label"] for line in json_lines] == ["gear", "board", None, None]
    assert '"label": "gear"' in run_edgefsl("run", "--source", synthetic_clips["gear"], "--json")
    assert "gear" in run_edgefsl("gallery", "check")
    assert "gear" in run_edgefsl("serve", "--source", synthetic_clips["gear"], "--no-replay", "--port", "0", "--json")
    shutil.rmtree(tmp_path / "venv")
