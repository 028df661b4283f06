import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import cv2
import pytest

from edgefsl import SourceError
from edgefsl.imaging.video_source import VideoSource


def test_a_file_gives_every_frame_with_its_time(synthetic_clips, tmp_path):
    with VideoSource(shutil.copy(synthetic_clips["gear"], tmp_path / "Größe 100%d!.AVI")) as source:
        frames = list(source)
    assert not source.is_live
    assert [(frame.index, frame.time) for frame in frames] == [(index, index / 15) for index in range(45)]


def test_skip_frame_advances_until_the_end(synthetic_clips):
    with VideoSource(synthetic_clips["gear"]) as source:
        assert [source.skip_frame() for _ in range(46)] == [True] * 45 + [False]


def test_a_wrong_frame_count_in_the_header_is_no_error(test_data):
    with VideoSource(test_data / "video/tree.avi") as source:
        assert len(list(source)) == 68


def test_a_missing_or_damaged_video_is_named(tmp_path):
    with pytest.raises(SourceError, match=r"clip\.mp4: no such video"):
        VideoSource(tmp_path / "clip.mp4")
    (tmp_path / "clip.mp4").write_text("notes")
    with pytest.raises(SourceError, match=r"clip\.mp4 is damaged"):
        VideoSource(tmp_path / "clip.mp4")


@pytest.mark.parametrize(
    ("available_indices", "advice"), [((1, 2), "Cameras found: 1, 2. Try --camera 1."), ((), "csi://0")]
)
def test_a_missing_camera_says_what_to_try(monkeypatch, available_indices, advice):
    monkeypatch.setattr(
        cv2, "VideoCapture", lambda index, _: SimpleNamespace(isOpened=lambda: index in available_indices)
    )
    with pytest.raises(SourceError, match=f"camera 0 did not open.*{advice}"):
        VideoSource(0)


def test_an_unreachable_stream_is_named_without_its_password():
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        with pytest.raises(SourceError, match=r"rtsp://127.0.0.1:\d+ did not open"):
            VideoSource(f"rtsp://admin:hunter2@127.0.0.1:{reserved_socket.getsockname()[1]}/live")


def test_a_pipeline_needs_gstreamer_and_says_so(monkeypatch):
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda backend: False)
    with pytest.raises(SourceError, match="csi://0 needs GStreamer"):
        VideoSource("csi://0")


@pytest.mark.parametrize("is_enabled", [False, True])
def test_a_python_program_prints_opencv_logs_only_if_the_environment_enables_them(is_enabled):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENCV_")}
    if is_enabled:
        environment |= {"OPENCV_LOG_LEVEL": "DEBUG", "OPENCV_FFMPEG_LOGLEVEL": "48"}
    script = (
        "import contextlib, sys; from edgefsl import SourceError\n"
        "from edgefsl.imaging.video_source import VideoSource\n"
        "with contextlib.suppress(SourceError): VideoSource(sys.argv[1])"
    )
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        url = f"rtsp://admin:hunter2@127.0.0.1:{reserved_socket.getsockname()[1]}/live"
        command = [sys.executable, "-c", script, url]
        output = subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
    assert "Connection refused" in output if is_enabled else output == ""
