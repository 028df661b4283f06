"""GStreamer captures: the user's pipelines, and a Jetson's CSI cameras and hardware RTSP decoder."""

import re
import string
from dataclasses import replace
from fractions import Fraction
from urllib.parse import quote

import cv2

from edgefsl.errors import SourceError
from edgefsl.filesystem import TEGRA_RELEASE
from edgefsl.imaging.camera_mode import CameraMode
from edgefsl.imaging.usb_camera import read_capture_mode

CSI_PIXEL_FORMAT = "NV12"  # the only output of nvarguscamerasrc
RTSP_CODECS = ("h264", "h265")
_BGR_SINK = "videoconvert ! video/x-raw,format=BGR ! appsink"
_NVMM_TO_BGR_SINK = f"nvvidconv ! video/x-raw,format=BGRx ! {_BGR_SINK} drop=true max-buffers=1 sync=false"
_UNESCAPED_PUNCTUATION = string.punctuation.replace('"', "").replace("\\", "")


def build_csi_pipeline(sensor_id: int, mode: CameraMode) -> str:
    frame_rate = Fraction(mode.fps or 30).limit_denominator(1001)
    return (
        f"nvarguscamerasrc sensor-id={sensor_id} ! video/x-raw(memory:NVMM),width={mode.width or 1280},"
        f"height={mode.height or 720},framerate={frame_rate.numerator}/{frame_rate.denominator} ! {_NVMM_TO_BGR_SINK}"
    )


def build_rtsp_pipeline(url: str, codec: str) -> str:
    """Percent-encode whatever could end the quoted `location`, so that `url` cannot add properties or elements."""
    location = quote(url, safe=_UNESCAPED_PUNCTUATION, errors="surrogateescape")
    location = re.sub(r"@(?=[^/]*@)", "%40", location)  # GStreamer ends the password at the first @, FFmpeg at the last
    return (
        f'rtspsrc location="{location}" protocols=tcp latency=200 tcp-timeout=5000000 ! '
        f"rtp{codec}depay ! {codec}parse ! nvv4l2decoder ! {_NVMM_TO_BGR_SINK}"
    )


def open_csi_camera(sensor_id: int, requested: CameraMode) -> tuple[cv2.VideoCapture, CameraMode]:
    """Return the capture and its negotiated mode."""
    advice = (
        f"Check the ribbon cable and that the sensor supports the request ({requested}), "
        "then try: sudo systemctl restart nvargus-daemon"
    )
    capture = _open_capture(build_csi_pipeline(sensor_id, requested), f"csi://{sensor_id}", advice)
    return capture, replace(read_capture_mode(capture), pixel_format=CSI_PIXEL_FORMAT)


def open_pipeline(pipeline: str, display_name: str) -> cv2.VideoCapture:
    complete_pipeline = pipeline if "appsink" in pipeline else f"{pipeline} ! {_BGR_SINK}"
    return _open_capture(complete_pipeline, display_name, "Try the pipeline with gst-launch-1.0 to see why.")


def supports_hardware_decoding(url: str) -> bool:
    return url.lower().startswith(("rtsp://", "rtsps://")) and TEGRA_RELEASE.exists() and _has_gstreamer()


def open_hardware_rtsp(url: str) -> cv2.VideoCapture | None:
    """Return a capture that decodes with NVDEC, or None if no codec's pipeline delivers a frame."""
    for codec in RTSP_CODECS:
        capture = cv2.VideoCapture(build_rtsp_pipeline(url, codec), cv2.CAP_GSTREAMER)
        if capture.grab():
            return capture
        capture.release()
    return None


def _has_gstreamer() -> bool:
    return cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)


def _open_capture(pipeline: str, display_name: str, advice: str) -> cv2.VideoCapture:
    if not _has_gstreamer():
        raise SourceError(
            f"{display_name} needs GStreamer, and this OpenCV was built without it. Use JetPack's or your "
            "distribution's (python3-opencv): make the virtual environment with --system-site-packages, "
            "and run `pip uninstall opencv-python-headless` in it."
        )
    capture = cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER)
    if not capture.isOpened():
        raise SourceError(f"{display_name} did not open. {advice}")
    return capture
