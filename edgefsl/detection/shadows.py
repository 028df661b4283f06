"""Telling a soft shadow or a patch of light from an object, without a model of the background."""

import cv2
import numpy as np

_CONTEXT_MARGIN = 0.25  # of the box's size, on each side
_MAX_SIDE = 96  # pixels that the box with its context is reduced to
_DARK_OFFSET = 8  # gray levels added before the logarithm, which would otherwise amplify noise
_PERCENTILE = 97
_MIN_BRIGHTNESS_CHANGE = 0.05  # log units, of the median; a thin object leaves that unchanged
_MAX_RATIO = 1.4  # of the box's edges or colors to those of its context
_MAX_TAIL_RATIO = 9.0  # of the box's strong edges to its median edge; 3.2 for Gaussian texture, more for an outline
# Log units that noise and compression reach on a plain surface. The first are a median and a strong edge.
_MIN_EDGES, _MIN_OUTLINE, _MIN_CHROMA = np.array([0.003, 0.015]), 0.03, 0.06


def is_illumination_change(image: np.ndarray, box: np.ndarray) -> bool:
    """Return whether `box` (4,) shows only the texture and colors of its surroundings in `image`, with no outline.

    Light multiplies all channels by a smooth factor. In log space that leaves fine detail and channel ratios unchanged.
    """
    size = np.array(image.shape[1::-1])
    start = np.clip(box[:2] - _CONTEXT_MARGIN * box[2:], 0, size - 1).astype(int)
    end = np.clip(box[:2] + (1 + _CONTEXT_MARGIN) * box[2:], start + 1, size).astype(int)
    scale = min(1.0, _MAX_SIDE / (end - start).max())
    width, height = np.maximum((end - start) * scale, 1).astype(int).tolist()
    patch = cv2.resize(image[start[1] : end[1], start[0] : end[0]], (width, height), interpolation=cv2.INTER_AREA)
    # The inner region exceeds the box, so that it includes an object's outline.
    left, top = np.maximum((box[:2] - start) * scale - 2, 0).astype(int)
    right, bottom = ((box[:2] + box[2:] - start) * scale + 3).astype(int)
    is_inside = np.zeros((height, width), bool)
    is_inside[top:bottom, left:right] = True
    if not 0 < is_inside.mean() < 0.9:
        return False

    logarithms = np.log(patch.astype(np.float32) + _DARK_OFFSET)
    brightness = logarithms.mean(axis=2)
    if abs(np.median(brightness[is_inside]) - np.median(brightness[~is_inside])) < _MIN_BRIGHTNESS_CHANGE:
        return False
    edges = abs(brightness - cv2.blur(brightness, (3, 3)))
    chroma = logarithms - brightness[..., None]
    chroma_distances = np.linalg.norm(chroma - np.median(chroma[~is_inside], axis=0), axis=2)
    inner_edges, outer_edges = (np.percentile(edges[mask], (50, _PERCENTILE)) for mask in (is_inside, ~is_inside))
    ratios = (inner_edges + _MIN_EDGES) / (outer_edges + _MIN_EDGES)
    has_same_texture = (np.maximum(ratios, 1 / ratios) < _MAX_RATIO).all()
    has_outline = inner_edges[1] > max(_MAX_TAIL_RATIO * inner_edges[0], _MIN_OUTLINE)
    inner_chroma, outer_chroma = (np.percentile(chroma_distances[m], _PERCENTILE) for m in (is_inside, ~is_inside))
    return bool(has_same_texture and not has_outline and inner_chroma < max(_MAX_RATIO * outer_chroma, _MIN_CHROMA))
