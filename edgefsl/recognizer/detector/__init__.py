"""Detection over a gallery: locating the shots' objects, fitting to them, and following the gallery's changes."""

from edgefsl.recognizer.detector.fitted import FittedDetector

__all__ = ["FittedDetector"]
