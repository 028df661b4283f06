"""A detector of colored rectangles on black, whose exact results let tests check the logic around a detector."""

from types import SimpleNamespace

import cv2
import numpy as np

from edgefsl import Box, Detection
from edgefsl.gallery.shots import decode_shot

COLORS = {"red": (0, 0, 250), "green": (0, 250, 0), "blue": (250, 0, 0), "gray": (120, 120, 120)}
FRAME_SHAPE = (180, 320, 3)


def draw_frame(*objects):
    """Return a frame with each (color name, x, y) as a 30-pixel square. A fourth value replaces the side."""
    image = np.zeros(FRAME_SHAPE, np.uint8)
    for color, x, y, *side in objects:
        end = (side or [30])[0] - 1
        cv2.rectangle(image, (int(x), int(y)), (int(x) + end, int(y) + end), COLORS[color], cv2.FILLED)
    return image


def draw_belt(colors, speed=10, spacing=90):
    """Return the frames of a belt that carries a square of each of `colors` through the frame, left to right."""
    distances = range(0, FRAME_SHAPE[1] + spacing * len(colors) + 2 * speed, speed)
    return [
        draw_frame(*((color, distance - 30 - spacing * index, 70) for index, color in enumerate(colors)))
        for distance in distances
    ]


def _read_colors(image, boxes):
    columns, rows = (boxes[:, :2] + boxes[:, 2:] / 2).astype(int).T
    return image[rows, columns].astype(np.float32)


class ColorModel:
    def normalize_embeddings(self, embeddings):
        return embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-6)


class ColorDetector:
    """An embedding is the color at a box's center. A class, or the background, is the color of its first shot."""

    def __init__(self, gallery, snapshot, model, crop_counts):
        self.snapshot, self.model, self._crop_counts = snapshot, model, crop_counts
        groups = {name: shots for name, shots in (snapshot.classes | {None: snapshot.background}).items() if shots}
        self._colors = {name: decode_shot(gallery.read_shot_image(shots[0].id))[0, 0] for name, shots in groups.items()}

    def propose_boxes(self, image):
        self._crop_counts.append(0)
        stats = cv2.connectedComponentsWithStats((image.max(axis=2) > 60).astype(np.uint8))[2][1:]
        boxes = stats[stats[:, 2:4].min(axis=1) > 5, :4].astype(np.float32)
        if (background := self._colors.get(None)) is not None:
            boxes = boxes[np.linalg.norm(_read_colors(image, boxes) - background, axis=1) >= 60]
        return SimpleNamespace(boxes=boxes, objectness=np.full(len(boxes), 0.9, np.float32))

    def embed_boxes(self, image, boxes):
        self._crop_counts[-1] += len(boxes)
        return _read_colors(image, boxes)

    def classify_boxes(self, boxes, objectness, embeddings):
        return [self._classify_color(Box(*box.tolist()), color) for box, color in zip(boxes, embeddings, strict=True)]

    def _classify_color(self, box, color):
        distances = {name: np.linalg.norm(color - class_color) for name, class_color in self._colors.items()}
        distances.pop(None, None)
        nearest = min(distances, key=distances.get, default=None)
        is_known = nearest is not None and distances[nearest] < 60
        return Detection(box, nearest if is_known else None, nearest, 0.9 if is_known else 0.1)


def install_color_detector(monkeypatch, recognizer_class):
    """Make recognizers use a ColorDetector. The result has its `model`, and `crop_counts` for each proposed frame."""
    state = SimpleNamespace(model=ColorModel(), crop_counts=[], detector=None)

    def get_detector(recognizer):
        snapshot, detector = recognizer.get_current_snapshot(), state.detector
        if detector is None or detector.snapshot is not snapshot or detector.model is not state.model:
            state.detector = ColorDetector(recognizer.gallery, snapshot, state.model, state.crop_counts)
        return state.detector

    monkeypatch.setattr(recognizer_class, "get_detector", get_detector)
    monkeypatch.setattr(recognizer_class, "detect", lambda *_: [])
    return state


def enroll_colors(recognizer, colors_by_name):
    recognizer.enroll_many(
        {name: np.full((32, 32, 3), COLORS[color], np.uint8) for name, color in colors_by_name.items()}
    )
