"""Silencing the log messages of OpenCV and its FFmpeg, which can quote a URL with its credentials."""

import os
import sys

_OPENCV_LOG_LEVEL_SILENT, _AV_LOG_QUIET = 0, "-8"


def silence_opencv_logs() -> None:
    """Silence each library for the whole process, unless its environment variable selects a level.

    It does not import OpenCV, so `edgefsl --help` and `edgefsl doctor` work without it.
    Recent versions of OpenCV read OPENCV_FFMPEG_LOGLEVEL only once, when the process opens its first video.
    """
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", _AV_LOG_QUIET)
    if "OPENCV_LOG_LEVEL" in os.environ:
        return
    os.environ["OPENCV_LOG_LEVEL"] = "SILENT"
    if cv2 := sys.modules.get("cv2"):  # it read the variable when it was imported
        logging_module = getattr(cv2.utils, "logging", cv2)  # OpenCV 4 has the function at the top level
        logging_module.setLogLevel(_OPENCV_LOG_LEVEL_SILENT)
