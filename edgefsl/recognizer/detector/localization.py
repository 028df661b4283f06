"""Locating the object in a shot that has no box: a close-up photo, or a frame from a gallery of format 1."""

import numpy as np

from edgefsl.detection.boxes import compute_areas, compute_intersections
from edgefsl.detection.proposals import MIN_OBJECTNESS, Proposals
from edgefsl.models.proposal_network import MIN_INPUT_SIZE, ProposalNetwork

_INPUT_SIZES = (160, MIN_INPUT_SIZE)  # for an object that fills the image, and for a small one
_CENTER_SIGMA = 0.2  # of the image's side
_DEFAULT_BOX, _MIN_SCORE = (0.1, 0.1, 0.8, 0.8), 0.03
_MIN_PART_OVERLAP = 0.4  # the fraction of a proposal's area inside the main one, above which it shows the same object


def locate_object(network: ProposalNetwork, image: np.ndarray) -> np.ndarray:
    """Return a box (4,) in fractions of `image`: the main proposal, which is confident, central and large.

    The proposals that overlap it are joined to it, since at any one input size a proposal may cover only a part.
    """
    proposals = Proposals.merge_proposals([network.propose_boxes(image, [size]) for size in _INPUT_SIZES])
    boxes = proposals.boxes / np.tile(image.shape[1::-1], 2)
    objectness, areas = proposals.objectness, compute_areas(boxes)
    squared_offsets = np.square(boxes[:, :2] + boxes[:, 2:] / 2 - 0.5).sum(axis=1)
    scores = objectness**2 * areas**0.25 * np.exp(-squared_offsets / (2 * _CENTER_SIGMA**2))
    if scores.max(initial=0) < _MIN_SCORE:
        return np.array(_DEFAULT_BOX, np.float32)
    overlaps = compute_intersections(boxes, boxes[scores.argmax(), None])[:, 0] / areas
    parts = boxes[(overlaps >= _MIN_PART_OVERLAP) & (objectness >= min(MIN_OBJECTNESS, objectness[scores.argmax()]))]
    top_left, bottom_right = parts[:, :2].min(axis=0), (parts[:, :2] + parts[:, 2:]).max(axis=0)
    return np.concatenate([top_left, bottom_right - top_left], dtype=np.float32)
