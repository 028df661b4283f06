"""Proposals of whole objects. Without a refit, the proposal network often splits a large object into parts."""

from collections.abc import Callable

import numpy as np

from edgefsl.detection.boxes import compute_areas, compute_intersections, compute_ious
from edgefsl.detection.proposals import Proposals

ProposalFunction = Callable[[np.ndarray, int], Proposals]  # (frame, input size)

_FINE_INPUT_SIZE, _COARSE_INPUT_SIZE = 320, 128
_MIN_OBJECTNESS = 0.3  # of a coarse proposal, and of a part
_MIN_CONTAINED_FRACTION = 0.7  # of a part, inside the coarse box
_MIN_COVERING_IOU = 0.6  # between the coarse box and the bounds of its parts
_MAX_PART_GAP = 0.02  # as a fraction of the coarse box's sides
_MAX_ALTERNATIVE_COUNT = 8  # for each scale


def propose_at_two_scales(propose_objects: ProposalFunction, frame: np.ndarray) -> tuple[Proposals, Proposals]:
    """Return the fine and the coarse proposals, in the pixels of `frame`."""
    return propose_objects(frame, _FINE_INPUT_SIZE), propose_objects(frame, _COARSE_INPUT_SIZE)


def list_alternative_boxes(fine: Proposals, coarse: Proposals) -> np.ndarray:
    """Return the best boxes of both scales, and the bounds of each pair of them that touch, as (N, 4)."""
    boxes = np.vstack([fine.boxes[:_MAX_ALTERNATIVE_COUNT], coarse.boxes[:_MAX_ALTERNATIVE_COUNT]])
    pairs = np.argwhere(np.triu(compute_intersections(boxes, boxes) > 0, 1))
    return np.vstack([boxes, *(compute_bounds(boxes[pair]) for pair in pairs)])


def merge_parts(fine: Proposals, coarse: Proposals) -> Proposals:
    """Join the `fine` boxes that touch and together fill a `coarse` one. Add the coarse boxes that they do not fill."""
    coarse = coarse[coarse.objectness >= _MIN_OBJECTNESS]
    is_inside = compute_intersections(coarse.boxes, fine.boxes) >= _MIN_CONTAINED_FRACTION * compute_areas(fine.boxes)
    is_free, boxes, objectness = np.ones(len(fine), bool), [], []
    for index, (box, score) in enumerate(zip(coarse.boxes, coarse.objectness, strict=True)):
        is_part = is_inside[index] & (fine.objectness >= _MIN_OBJECTNESS)
        if (is_part & ~is_free).any():  # a group that includes a better coarse box's object
            continue
        parts = fine[is_part]
        bounds = compute_bounds(parts.boxes) if len(parts) else box
        is_covered = compute_ious(box[None], bounds[None]).item() >= _MIN_COVERING_IOU
        if is_covered and _are_connected(parts.boxes, _MAX_PART_GAP * box[2:]):
            box, score = bounds, max(score, parts.objectness.max(initial=0))
            is_free &= ~is_inside[index]
        elif score > parts.objectness.max():
            is_free &= ~is_inside[index]
        boxes.append(box)
        objectness.append(score)
    merged = Proposals(np.vstack([fine.boxes[is_free], *boxes]), np.append(fine.objectness[is_free], objectness))
    return merged[np.argsort(-merged.objectness, kind="stable")]


def compute_bounds(boxes: np.ndarray) -> np.ndarray:
    top_left = boxes[:, :2].min(axis=0)
    return np.concatenate([top_left, (boxes[:, :2] + boxes[:, 2:]).max(axis=0) - top_left])


def _are_connected(boxes: np.ndarray, max_gaps: np.ndarray) -> bool:
    """Return whether `boxes` (N, 4) form one group, in which neighbors are less than `max_gaps` (2,) apart."""
    grown = boxes + np.concatenate([-max_gaps / 2, max_gaps])
    return bool(np.linalg.matrix_power(compute_intersections(grown, grown) > 0, len(boxes)).all())
