"""ONNX Runtime, imported after a version check and with telemetry disabled. Import it only from here."""

import os

from edgefsl.graph.onnxruntime_version import check_onnxruntime_version

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, at import
check_onnxruntime_version()

import onnxruntime  # noqa: E402

__all__ = ["onnxruntime"]
