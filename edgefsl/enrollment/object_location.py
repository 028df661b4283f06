"""Finding the object of a take: the one that is new against the background, and nearest the middle throughout."""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefsl.detection.boxes import compute_ious, crop_fraction_box
from edgefsl.detection.proposals import Proposals
from edgefsl.detection.tracking import Tracker
from edgefsl.enrollment.box_refinement import extend_to_silhouettes, measure_margins, refine_boxes
from edgefsl.enrollment.whole_objects import (
    ProposalFunction,
    list_alternative_boxes,
    merge_parts,
    propose_at_two_scales,
)
from edgefsl.imaging.foreground import MIN_PIXEL_CHANGE, measure_differences, shrink_for_comparison
from edgefsl.imaging.geometry import Box
from edgefsl.models.embedding_model import EmbeddingModel

BORDER_MARGIN = 0.01  # of the frame; a box with a smaller margin is cut off

_MIN_OBJECTNESS = 0.2  # lower than in detection, since a take is known to show an object
_MAX_CANDIDATE_COUNT, _MIN_RELATIVE_WEIGHT = 3, 0.2  # in each frame; bounds the number of crops to embed
_MAX_REFERENCE_COUNT = 4  # background images that each frame is compared with, pixel by pixel
_MAX_RECENT_FRAME_COUNT = 9  # of a preview, whose median stands for the scene
_MAX_SCENE_CHANGE = 0.5  # of the pixels; a background image that differs in more shows another scene
_MAX_SHADOW_CHANGE = 60  # gray levels
_MIN_BOX_CHANGE, _FULL_BOX_CHANGE = 0.04, 0.3  # fractions of a box's pixels: not new, and certainly new

# Factors of a candidate's weight.
_CENTER_DEVIATION = 0.3  # of a Gaussian around the middle, as a fraction of the frame's width and height
_BORDER_FACTOR = 0.5  # for a box at the frame's border, such as an arm or an entering neighbor
_STATIC_FACTOR = 0.5  # without a background, for a box that does not change during the take
_KNOWN_SIMILARITIES, _KNOWN_FACTORS = (0.55, 0.8), (1, 0.15)  # to an object in the background images, such as a hand

# When two candidates of different tracks are one object.
_MIN_LINK_SIMILARITY = 0.65  # in any two frames, if the tracks never share a frame
_MIN_LINK_IOU = 0.5  # in consecutive frames
_MIN_LOCATED_FRACTION = 0.1  # of the frames


@dataclass(frozen=True)
class ObjectView:
    """The object in one frame."""

    box: Box  # in fractions of the frame
    normalized_embedding: np.ndarray  # (D,), of its crop
    is_new: bool  # whether it is absent from the background images, or without those, moves in a static scene


@dataclass(frozen=True)
class _Candidate:
    frame_index: int
    track_id: int
    box: np.ndarray  # (4,), in fractions of the frame
    weight: float


