"""Matching or detection on image files, directories and video files, as a stream of results."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from edgefsl.errors import InputError, SourceError
from edgefsl.gallery.snapshot import GallerySnapshot
from edgefsl.imaging.decoding import IMAGE_SUFFIXES, find_images, read_image
from edgefsl.imaging.geometry import Zone
from edgefsl.imaging.source_spec import get_source_id
from edgefsl.imaging.video_source import VIDEO_SUFFIXES, VideoSource, is_video
from edgefsl.recognizer.recognizer import BaseRecognizer
from edgefsl.recognizer.results import Detection, Match
from edgefsl.recognizer.shot_loader import load_region

_DECODER_COUNT = min(4, os.cpu_count() or 1)
_DETECTION_DECODER_COUNT = 1  # each holds an image at full resolution until its detection

_Input = TypeVar("_Input")


@dataclass(frozen=True)
class FrameResult:
    """The result for one image or video frame: `matches` from `recognize_files`, else `detections` and `zones`."""

    source: Path
    image: np.ndarray | None
    matches: list[tuple[Zone | None, Match]] = field(default_factory=list)  # one per zone, or one for the whole image
    detections: list[Detection] = field(default_factory=list)
    zones: list[Zone] = field(default_factory=list)  # if any, each detection's center is in one of them
    frame: int | None = None  # this and the following are None for an image file
    fps: float | None = None
    time: float | None = None  # the frame's timestamp, in seconds


@dataclass(frozen=True)
class FileFailure:
    source: Path
    message: str


@dataclass(frozen=True)
class _PreprocessedImage:
    image: np.ndarray | None
    inputs: list[tuple[Zone | None, np.ndarray]]  # one network input per zone


def expand_paths(paths: Iterable[Path]) -> list[Path | FileFailure]:
    """Replace each directory in `paths` with its image and video files, or with a FileFailure if it has none."""
    files: list[Path | FileFailure] = []
    for path in paths:
        media_paths = find_images(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES) if path.is_dir() else [path]
        files += media_paths or [FileFailure(path, f"{path} holds no photos or videos.")]
    return files


def recognize_files(
    recognizer: BaseRecognizer,
    files: Iterable[Path | FileFailure],
    zones: Sequence[Zone | str] | None = None,
    keep_images: bool = False,
    top_k: int | None = None,
) -> Iterator[FrameResult | FileFailure]:
    """Yield results in the order of `files`. An unreadable file yields a FileFailure, and the rest continue.

    `zones` holds zones, or names of stored zones, that apply to every file. If it is None, a video uses the zones
    stored for that file, and an image none. A result's `image` is the decoded frame with `keep_images`, else None.
    """
    snapshot = recognizer.get_current_snapshot()

    def preprocess_image(image: np.ndarray, source_id: str | None) -> _PreprocessedImage:
        regions: list[Zone | None] = [*_select_zones(snapshot, zones, source_id, image)] or [None]
        inputs = [(zone, load_region(image, zone, recognizer.model.input_size)) for zone in regions]
        return _PreprocessedImage(image if keep_images else None, inputs)

    def decode_image(path: Path) -> _PreprocessedImage:
        return preprocess_image(read_image(path, None if zones else recognizer.model.input_size), None)

    def classify_image(path: Path, preprocessed: _PreprocessedImage) -> FrameResult:
        matches = recognizer.match_many([pixels for _, pixels in preprocessed.inputs], top_k=top_k)
        zone_matches = [
            (zone, replace(match, zone=zone.name if zone else None))
            for (zone, _), match in zip(preprocessed.inputs, matches, strict=True)
        ]
        return FrameResult(path, preprocessed.image, zone_matches)

    return _iterate_results(files, decode_image, preprocess_image, classify_image, _DECODER_COUNT)


def detect_files(
    recognizer: BaseRecognizer,
    files: Iterable[Path | FileFailure],
    zones: Sequence[Zone | str] | None = None,
    keep_images: bool = False,
) -> Iterator[FrameResult | FileFailure]:
    """Like `recognize_files`, with detections. Each whole image is searched once, and the zones filter the result."""
    snapshot = recognizer.get_current_snapshot()

    def attach_zones(image: np.ndarray, source_id: str | None) -> tuple[np.ndarray, list[Zone]]:
        return image, _select_zones(snapshot, zones, source_id, image)

    def detect_objects(path: Path, image_and_zones: tuple[np.ndarray, list[Zone]]) -> FrameResult:
        image, image_zones = image_and_zones
        detections = [
            detection
            for detection in recognizer.detect(image)
            if not image_zones or any(zone.contains_center(detection.box) for zone in image_zones)
        ]
        return FrameResult(path, image if keep_images else None, detections=detections, zones=image_zones)

    return _iterate_results(
        files, lambda path: attach_zones(read_image(path), None), attach_zones, detect_objects, _DETECTION_DECODER_COUNT
    )


def _select_zones(
    snapshot: GallerySnapshot, zones: Sequence[Zone | str] | None, source_id: str | None, image: np.ndarray
) -> list[Zone]:
    """Return `zones`, or for None those stored for `source_id`, scaled to `image`."""
    size = image.shape[1], image.shape[0]
    if zones is None:
        return snapshot.select_zones(source_id, size, include_legacy=False)
    unscaled_zones = [snapshot.get_zone(zone, source_id) if isinstance(zone, str) else zone for zone in zones]
    return [zone.scale_to_frame(size) for zone in unscaled_zones]


def _iterate_results(
    files: Iterable[Path | FileFailure],
    decode_image: Callable[[Path], _Input],
    preprocess_frame: Callable[[np.ndarray, str], _Input],
    infer_result: Callable[[Path, _Input], FrameResult],
    decoder_count: int,
) -> Iterator[FrameResult | FileFailure]:
    """Apply `infer_result` to each image file and video frame. `decoder_count` threads decode image files ahead.

    `preprocess_frame` takes a video frame and the video's source id.
    """

    def infer_video(path: Path) -> Iterator[FrameResult]:
        source_id = get_source_id(path)
        with VideoSource(path) as source:
            for frame in source:
                result = infer_result(path, preprocess_frame(frame.image, source_id))
                yield replace(result, frame=frame.index, fps=source.fps, time=frame.time)

    def collect_results(file: Path | FileFailure, decoding: Future | None) -> Iterator[FrameResult | FileFailure]:
        if isinstance(file, FileFailure):
            yield file
            return
        try:
            if decoding:
                yield infer_result(file, decoding.result())
            else:
                yield from infer_video(file)
        except (InputError, SourceError) as error:
            yield FileFailure(file, str(error) if str(file) in str(error) else f"{file}: {error}")

    pending: deque[tuple[Path | FileFailure, Future | None]] = deque()
    with ThreadPoolExecutor(decoder_count) as pool:  # decoding a photo takes longer than inference on it
        for file in files:
            decoding = pool.submit(decode_image, file) if isinstance(file, Path) and not is_video(file) else None
            pending.append((file, decoding))
            if len(pending) > decoder_count:
                yield from collect_results(*pending.popleft())
        while pending:
            yield from collect_results(*pending.popleft())
