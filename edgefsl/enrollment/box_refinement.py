"""Making the boxes of a take consistent, by the colors and the silhouette that set its object apart.

A finger across an object splits its proposal in some frames, and joins the arm to it in others.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from edgefsl.detection.boxes import compute_areas, compute_intersections, compute_ious, crop_box
from edgefsl.enrollment.whole_objects import compute_bounds

_LEVEL_COUNT = 8  # histogram bins for each channel
_MIN_LIKELIHOOD_RATIO = 3  # of an object's color: its frequency inside the boxes over that outside them
_MIN_OBJECT_FILL = 0.2  # mean fraction of a box's pixels with such a color; below it, color is no evidence
_OTHER_PIXEL_COST = 0.2  # against a gain of 1; low, since a tilted object fills half of its box
_WINDOW_RADIUS = 2  # frames
_MIN_OVERLAP = 0.5  # of the smaller box, with a box in the window
_MAX_GROWTH, _LARGE_BOX_PERCENTILE = 1.5, 85  # bounds an area by the take's large boxes, so that twins are not joined
_KEEP_SCORE, _MIN_SCORE = 0.85, 0.25  # fractions of the frame's best score, and of the window's median
_MAX_SIDE_RATIO = 1.4  # between a box's width or height and the median in its window
_MIN_INTERIOR_MARGIN, _MIN_INTERIOR_FRACTION = 0.05, 0.25  # of the frame, and of the boxes
_MIN_SILHOUETTE_IOU, _MIN_AGREEING_FRACTION = 0.7, 0.25  # of a box with its silhouette's bounds, and of such boxes
_MAX_SILHOUETTE_RATIO = 1.15  # between an extended box's width or height and the median of the agreeing ones
_KERNEL = np.ones((3, 3), np.uint8)


def refine_boxes(
    thumbnails: Sequence[np.ndarray],
    boxes: dict[int, np.ndarray],
    alternatives: Sequence[np.ndarray],
    backgrounds: Sequence[np.ndarray],
) -> dict[int, np.ndarray]:
    """Return `boxes` (4,), keyed by frame index, with the one of each frame's `alternatives` (N, 4) that fits best.

    Boxes are in fractions of the square `thumbnails`; `backgrounds` are thumbnails without the object. An unchanged box
    is the same array. A frame may gain or lose its box.
    """
    masks = _find_object_pixels(thumbnails, boxes, backgrounds)
    if np.mean([_crop_exactly(masks[index], box).mean() for index, box in boxes.items()]) < _MIN_OBJECT_FILL:
        return _drop_irregular_boxes(boxes)
    max_area = _MAX_GROWTH * np.percentile(compute_areas(np.array(list(boxes.values()))), _LARGE_BOX_PERCENTILE)
    best_boxes, best_scores = {}, {}
    for index, (mask, others) in enumerate(zip(masks, alternatives, strict=True)):
        seeds = np.array([boxes[near] for near in _get_window(index) if near in boxes]).reshape(-1, 4)
        areas = compute_areas(others)
        overlaps = compute_intersections(others, seeds) / np.minimum(areas[:, None], compute_areas(seeds))
        options = list(others[(overlaps >= _MIN_OVERLAP).any(axis=1) & (areas <= max_area)])
        scores = [_score_box(mask, box) for box in options]
        if index in boxes and (own_score := _score_box(mask, boxes[index])) >= _KEEP_SCORE * max(scores, default=0):
            best_boxes[index], best_scores[index] = boxes[index], own_score
        elif options:
            best_boxes[index], best_scores[index] = options[np.argmax(scores)], max(scores)
    min_scores = {
        index: _MIN_SCORE * max(0.0, float(np.median([best_scores.get(near, 0) for near in _get_window(index)])))
        for index in best_scores
    }
    return _drop_irregular_boxes(
        {index: box for index, box in best_boxes.items() if best_scores[index] > min_scores[index]}
    )


def extend_to_silhouettes(masks: Sequence[np.ndarray], boxes: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Extend `boxes`, keyed by frame index, over their regions in the foreground `masks`, such as over a stem.

    A region may include an arm or a neighbor, so the result must be as large as where a box agrees with its region.
    """
    extended = {index: _extend_box(masks[index], box) for index, box in boxes.items()}
    agreeing = [
        box for index, box in extended.items() if compute_ious(box[None], boxes[index][None]) >= _MIN_SILHOUETTE_IOU
    ]
    if not agreeing or len(agreeing) < _MIN_AGREEING_FRACTION * len(boxes):
        return boxes
    typical_size = np.median(agreeing, axis=0)[2:]
    return boxes | {
        index: box for index, box in extended.items() if _compare_sizes(box[2:], typical_size) <= _MAX_SILHOUETTE_RATIO
    }