@dataclass(frozen=True)
class _ChangeMask:
    mask: np.ndarray  # (size, size)
    silhouettes: np.ndarray  # (size, size): the changes that are too strong for a shadow
    has_background: bool  # whether it compares with background images, so that an unchanged box is background

    def measure_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return the fraction (N,) of changed pixels around each of `boxes` (N, 4), which are in fractions."""
        return np.array([crop_fraction_box(self.mask, box).mean() for box in boxes])


class ObjectLocator:
    """Locates objects against `backgrounds`: images without the object, most relevant first. They may show any scene.

    `propose_objects` is the recognizer's method, whose ModelError passes through.
    """

    def __init__(
        self,
        propose_objects: ProposalFunction,
        model: EmbeddingModel,
        backgrounds: Sequence[np.ndarray],
    ) -> None:
        self._propose_scales = functools.partial(propose_at_two_scales, propose_objects)
        self._model, self._backgrounds = model, backgrounds
        self._references = [shrink_for_comparison(image) for image in backgrounds[:_MAX_REFERENCE_COUNT]]
        self._recent_thumbnails: deque[np.ndarray] = deque(maxlen=_MAX_RECENT_FRAME_COUNT)

    def locate_in_frame(self, frame: np.ndarray) -> Box | None:
        """Return the likeliest box, in fractions of `frame`. It is cheaper and less reliable than `locate_in_take`.

        The frames of earlier calls stand for the take, so that a moving object is preferred to the static scene.
        """
        proposals = merge_parts(*self._propose_scales(frame))
        boxes = _convert_to_fractions(proposals.boxes, frame)
        thumbnail = shrink_for_comparison(frame)
        self._recent_thumbnails.append(thumbnail)
        changes = self._find_changes(thumbnail, np.median(list(self._recent_thumbnails), axis=0))
        weights = _weigh_boxes(boxes, proposals.objectness, changes)
        weights *= proposals.objectness >= _MIN_OBJECTNESS
        return Box(*boxes[weights.argmax()].tolist()) if weights.any() else None

    def locate_in_take(self, frames: Sequence[np.ndarray], times: Sequence[float]) -> list[ObjectView | None]:
        """Return the same object in each of `frames`, which were captured at `times` seconds; None where it is not."""
        scales = [self._propose_scales(frame) for frame in frames]
        thumbnails = [shrink_for_comparison(frame) for frame in frames]
        median_thumbnail = np.median(thumbnails, axis=0)
        change_masks = [self._find_changes(thumbnail, median_thumbnail) for thumbnail in thumbnails]
        candidates = _collect_candidates(frames, times, [merge_parts(*pair) for pair in scales], change_masks)
        views: list[ObjectView | None] = [None] * len(frames)
        if not candidates:
            return views
        embeddings = self._embed_boxes([(frames[item.frame_index], item.box) for item in candidates])
        factors = np.interp(self._compare_with_background(embeddings), _KNOWN_SIMILARITIES, _KNOWN_FACTORS)
        path = _find_heaviest_path(factors * [item.weight for item in candidates], _find_links(candidates, embeddings))
        if len(path) < _MIN_LOCATED_FRACTION * len(frames):
            return views

        boxes = {candidates[index].frame_index: candidates[index].box for index in path}
        embeddings_by_frame = dict(zip(boxes, embeddings[path], strict=True))
        alternatives = [
            _convert_to_fractions(list_alternative_boxes(*pair), frame)
            for pair, frame in zip(scales, frames, strict=True)
        ]
        refined_boxes = refine_boxes(thumbnails, boxes, alternatives, self._references)
        for index, box in extend_to_silhouettes(
            [changes.silhouettes for changes in change_masks], refined_boxes
        ).items():
            is_unchanged = box is boxes.get(index)
            embedding = embeddings_by_frame[index] if is_unchanged else self._embed_boxes([(frames[index], box)])[0]
            has_changed = change_masks[index].measure_boxes(box[None]).item() >= _FULL_BOX_CHANGE
            is_known = self._compare_with_background(embedding[None]).item() >= _KNOWN_SIMILARITIES[0]
            views[index] = ObjectView(Box(*box.tolist()), embedding, has_changed and not is_known)
        return views

    def _find_changes(self, thumbnail: np.ndarray, median_thumbnail: np.ndarray) -> _ChangeMask:
        """Compare a frame with the background images of its scene, or else with the median of its take."""
        differences = [measure_differences(thumbnail, reference) for reference in self._references]
        same_scene = [levels for levels in differences if _is_same_scene(levels)]
        levels = np.min(same_scene, axis=0) if same_scene else measure_differences(thumbnail, median_thumbnail)
        levels *= _is_same_scene(levels)
        return _ChangeMask(levels > MIN_PIXEL_CHANGE, levels > _MAX_SHADOW_CHANGE, has_background=bool(same_scene))

    def _compare_with_background(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the similarity (N,) of each of `embeddings` to the nearest object in the background images."""
        return (embeddings @ self._background_objects.T).max(axis=1, initial=0)

    @functools.cached_property
    def _background_objects(self) -> np.ndarray:
        """The normalized embeddings (N, D) of the most distinct objects in the background images."""
        regions = []
        for image in self._backgrounds:
            proposals = merge_parts(*self._propose_scales(image))[:_MAX_CANDIDATE_COUNT]
            boxes = _convert_to_fractions(proposals.boxes[proposals.objectness >= _MIN_OBJECTNESS], image)
            regions += [(image, box) for box in boxes]
        return self._embed_boxes(regions)

    def _embed_boxes(self, regions: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Return the normalized embeddings (N, D) of (image, box in fractions) pairs."""
        embeddings = np.empty((len(regions), len(self._model.center)), np.float32)
        for index, (image, box) in enumerate(regions):
            embeddings[index] = self._model.embed_images([crop_fraction_box(image, box)])[0]
        return self._model.normalize_embeddings(embeddings)


def _convert_to_fractions(boxes: np.ndarray, image: np.ndarray) -> np.ndarray:
    fractions = boxes.astype(float) / np.tile(image.shape[1::-1], 2)
    return np.hstack([fractions[:, :2], np.minimum(fractions[:, 2:], 1 - fractions[:, :2])])


def _is_same_scene(differences: np.ndarray) -> bool:
    return bool((differences > MIN_PIXEL_CHANGE).mean() <= _MAX_SCENE_CHANGE)


def _weigh_boxes(boxes: np.ndarray, objectness: np.ndarray, changes: _ChangeMask) -> np.ndarray:
    """Return how likely each of `boxes` (N, 4), in fractions, is the object; 0 for one that shows the background."""
    unchanged_factor = 0 if changes.has_background else _STATIC_FACTOR
    novelty = np.interp(changes.measure_boxes(boxes), (_MIN_BOX_CHANGE, _FULL_BOX_CHANGE), (unchanged_factor, 1))
    offsets = boxes[:, :2] + boxes[:, 2:] / 2 - 0.5
    centrality = np.exp(-np.square(offsets).sum(axis=1) / (2 * _CENTER_DEVIATION**2))
    return objectness * novelty * centrality * np.where(measure_margins(boxes) < BORDER_MARGIN, _BORDER_FACTOR, 1)


def _collect_candidates(
    frames: Sequence[np.ndarray],
    times: Sequence[float],
    frame_proposals: Sequence[Proposals],
    change_masks: Sequence[_ChangeMask],
) -> list[_Candidate]:
    """Return the heaviest tracked proposals of each frame, in frame order."""
    tracker, candidates = Tracker(_MIN_OBJECTNESS), []
    for frame_index, (frame, proposals) in enumerate(zip(frames, frame_proposals, strict=True)):
        boxes = _convert_to_fractions(proposals.boxes, frame)
        weights = _weigh_boxes(boxes, proposals.objectness, change_masks[frame_index])
        indices, frame_size = np.flatnonzero(weights), (frame.shape[1], frame.shape[0])
        tracked = proposals[indices]
        tracks = tracker.update_tracks(tracked.boxes, tracked.objectness, times[frame_index], frame_size)
        track_ids = {indices[track.proposal_index]: track.id for track in tracks if track.proposal_index is not None}
        ranked = sorted(track_ids, key=weights.__getitem__, reverse=True)[:_MAX_CANDIDATE_COUNT]
        candidates += [
            _Candidate(frame_index, track_ids[index], boxes[index], weights[index])
            for index in ranked
            if weights[index] >= _MIN_RELATIVE_WEIGHT * weights[ranked[0]]
        ]
    return candidates


def _find_links(candidates: Sequence[_Candidate], embeddings: np.ndarray) -> np.ndarray:
    """Return a mask (N, N) that is True at [later, earlier] if the two candidates may be one object."""
    frame_indices, boxes = (
        np.array([item.frame_index for item in candidates]),
        np.array([item.box for item in candidates]),
    )
    _, tracks = np.unique([item.track_id for item in candidates], return_inverse=True)
    is_present = np.zeros((tracks.max() + 1, frame_indices.max() + 1), np.float32)  # (tracks, frames)
    is_present[tracks, frame_indices] = 1
    do_coexist = (is_present @ is_present.T)[np.ix_(tracks, tracks)] > 0
    frame_gaps = frame_indices[:, None] - frame_indices
    is_linked = tracks[:, None] == tracks
    is_linked |= (frame_gaps == 1) & (compute_ious(boxes, boxes) >= _MIN_LINK_IOU)
    is_linked |= ~do_coexist & (embeddings @ embeddings.T >= _MIN_LINK_SIMILARITY)
    return is_linked & (frame_gaps > 0)


def _find_heaviest_path(weights: np.ndarray, is_linked: np.ndarray) -> list[int]:
    """Return the ascending indices with the greatest sum of `weights` (N,) in which each is linked to the previous."""
    totals, predecessors = np.zeros(len(weights)), np.full(len(weights), -1)
    for index, weight in enumerate(weights):
        reachable_totals = totals * is_linked[index]
        totals[index] = weight + reachable_totals.max()
        if reachable_totals.any():
            predecessors[index] = reachable_totals.argmax()
    path = [int(totals.argmax())]
    while predecessors[path[-1]] >= 0:
        path.append(int(predecessors[path[-1]]))
    return path[::-1]
