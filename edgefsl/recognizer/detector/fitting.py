"""Fitting the detector to a gallery: the input size, the proposal network's last layer, and the crops' classifier."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, zip_longest

import cv2
import numpy as np

from edgefsl.detection.boxes import compute_areas, convert_to_pixels
from edgefsl.detection.grid import build_targets
from edgefsl.detection.head_fit import CellSamples, fit_residual, sample_cells
from edgefsl.detection.mosaic import compose_mosaics
from edgefsl.gallery.shots import Shot
from edgefsl.gallery.store import Gallery, GallerySnapshot
from edgefsl.graph.tensors import SIDE_ALIGNMENT
from edgefsl.imaging.preprocessing import resize_to_fit
from edgefsl.matchers.classifier import Classifier
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.models.proposal_network import MAX_INPUT_SIZE, MIN_INPUT_SIZE, ProposalNetwork
from edgefsl.recognizer.detector.calibration import calibrate_classifier
from edgefsl.recognizer.detector.fitted import DetectorFit
from edgefsl.recognizer.detector.objects import ShotObject, decode_stored_image
from edgefsl.recognizer.embedding_cache import build_support_set

DETECTOR_FIT_VERSION = 6  # part of the key of a cached fit: increment it when fitting changes
_DEFAULT_INPUT_SIZE = 480
_MIN_CLOSE_UP_AREA = 0.2  # of a frame
_TARGET_OBJECT_SIZE = 60  # pixels of network input, for the square root of the median box's area
_MIN_LARGE_OBJECT_SIZE, _COARSE_SCALE = 120, 0.6
_MIN_ELONGATION = 2.5  # the longer side of a box over the shorter
_MIDDLE_SIZES = slice(3, 8)  # of the mosaics: those near _TARGET_OBJECT_SIZE
# A fit to background shots alone lowers the objectness of objects too: in full, from 0.8 to 0.4 on a conveyor.
_BACKGROUND_ONLY_WEIGHT = 0.4
_MAX_IMAGE_COUNT, _MAX_BACKGROUND_COUNT = 40, 10  # bound the time of a fit


@dataclass(frozen=True)
class _GalleryImage:
    digest: str
    shape: tuple[int, ...]
    read_pixels: Callable[[], np.ndarray]  # decodes the image at its first call
    boxes: np.ndarray  # (N, 4), in fractions of the image
    is_complete: bool  # whether the rest of the image is background
    is_close_up: bool  # if so, it does not show the size at which objects will appear

    @property
    def key(self) -> Hashable:
        """What the image's samples depend on, apart from the input size."""
        return self.digest, self.boxes.tobytes(), self.is_complete, self.is_close_up


