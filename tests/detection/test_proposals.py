"""Encoding boxes on the grid, and decoding and suppressing proposals."""

import numpy as np
import pytest

from edgefsl.detection.boxes import compute_ious, crop_box
from edgefsl.detection.grid import build_targets, compute_cell_centers, decode_boxes, encode_boxes
from edgefsl.detection.proposals import MAX_PROPOSAL_COUNT, decode_proposals, suppress_duplicates

GRID_SHAPE, SIZE = (24, 40), (320, 192)


def predict_perfectly(boxes):
    targets = build_targets(np.array(boxes, float).reshape(-1, 4), GRID_SHAPE)
    return np.column_stack([16 * targets.objectness - 8, targets.boxes]).reshape(*GRID_SHAPE, 5).astype(np.float32)


def test_iou_matches_values_worked_by_hand():
    ious = compute_ious(np.array([[0, 0, 2, 2]]), np.array([[0, 0, 2, 2], [1, 1, 2, 2], [2, 0, 2, 2], [0, 0, 4, 4]]))
    assert ious[0] == pytest.approx([1, 1 / 7, 0, 1 / 4])


@pytest.mark.parametrize(
    ("box", "shape"), [((20, 10, 40, 80), (92, 46)), ((-30, -30, 40, 40), (13, 13)), ((99.9, 119.9, 0.1, 0.1), (1, 1))]
)
def test_a_crop_has_the_margin_and_stays_inside_the_image(box, shape):
    assert crop_box(np.zeros((120, 100, 3), np.uint8), np.array(box)).shape[:2] == shape


def test_decoding_inverts_encoding():
    centers = compute_cell_centers(GRID_SHAPE)
    boxes = np.random.default_rng(0).uniform(0.5, 300, (len(centers), 4))
    assert decode_boxes(encode_boxes(boxes, centers), centers) == pytest.approx(boxes)


@pytest.mark.parametrize("seed", range(20))
def test_perfect_predictions_give_each_box_once_even_if_it_is_thinner_than_a_cell(seed):
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(np.log(2), np.log(70), (8, 2)))
    origins = np.array([(80 * column, 96 * row) for row in range(2) for column in range(4)])
    boxes = np.hstack([origins + 4 + rng.uniform(0, 1, (8, 2)) * (72 - sizes), sizes])
    proposals = decode_proposals(predict_perfectly(boxes), SIZE)
    found = proposals.boxes[suppress_duplicates(proposals.boxes)]
    assert len(found) == len(boxes) and compute_ious(boxes, found).max(axis=1).min() > 0.99


def test_a_scene_without_objects_gives_no_proposal():
    assert decode_proposals(predict_perfectly([]), SIZE).boxes.shape == (0, 4)


def test_random_predictions_give_a_bounded_number_of_sorted_boxes_inside_the_image():
    predictions = np.random.default_rng(0).normal(0, 3, (80, 80, 5)).astype(np.float32)
    proposals = decode_proposals(predictions, (630, 610))
    assert 0 < len(proposals) <= MAX_PROPOSAL_COUNT and (np.diff(proposals.objectness) <= 0).all()
    assert proposals.boxes[:, :2].min() >= 0 and proposals.boxes[:, 2:].min() >= 1
    assert (proposals.boxes[:, :2] + proposals.boxes[:, 2:] <= (630.01, 610.01)).all()


def test_suppression_drops_a_duplicate_and_a_part_but_keeps_a_touching_neighbor():
    whole, duplicate, part, neighbor = (0, 0, 50, 50), (3, 3, 50, 50), (5, 5, 25, 30), (40, 0, 50, 50)
    assert suppress_duplicates(np.array([whole, duplicate, part, neighbor], float)).tolist() == [0, 3]