def _extend_box(mask: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the bounds of `box` and of the region of `mask` that has the most pixels in it."""
    closed = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_CLOSE, _KERNEL)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(cv2.morphologyEx(closed, cv2.MORPH_OPEN, _KERNEL))
    pixel_counts = np.bincount(_crop_exactly(labels, box).ravel())[1:]  # label 0 is outside the mask
    if not pixel_counts.any():
        return box
    return compute_bounds(np.array([box, statistics[1 + pixel_counts.argmax(), :4] / len(mask)]))


def _compare_sizes(first: np.ndarray, second: np.ndarray) -> float:
    """Return the greatest factor between the widths or the heights of two sizes (2,)."""
    return float(np.maximum(first / second, second / first).max())


def measure_margins(boxes: np.ndarray) -> np.ndarray:
    """Return the distance (N,) from each of `boxes` (N, 4), in fractions, to the nearest border of its frame."""
    return np.hstack([boxes[:, :2], 1 - boxes[:, :2] - boxes[:, 2:]]).min(axis=1)


def _get_window(index: int) -> range:
    return range(index - _WINDOW_RADIUS, index + _WINDOW_RADIUS + 1)


def _drop_irregular_boxes(boxes: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Drop the boxes whose size is unlike their neighbors'. A selection of diverse shots would prefer them."""
    regular_boxes = {}
    for index, box in boxes.items():
        median_size = np.median([boxes[near][2:] for near in _get_window(index) if near in boxes], axis=0)
        if _compare_sizes(box[2:], median_size) <= _MAX_SIDE_RATIO:
            regular_boxes[index] = box
    return regular_boxes


def _find_object_pixels(
    thumbnails: Sequence[np.ndarray], boxes: dict[int, np.ndarray], backgrounds: Sequence[np.ndarray]
) -> np.ndarray:
    """Return a mask (frames, size, size) of the colors that are far more frequent inside `boxes` than elsewhere."""
    # A box that reaches the border may include an arm.
    interior_boxes = {index: box for index, box in boxes.items() if measure_margins(box[None]) >= _MIN_INTERIOR_MARGIN}
    if len(interior_boxes) >= _MIN_INTERIOR_FRACTION * len(boxes):
        boxes = interior_boxes
    colors = np.array([_quantize_colors(thumbnail) for thumbnail in thumbnails])
    inside, outside = np.zeros(_LEVEL_COUNT**3), np.ones(_LEVEL_COUNT**3)
    for index, box in boxes.items():
        inside += _count_colors(_crop_exactly(colors[index], box))
        outside += _count_colors(colors[index]) - _count_colors(crop_box(colors[index], box * len(colors[index])))
    histograms = [outside, *(_count_colors(_quantize_colors(background)) for background in backgrounds)]
    other_frequencies = np.max([histogram / histogram.sum() for histogram in histograms], axis=0)
    return (inside / inside.sum() >= _MIN_LIKELIHOOD_RATIO * other_frequencies)[colors]


def _quantize_colors(thumbnail: np.ndarray) -> np.ndarray:
    """Return the histogram bin (size, size) of each pixel."""
    levels = thumbnail.astype(np.int16) // (256 // _LEVEL_COUNT)
    return levels @ np.array([_LEVEL_COUNT**2, _LEVEL_COUNT, 1], np.int16)


def _count_colors(bins: np.ndarray) -> np.ndarray:
    return np.bincount(bins.ravel(), minlength=_LEVEL_COUNT**3)


def _crop_exactly(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    left, top = start = np.minimum(np.round(box[:2] * len(image)).astype(int), len(image) - 1)
    right, bottom = np.maximum(np.round((box[:2] + box[2:]) * len(image)).astype(int), start + 1)
    return image[top:bottom, left:right]


def _score_box(mask: np.ndarray, box: np.ndarray) -> float:
    pixels = _crop_exactly(mask, box)
    return float((1 + _OTHER_PIXEL_COST) * pixels.sum() - _OTHER_PIXEL_COST * pixels.size)
