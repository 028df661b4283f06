"""The install script and the systemd unit, as far as they can be tested without a Jetson."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from edgefsl.imaging.video_source import VideoSource

RUNTIME = Path(__file__).parents[2] / "runtime"

# Mocks JetPack's Python and every program that the script calls, and logs each call.
MOCK_PROGRAM = """#!/bin/bash
echo "$(basename "$0") $*" >> "$HOME/calls"
case "$*" in
    *"$FAILS_ON"*) echo "original error text" >&2; exit 1 ;;
    *distributions*) [ -z "$WHEEL_PATH" ] || PYTHONPATH=$WHEEL_PATH exec "$REAL_PYTHON" -S "$@" ;;
    *numpy.__version__*) echo 2 ;;
    *cuDriverGetVersion*) echo 12 ;;
    "-m venv"*) mkdir -p "$4/bin"; cp "$0" "$4/bin/pip"; cp "$0" "$4/bin/edgefsl"
        echo 'include-system-site-packages = true' > "$4/pyvenv.cfg" ;;
esac
"""


@pytest.fixture
def install_script(tmp_path):
    (bin_directory := tmp_path / "bin").mkdir()
    for name in ("python3", "systemctl", "loginctl"):
        (bin_directory / name).write_text(MOCK_PROGRAM)
        (bin_directory / name).chmod(0o755)

    def run_script(*options, fails_on="nothing at all", wheel_path=""):
        environment = {"HOME": tmp_path, "PYTHON": bin_directory / "python3", "FAILS_ON": fails_on}
        environment |= {"WHEEL_PATH": wheel_path, "REAL_PYTHON": sys.executable}
        environment["PATH"] = f"{bin_directory}{os.pathsep}{os.defpath}"
        command = [RUNTIME / "install-jetson.sh", *options]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    return run_script


def test_the_install_keeps_jetpacks_libraries_and_is_idempotent(install_script, tmp_path):
    assert install_script("--service").returncode == 0
    calls = (tmp_path / "calls").read_text()
    expected_calls = [
        "-m venv --system-site-packages",
        "numpy<2 cuda-bindings==12.*",
        "uninstall --yes opencv-python-headless",
    ]
    offsets = [calls.index(call) for call in [*expected_calls, "enable edgefsl.service", "edgefsl doctor"]]
    assert offsets == sorted(offsets)
    (unit := tmp_path / ".config/systemd/user/edgefsl.service").write_text("edited")
    assert install_script("--service").returncode == 0 and unit.read_text() == "edited"
    assert (tmp_path / ".local/bin/edgefsl").is_file()


@pytest.mark.parametrize(
    ("fails_on", "advice"),
    [
        ("version_info", "JetPack 5"),
        ("import tensorrt", "nvidia-jetpack"),
        ("import tensorrt", "nvidia-l4t-dla-compiler"),
        ("-s -c import cv2", "cannot import cv2"),
        ("ensurepip", "python3-venv"),
        ("cuDriverGetVersion", "driver"),
    ],
)
def test_a_missing_dependency_stops_the_install_before_any_change(install_script, tmp_path, fails_on, advice):
    result = install_script(fails_on=fails_on)
    assert result.returncode == 1 and advice in result.stderr and not (tmp_path / ".local").exists()
    assert "original error text" in result.stderr


@pytest.mark.parametrize("has_gstreamer", [False, True])
def test_an_opencv_wheel_outside_the_environment_needs_gstreamer(install_script, tmp_path, has_gstreamer):
    user_site = tmp_path / "user-site"
    (user_site / "opencv_python-4.12.dist-info").mkdir(parents=True)
    (user_site / "opencv_python-4.12.dist-info/METADATA").write_text("Name: opencv-python\nVersion: 4.12\n")
    (user_site / "cv2.py").write_text(
        f"CAP_GSTREAMER = 1800\nclass videoio_registry:\n    hasBackend = lambda backend: {has_gstreamer}\n"
    )
    process = install_script(wheel_path=user_site)
    assert (process.returncode, (tmp_path / ".local").exists()) == ((0, True) if has_gstreamer else (1, False))
    if not has_gstreamer:
        assert f"opencv-python in {user_site}" in process.stderr and "python3 -m pip uninstall" in process.stderr


def test_a_dry_run_and_an_unrelated_directory_change_nothing(install_script, tmp_path):
    assert "-m venv" in install_script("--dry-run", "--service").stdout and not (tmp_path / ".local").exists()
    assert install_script("--venv", tmp_path / "bin").returncode == 1
    assert install_script("--venv").returncode == 2


def test_the_unit_command_line_is_valid(cli):
    unit = (RUNTIME / "edgefsl.service").read_text()
    options = re.search(r'EDGEFSL_OPTIONS=(.*)"', unit)[1]
    _, *arguments = shlex.split(re.search(r"ExecStart=(.*)", unit)[1].replace("$EDGEFSL_OPTIONS", options))
    result = cli(*arguments)
    assert result.exit_code == 1 and "gallery" in result.stderr  # a usage error would exit with 2


def test_a_gstreamer_pipeline_yields_frames():
    if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        assert not os.environ.get("EDGEFSL_EXPECT_GSTREAMER"), f"{cv2.__file__} has no GStreamer, in {sys.prefix}"
        pytest.skip("needs an OpenCV with GStreamer, such as Debian's python3-opencv")
    with VideoSource("videotestsrc pattern=red num-buffers=5 ! video/x-raw,width=320,height=240") as source:
        frames = [frame.image for frame in source]
    assert [frame.shape for frame in frames] == [(240, 320, 3)] * 5
    assert frames[0][0, 0].tolist() == pytest.approx([0, 0, 255], abs=5)
