"""Annotated copies of images and videos."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from edgefsl.file_output import translate_write_errors
from edgefsl.imaging.drawing import AMBER, GRAY, GREEN, draw_boxes, draw_caption
from edgefsl.imaging.geometry import Box, Zone
from edgefsl.imaging.preprocessing import resize_image
from edgefsl.imaging.video_writer import VideoWriter
from edgefsl.recognizer.file_inference import FrameResult
from edgefsl.recognizer.labels import format_label, format_score
from edgefsl.recognizer.result_drawing import draw_detections
from edgefsl.recognizer.results import Match

_MIN_COPY_SIDE = 1080  # pixels; a large image without zones is downscaled by an integer factor, to no less than this


def annotate_image(image: np.ndarray, matches: Iterable[tuple[Zone | None, Match]]) -> np.ndarray:
    """Return `image` with each match's label and score drawn at its zone. `image` is not modified."""
    for zone, match in matches:
        caption = f"{format_label(match.label)} {format_score(match.score, match.threshold)}"
        image = draw_caption(image, caption, GRAY if match.label is None else GREEN, zone)
    return image


def _annotate_result(image: np.ndarray, result: FrameResult) -> np.ndarray:
    if result.matches:
        return annotate_image(image, result.matches)
    if result.zones:
        outlines = [(Box(zone.x, zone.y, zone.width, zone.height), zone.name, AMBER) for zone in result.zones]
        image = draw_boxes(image, outlines)
    return draw_detections(image, result.detections, Counter(detection.label for detection in result.detections))


def find_unused_path(directory: Path, stem: str, suffix: str) -> Path:
    """Return `directory`/STEM.annotated`suffix`, with -2, -3 and so on appended to `stem` if that file exists."""
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (directory / f"{numbered_stem}.annotated{suffix}" for numbered_stem in stems)
    return next(path for path in paths if not os.path.lexists(path))


class AnnotationWriter:
    """Writes NAME.annotated.jpg or .mp4 into `output_directory`, replacing no file. Failures raise EdgeFSLError."""

    def __init__(self, output_directory: Path) -> None:
        with translate_write_errors(output_directory):
            output_directory.mkdir(parents=True, exist_ok=True)
        self._output_directory = output_directory
        self._video_writer: VideoWriter | None = None

    def write_result(self, result: FrameResult) -> None:
        if result.image is None:
            raise ValueError("expected a result with an image: pass keep_images=True.")
        if result.frame is None:
            self._write_image(result.image, result)
            return
        assert result.fps
        assert result.time is not None
        if result.frame == 0 or self._video_writer is None:
            self.close()
            path = find_unused_path(self._output_directory, result.source.stem, ".mp4")
            self._video_writer = VideoWriter(path, (result.image.shape[1], result.image.shape[0]), result.fps)
        self._video_writer.write_frame(_annotate_result(result.image, result), result.time)

    def close(self) -> None:
        video_writer, self._video_writer = self._video_writer, None
        if video_writer:
            video_writer.close()

    def _write_image(self, image: np.ndarray, result: FrameResult) -> None:
        height, width = image.shape[:2]
        factor = min(width, height) // _MIN_COPY_SIDE
        if factor > 1 and not result.zones and all(zone is None for zone, _ in result.matches):
            image = resize_image(image, width // factor, height // factor)
            factors = image.shape[1] / width, image.shape[0] / height
            detections = [replace(found, box=found.box.scale_axes(*factors)) for found in result.detections]
            result = replace(result, detections=detections)
        jpeg = cv2.imencode(".jpg", _annotate_result(image, result))[1].tobytes()
        path = find_unused_path(self._output_directory, result.source.stem, ".jpg")
        # Not write_atomically: its two syncs and its directory scan would cost more than recognizing the image.
        partial_path = path.with_name(f".edgefsl-{os.getpid()}.partial")
        with translate_write_errors(path):
            try:
                partial_path.write_bytes(jpeg)
                partial_path.rename(path)
            finally:
                partial_path.unlink(missing_ok=True)