class DetectorFitter:
    """Keeps each image's samples between fits, so that one more scene costs one more pass. Not thread-safe."""

    def __init__(self, gallery: Gallery, network: ProposalNetwork) -> None:
        self._gallery, self._network = gallery, network
        self._samples: dict[Hashable, list[CellSamples]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}  # by digest

    def fit_detector(
        self, snapshot: GallerySnapshot, objects: Mapping[int, ShotObject], model: EmbeddingModel, matcher: str
    ) -> DetectorFit:
        images = self._read_images(snapshot, objects)
        input_sizes = _choose_input_sizes(images)
        residual = fit_residual(self._collect_samples(images, input_sizes[0])) if images else None
        if not snapshot.classes:
            return DetectorFit(input_sizes, None if residual is None else _BACKGROUND_ONLY_WEIGHT * residual, None)
        groups = snapshot.classes.values()
        classes = [{shot.digest: objects[shot.id].embeddings for shot in shots} for shots in groups]
        scene_classes = [{shot.digest: objects[shot.id].embeddings for shot in shots if shot.scene} for shots in groups]
        classifier = Classifier.fit(matcher, build_support_set(classes, {}, model))
        return DetectorFit(input_sizes, residual, calibrate_classifier(classifier, scene_classes, model, matcher))

    def _read_images(self, snapshot: GallerySnapshot, objects: Mapping[int, ShotObject]) -> list[_GalleryImage]:
        """Select images from each class in turn, by digest, so that the order of enrollment does not matter."""
        groups = sorted(
            (sorted(shots, key=_get_image_digest) for shots in snapshot.classes.values()),
            key=lambda shots: shots[0].digest,
        )
        shots_by_image: dict[str, list[Shot]] = {}
        for shot in filter(None, chain.from_iterable(zip_longest(*groups))):
            shots_by_image.setdefault(_get_image_digest(shot), []).append(shot)
        images = []
        for shots in list(shots_by_image.values())[:_MAX_IMAGE_COUNT]:
            scene, boxes = shots[0].scene, np.unique([objects[shot.id].box for shot in shots], axis=0)
            is_close_up = not scene and (shots[0].box is None or compute_areas(boxes).max() > _MIN_CLOSE_UP_AREA)
            images.append(self._open_image(shots[0], boxes, bool(scene and scene.is_complete), is_close_up))
        for shot in sorted(snapshot.background, key=_get_image_digest)[:_MAX_BACKGROUND_COUNT]:
            images.append(self._open_image(shot, np.zeros((0, 4)), is_complete=True, is_close_up=False))
        self._shapes = {source.digest: source.shape for source in images}
        return images

    def _open_image(self, shot: Shot, boxes: np.ndarray, is_complete: bool, is_close_up: bool) -> _GalleryImage:
        """Return the scene of `shot`, or else its own image. One that the previous fit used is not decoded yet."""
        digest, read_pixels = _get_image_digest(shot), cache(partial(self._decode_image, shot))
        shape = self._shapes.get(digest) or read_pixels().shape
        return _GalleryImage(digest, shape, read_pixels, boxes, is_complete, is_close_up)

    def _decode_image(self, shot: Shot) -> np.ndarray:
        gallery, scene = self._gallery, shot.scene
        return decode_stored_image(gallery.read_scene_image(scene.id) if scene else gallery.read_shot_image(shot.id))

    def _collect_samples(self, images: list[_GalleryImage], input_size: int) -> CellSamples:
        """Sample each image at `input_size`. The objects of the incomplete ones are also sampled in mosaics."""
        samples: dict[Hashable, list[CellSamples]] = {}
        for source in (source for source in images if not source.is_close_up):
            key = source.key, input_size
            samples[key] = self._samples.get(key) or self._sample_both_views(source, input_size)
        incomplete = [source for source in images if not source.is_complete]
        mosaic_key = tuple(source.key for source in incomplete)
        samples[mosaic_key] = self._samples.get(mosaic_key) or self._sample_mosaics(incomplete)
        self._samples = samples  # evicts the images that are no longer in use
        return CellSamples.concatenate_samples([*chain.from_iterable(samples.values())])

    def _sample_mosaics(self, images: list[_GalleryImage]) -> list[CellSamples]:
        # A take shows an object in one direction, and the fit would then miss an elongated one that lies across.
        transposed = [
            (cv2.transpose(image), box[[1, 0, 3, 2]])
            for image, box in _list_objects([source for source in images if not source.is_close_up])
            if box[2:].max() >= _MIN_ELONGATION * box[2:].min()
        ]
        mosaics = [*compose_mosaics(_list_objects(images)), *compose_mosaics(transposed, _MIDDLE_SIZES)]
        return [self._sample_image(*mosaic, is_complete=True) for mosaic in mosaics]

    def _sample_both_views(self, source: _GalleryImage, input_size: int) -> list[CellSamples]:
        """Sample `source` as it is, and mirrored at a smaller size, so that the fit generalizes to other views."""
        mirrored_boxes = np.column_stack([1 - source.boxes[:, 0] - source.boxes[:, 2], source.boxes[:, 1:]])
        coarse_size = round(_COARSE_SCALE * input_size)
        views = [
            (resize_to_fit(source.read_pixels(), input_size, input_size), source.boxes),
            (cv2.flip(resize_to_fit(source.read_pixels(), coarse_size, coarse_size), 1), mirrored_boxes),
        ]
        return [
            self._sample_image(image, convert_to_pixels(boxes, image.shape), source.is_complete)
            for image, boxes in views
        ]

    def _sample_image(self, image: np.ndarray, boxes: np.ndarray, is_complete: bool) -> CellSamples:
        output = self._network.compute_output(image)
        return sample_cells(output, build_targets(boxes, output.grid_shape), is_complete, np.random.default_rng(0))


def _list_objects(images: list[_GalleryImage]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(source.read_pixels(), box) for source in images for box in convert_to_pixels(source.boxes, source.shape)]


def _choose_input_sizes(images: list[_GalleryImage]) -> list[int]:
    """Return the longer side at which the median box has _TARGET_OBJECT_SIZE. Close-ups can only raise the default.

    If some objects are then large, add a second, coarse pass.
    """
    boxed = [source for source in images if len(source.boxes)]
    if not boxed:
        return [_DEFAULT_INPUT_SIZE]
    in_context = [source for source in boxed if not source.is_close_up]
    fractions = np.concatenate(
        [
            np.sqrt(compute_areas(convert_to_pixels(source.boxes, source.shape))) / max(source.shape)
            for source in in_context or boxed
        ]
    )
    size = np.clip(
        _TARGET_OBJECT_SIZE / np.median(fractions),
        MIN_INPUT_SIZE if in_context else _DEFAULT_INPUT_SIZE,
        MAX_INPUT_SIZE,
    )
    sizes = [size, _COARSE_SCALE * size] if size * fractions.max() > _MIN_LARGE_OBJECT_SIZE else [size]
    return [SIDE_ALIGNMENT * round(side / SIDE_ALIGNMENT) for side in sizes]


def _get_image_digest(shot: Shot) -> str:
    return shot.scene.digest if shot.scene else shot.digest
