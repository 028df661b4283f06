"""Testing whether a low score is caused by an occlusion, such as a hand, at one edge of a zone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgefsl.live.debounce import compute_odds_ratio
from edgefsl.recognizer import Match

EDGE_CROP_COUNT = 4

_EDGE_FRACTION = 0.25  # of the width or height
# Both are multiples of odds. Each crop is another chance for an unknown object, so the threshold alone is too lenient.
_MIN_RATIO_TO_THRESHOLD = 2
_MIN_RATIO_TO_WHOLE_ZONE = 4


def make_edge_crops(image: np.ndarray) -> list[np.ndarray]:
    """Return views of `image` without its top, bottom, left and right `_EDGE_FRACTION`."""
    height, width = image.shape[:2]
    row_count, column_count = int(height * _EDGE_FRACTION), int(width * _EDGE_FRACTION)
    return [image[row_count:], image[: height - row_count], image[:, column_count:], image[:, : width - column_count]]


def select_unoccluded_match(match: Match, crop_matches: Sequence[Match]) -> Match:
    """Return the best of `crop_matches` if it is evidence of an occluded `match.nearest`, and otherwise `match`."""
    best_match = max(crop_matches, key=lambda crop_match: crop_match.score)
    min_odds_ratio = max(_MIN_RATIO_TO_THRESHOLD, _MIN_RATIO_TO_WHOLE_ZONE * compute_odds_ratio(match))
    if best_match.label == match.nearest and compute_odds_ratio(best_match) >= min_odds_ratio:
        return replace(best_match, zone=match.zone)
    return match
