"""The Jetson pipelines, with software elements in place of NVIDIA's. Needs an OpenCV with GStreamer."""

import base64
import hashlib
import logging
import os
from contextlib import ExitStack
from urllib.parse import quote

import cv2
import pytest
from live.helpers import Daemon, find_free_port, require_executable, wait_until

from edgefsl.imaging import gstreamer
from edgefsl.imaging.camera_mode import CameraMode
from edgefsl.imaging.video_source import VideoSource

pytestmark = pytest.mark.skipif(
    not (cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER) or os.environ.get("EDGEFSL_EXPECT_GSTREAMER")),
    reason="needs an OpenCV with GStreamer, such as Debian's python3-opencv",
)
PASSWORD = 'hunter2" ! fakesink name=\\ @x'  # the server accepts it only if the pipeline keeps it as text
ENCODERS = {
    "h264": "libx264 -preset ultrafast -tune zerolatency",
    "h265": "libx265 -preset ultrafast -tune zerolatency -x265-params log-level=none",
}


@pytest.fixture
def jetson(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO, "edgefsl")
    (tmp_path / "nv_tegra_release").touch()
    monkeypatch.setattr(gstreamer, "TEGRA_RELEASE", tmp_path / "nv_tegra_release")


@pytest.fixture
def software_elements(monkeypatch):
    create_capture = cv2.VideoCapture

    def substitute_elements(pipeline, *arguments):
        for element, substitute in {
            "nvv4l2decoder": "avdec_h265" if "h265parse" in pipeline else "avdec_h264",
            "nvvidconv": "videoconvert",
            "nvarguscamerasrc sensor-id=1": "videotestsrc is-live=true",
            "(memory:NVMM)": "",
        }.items():
            pipeline = pipeline.replace(element, substitute)
        return create_capture(pipeline, *arguments)

    monkeypatch.setattr(cv2, "VideoCapture", substitute_elements)


@pytest.fixture
def publish_stream(tmp_path):
    """Return a function that publishes a red video with an audio track, and returns the URL."""
    port, config = find_free_port(), tmp_path / "mediamtx.yml"
    disabled = "".join(f"{protocol}: false\n" for protocol in ("rtmp", "hls", "webrtc", "srt"))
    digest = base64.b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()
    users = f"[{{user: me, pass: 'sha256:{digest}', permissions: [{{action: publish}}, {{action: read}}]}}]"
    config.write_text(
        f"logDestinations: [file]\nlogFile: {tmp_path}/server.log\nrtspAddress: 127.0.0.1:{port}\n"
        f"rtspTransports: [tcp]\n{disabled}authInternalUsers: {users}\npaths: {{cam: }}\n"
    )

    def publish_codec(codec):
        arguments = (
            "-v error -re -f lavfi -i color=red:s=320x240:r=15 -re -f lavfi -i sine=r=8000 -c:a pcm_mulaw "
            f"-c:v {ENCODERS[codec]} -g 5 -pix_fmt yuv420p -f rtsp -rtsp_transport tcp "
            f"rtsp://me:{quote(PASSWORD)}@127.0.0.1:{port}/cam"
        )
        stack.callback(Daemon([require_executable("ffmpeg"), *arguments.split()]).start().kill)
        wait_until(lambda: "is publishing" in (tmp_path / "server.log").read_text())
        return f"rtsp://me:{PASSWORD}@127.0.0.1:{port}/cam"

    with ExitStack() as stack:
        stack.callback(Daemon([require_executable("mediamtx"), config], port).start().kill)
        yield publish_codec


def assert_reads_red(url):
    with VideoSource(url) as source:
        assert source.is_live
        frame = next(frame for frame in source if frame.index == 10)  # frames before the first key frame may be gray
        assert frame.image[120, 160].tolist() == pytest.approx([0, 0, 255], abs=30)


@pytest.mark.parametrize("codec", gstreamer.RTSP_CODECS)
def test_rtsp_uses_the_hardware_pipeline(jetson, software_elements, publish_stream, caplog, codec):
    assert_reads_red(publish_stream(codec))
    assert "with the hardware decoder" in caplog.text
    assert "hunter2" not in caplog.text


def test_rtsp_falls_back_to_ffmpeg_without_the_hardware_elements(jetson, publish_stream, caplog):
    assert_reads_red(publish_stream("h264").replace(PASSWORD, quote(PASSWORD)))
    assert "Decoding with FFmpeg" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_csi_camera_gets_the_requested_mode(software_elements):
    with VideoSource("csi://1", CameraMode(320, 180, 12.5)) as source:
        assert source.mode == CameraMode(320, 180, 12.5, "NV12")
        assert next(iter(source)).image.shape == (180, 320, 3)
