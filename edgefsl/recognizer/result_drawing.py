"""Drawing matches and detections on a frame."""

from collections.abc import Iterable, Mapping

import numpy as np

from edgefsl.imaging.drawing import draw_boxes, draw_legend, get_label_color
from edgefsl.recognizer.labels import format_label
from edgefsl.recognizer.results import Detection


def draw_detections(
    image: np.ndarray, detections: Iterable[Detection], counts: Mapping[str | None, int] | None = None
) -> np.ndarray:
    """Return a copy of the BGR `image` with each detection's box, label and score, and a legend of `counts`."""
    boxes = [(detection.box, _format_caption(detection), get_label_color(detection.label)) for detection in detections]
    image = draw_boxes(image, boxes)
    if not counts:
        return image
    labels = sorted(counts, key=lambda label: (label is None, -counts[label], label))
    return draw_legend(image, ((f"{format_label(label)}: {counts[label]}", get_label_color(label)) for label in labels))


def _format_caption(detection: Detection) -> str:
    text = format_label(detection.label)
    return text if detection.label is None else f"{text} {detection.score:.2f}"
