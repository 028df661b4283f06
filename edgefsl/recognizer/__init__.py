"""The public API: enrollment and matching over a gallery, a model and a matcher."""

from edgefsl.recognizer.recognizer import BaseRecognizer
from edgefsl.recognizer.results import Detection, EnrollReport, Match, ShotWarning

__all__ = ["BaseRecognizer", "Detection", "EnrollReport", "Match", "ShotWarning"]
