"""From the cells' predictions to distinct boxes: peaks, box voting and non-maximum suppression."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from edgefsl.detection.boxes import compute_areas, compute_intersections, compute_ious
from edgefsl.detection.grid import STRIDE, decode_boxes
from edgefsl.detection.head_fit import compute_sigmoid

MIN_OBJECTNESS = 0.4  # from here a proposal counts as an object
WEAK_OBJECTNESS = 0.1  # weaker proposals are dropped; those in between need other evidence, such as a track
MAX_PROPOSAL_COUNT = 300
MAX_OVERLAP = 0.85  # intersection over the smaller of two boxes; above it they are nested: one is a part or a group

_MAX_CELL_COUNT = 3000  # decoded for each frame, best first; bounds the cost of a cluttered frame
_MIN_VOTE_IOU = 0.6
_MAX_IOU = 0.45


@dataclass(frozen=True)
class Proposals:
    """Boxes that may hold an object, highest objectness first."""

    boxes: np.ndarray  # (N, 4)
    objectness: np.ndarray  # (N,), from 0 to 1

    @classmethod
    def merge_proposals(cls, parts: Sequence["Proposals"]) -> "Proposals":
        merged = cls(
            np.concatenate([part.boxes for part in parts]), np.concatenate([part.objectness for part in parts])
        )
        return merged[np.argsort(-merged.objectness, kind="stable")[:MAX_PROPOSAL_COUNT]]

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, selection: np.ndarray | slice) -> "Proposals":
        return Proposals(self.boxes[selection], self.objectness[selection])


def decode_proposals(
    predictions: np.ndarray, size: tuple[int, int], min_objectness: float = WEAK_OBJECTNESS
) -> Proposals:
    """Return a box for each local maximum of objectness in `predictions` (rows, columns, 5), without suppression.

    Each is the weighted mean of the cells' boxes that overlap it, clipped to an image of `size` (width, height).
    """
    objectness_map = compute_sigmoid(np.ascontiguousarray(predictions[..., 0]))
    is_peak = objectness_map >= cv2.dilate(objectness_map, np.ones((3, 3), np.uint8))
    rows, columns = np.nonzero(objectness_map >= min_objectness)
    order = np.argsort(-objectness_map[rows, columns], kind="stable")[:_MAX_CELL_COUNT]
    rows, columns = rows[order], columns[order]
    objectness = objectness_map[rows, columns]
    boxes = decode_boxes(
        predictions[rows, columns, 1:], (np.column_stack([columns, rows]).astype(np.float32) + 0.5) * STRIDE
    )
    peaks = np.flatnonzero(is_peak[rows, columns])[:MAX_PROPOSAL_COUNT]
    votes = (compute_ious(boxes[peaks], boxes) >= _MIN_VOTE_IOU) * np.square(objectness)  # (peaks, cells)
    voted = votes @ boxes / votes.sum(axis=1, keepdims=True)
    top_left, bottom_right = np.clip(voted[:, :2], 0, size), np.clip(voted[:, :2] + voted[:, 2:], 0, size)
    proposals = Proposals(np.hstack([top_left, bottom_right - top_left], dtype=np.float32), objectness[peaks])
    return proposals[proposals.boxes[:, 2:].min(axis=1, initial=np.inf) >= 1]


def suppress_duplicates(boxes: np.ndarray, max_overlap: float | np.ndarray = MAX_OVERLAP) -> np.ndarray:
    """Return the indices of the `boxes` (N, 4), which are best first, that duplicate no better box that is kept.

    A box inside or around a better one is a duplicate too, if their intersection over the smaller box exceeds
    `max_overlap`. That broadcasts to (N, N), indexed by the better box and then the worse; infinity keeps nested boxes.
    """
    areas = compute_areas(boxes)
    is_nested = compute_intersections(boxes, boxes) / np.minimum(areas[:, None], areas) > max_overlap
    is_duplicate = (compute_ious(boxes, boxes) > _MAX_IOU) | is_nested
    is_kept = np.ones(len(boxes), bool)
    for index in range(len(boxes)):
        if is_kept[index]:
            is_kept[index + 1 :] &= ~is_duplicate[index, index + 1 :]
    return np.flatnonzero(is_kept)
