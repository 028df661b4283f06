"""Reading labeled scenes in the YOLO, COCO and Pascal VOC formats."""

from edgefsl.enrollment.annotations.reader import read_annotations
from edgefsl.recognizer.shot_loader import AnnotatedImage

__all__ = ["AnnotatedImage", "read_annotations"]
