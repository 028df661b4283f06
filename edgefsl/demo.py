"""Enrollment, recognition and detection on synthetic clips and scenes, which need no camera and no files."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from edgefsl.api import Recognizer
from edgefsl.enrollment.guided import enroll_from_source
from edgefsl.imaging.sprites import PAINTERS, Painter, composite_layer, draw_scene, draw_table, render_sprite
from edgefsl.imaging.video_source import VideoSource
from edgefsl.recognizer import EnrollReport, Match
from edgefsl.recognizer.file_inference import FrameResult, recognize_files
from edgefsl.recognizer.results import Detection

_WIDTH, _HEIGHT, _FPS = 400, 300, 15


@dataclass(frozen=True)
class DemoResult:
    object_name: str
    expected: str | None
    matches: list[Match]


KNOWN_OBJECTS: dict[str, Painter] = {name: PAINTERS[name] for name in ("gear", "circuit board")}
UNKNOWN_OBJECTS: dict[str, Painter] = {"mug": PAINTERS["mug"], "empty table": lambda canvas: None}
SCENE_COUNTS = Counter({"gear": 5, "circuit board": 3, "mug": 2})


def draw_clip(path: Path, draw_sprite: Painter, seconds: float, seed: int) -> Path:
    """Write a video of one sprite that moves, rotates, tilts and scales on a table. `seed` sets the trajectory."""
    rng = np.random.default_rng(seed)
    sprite, table = render_sprite(draw_sprite), draw_table((_WIDTH, _HEIGHT))
    phases, frequencies = rng.uniform(0, 2 * math.pi, 6), rng.uniform(1.5, 3, 6)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), _FPS, (_WIDTH, _HEIGHT))
    for index in range(round(seconds * _FPS)):
        x, y, rotation, tilt, scale, brightness = np.sin(phases + frequencies * index / _FPS).tolist()
        transform = cv2.getRotationMatrix2D((100, 100), 50 * rotation, 1.1 + 0.4 * scale).astype(float)
        transform[:, 0] *= 0.7 + 0.3 * tilt
        transform[:, 2] = (_WIDTH / 2 + 80 * x, _HEIGHT / 2 + 30 * y) - transform[:, :2] @ (100, 100)
        scene = composite_layer(cv2.warpAffine(sprite, transform, (_WIDTH, _HEIGHT)), table)
        writer.write(cv2.convertScaleAbs(scene, alpha=1 + 0.1 * brightness))
    writer.release()
    return path


def enroll_demo_clips(recognizer: Recognizer, directory: Path) -> Iterator[EnrollReport]:
    for seed, (name, draw_sprite) in enumerate(KNOWN_OBJECTS.items()):
        with VideoSource(draw_clip(directory / f"enroll-{seed}.avi", draw_sprite, 3, seed)) as source:
            yield from enroll_from_source(recognizer, name, source)


def recognize_demo_clips(recognizer: Recognizer, directory: Path) -> Iterator[DemoResult]:
    """Recognize new clips of the enrolled objects and of unknown objects."""
    for seed, (name, draw_sprite) in enumerate((KNOWN_OBJECTS | UNKNOWN_OBJECTS).items(), len(KNOWN_OBJECTS)):
        results = recognize_files(recognizer, [draw_clip(directory / f"query-{seed}.avi", draw_sprite, 2, seed)])
        matches = [match for result in results if isinstance(result, FrameResult) for _, match in result.matches]
        yield DemoResult(name, name if name in KNOWN_OBJECTS else None, matches)


def detect_demo_scene(recognizer: Recognizer) -> list[Detection]:
    """Enroll one labeled scene of KNOWN_OBJECTS, and return the detections in a new scene of SCENE_COUNTS objects."""
    recognizer.enroll_scene(*draw_scene(3 * list(KNOWN_OBJECTS), seed=0))
    return recognizer.detect(draw_scene(list(SCENE_COUNTS.elements()), seed=1)[0])
