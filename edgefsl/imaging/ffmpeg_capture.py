"""Opening video files and network streams with OpenCV's FFmpeg backend."""

import cv2

from edgefsl.errors import SourceError

NETWORK_TIMEOUT = 10  # seconds
STREAM_ADVICE = "Check the address, the user name and password, and that the stream is running."
_MAX_SINGLE_THREAD_PIXELS = 800 * 600  # up to this frame size, decoder threads cost more than they save


def open_video_file(path: str, display_name: str) -> cv2.VideoCapture:
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG)
    pixel_count = capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
    if 0 < pixel_count <= _MAX_SINGLE_THREAD_PIXELS and hasattr(cv2, "CAP_PROP_N_THREADS"):  # absent in OpenCV 4.6
        capture.open(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    return _prepare_capture(capture, f"{display_name} is damaged, or not a video.")


def open_stream(url: str, display_name: str) -> cv2.VideoCapture:
    timeout_ms = 1000 * NETWORK_TIMEOUT
    parameters = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout_ms, cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout_ms]
    capture = cv2.VideoCapture(url, cv2.CAP_FFMPEG, parameters)
    return _prepare_capture(capture, f"{display_name} did not open. {STREAM_ADVICE}")


def _prepare_capture(capture: cv2.VideoCapture, error_message: str) -> cv2.VideoCapture:
    if not capture.isOpened():
        raise SourceError(error_message)
    # Phones store rotation as metadata. Not for GStreamer captures: setting any property restarts their pipeline.
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture
