"""Few-shot recognition: enroll classes from a few images, then classify images as one of them or unknown."""

import importlib
from typing import TYPE_CHECKING, Any

from edgefsl.errors import EdgeFSLError, GalleryError, InputError, ModelError, SourceError

if TYPE_CHECKING:
    from edgefsl.api import Recognizer
    from edgefsl.imaging.geometry import Box, Zone
    from edgefsl.live.frame_drawing import draw_results
    from edgefsl.live.frame_processor import FrameState
    from edgefsl.live.object_counter import TrackedObject, ZoneCounts
    from edgefsl.live.pipeline import Pipeline
    from edgefsl.live.typed_events import CameraEvent, LabelEvent, ObjectEvent
    from edgefsl.recognizer import Detection, EnrollReport, Match

__all__ = [
    "Box",
    "CameraEvent",
    "Detection",
    "EdgeFSLError",
    "EnrollReport",
    "FrameState",
    "GalleryError",
    "InputError",
    "LabelEvent",
    "Match",
    "ModelError",
    "ObjectEvent",
    "Pipeline",
    "Recognizer",
    "SourceError",
    "TrackedObject",
    "Zone",
    "ZoneCounts",
    "draw_results",
]

# Imported at first use, so that `edgefsl --help` and `edgefsl doctor` work without OpenCV and ONNX Runtime.
_MODULE_BY_NAME = {
    "Box": "imaging.geometry",
    "CameraEvent": "live.typed_events",
    "Detection": "recognizer",
    "EnrollReport": "recognizer",
    "FrameState": "live.frame_processor",
    "LabelEvent": "live.typed_events",
    "Match": "recognizer",
    "ObjectEvent": "live.typed_events",
    "Pipeline": "live.pipeline",
    "Recognizer": "api",
    "TrackedObject": "live.object_counter",
    "Zone": "imaging.geometry",
    "ZoneCounts": "live.object_counter",
    "draw_results": "live.frame_drawing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'edgefsl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"edgefsl.{_MODULE_BY_NAME[name]}"), name)
