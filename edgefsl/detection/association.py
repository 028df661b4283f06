"""Comparing predicted boxes with proposals, and assigning each proposal to at most one track.

Boxes are corners here: (N, 4) of left, top, right and bottom. An edge that the frame's border clips is only a bound:
the object reaches at least that far.
"""

from dataclasses import dataclass

import numpy as np

OUTWARD_SIGNS = np.array([-1.0, -1.0, 1.0, 1.0])  # the direction in which each edge moves when a box grows

_BORDER_MARGIN = 0.015  # fraction of the frame's side within which an edge counts as clipped
_VOTER_COUNT, _VOTES_PER_VOTER, _MIN_VOTE_COUNT = 24, 12, 3
_VOTE_RADIUS = 0.15  # box sizes


@dataclass(frozen=True)
class Residuals:
    """The differences between P pairs of a predicted and an observed box."""

    edges: np.ndarray  # (P, 4) pixels; 0 where a clipped edge is consistent with the other box
    shifts: np.ndarray  # (P, 2) pixels: the translation
    log_size_ratios: np.ndarray  # (P, 2): observed over predicted; 0 where clipping explains the difference


def convert_to_corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def convert_to_boxes(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners[:, :2], compute_sizes(corners)])


def compute_sizes(corners: np.ndarray) -> np.ndarray:
    return np.maximum(corners[:, 2:] - corners[:, :2], 1e-3)


def compute_centers(corners: np.ndarray) -> np.ndarray:
    return (corners[:, :2] + corners[:, 2:]) / 2


def compute_pair_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over the smaller box (P,) of each row of `first` (P, 4) with that row of `second`."""
    intersections = np.hstack([np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])])
    shared_areas, *areas = (compute_sizes(corners).prod(axis=1) for corners in (intersections, first, second))
    return shared_areas / np.minimum(*areas)


def find_clipped_edges(corners: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    """Return (N, 4) bool: whether each edge is at or beyond the border of a frame of `frame_size` (width, height)."""
    size = np.array(frame_size)
    return np.hstack([corners[:, :2] <= size * _BORDER_MARGIN, corners[:, 2:] >= size * (1 - _BORDER_MARGIN)])


def compute_residuals(
    predicted: np.ndarray, predicted_clipped: np.ndarray, observed: np.ndarray, observed_clipped: np.ndarray
) -> Residuals:
    """Compare the rows of `predicted` and `observed` (P, 4), given which of their edges are clipped (P, 4)."""
    edges = observed - predicted
    is_outward = edges * OUTWARD_SIGNS > 0
    edges = np.where(np.where(is_outward, predicted_clipped, observed_clipped), 0, edges)
    is_exact = ~(predicted_clipped | observed_clipped)
    low, high, is_low_exact, is_high_exact = edges[:, :2], edges[:, 2:], is_exact[:, :2], is_exact[:, 2:]
    # Only what both edges agree on is motion. An occluder stops one edge, which would halve the center's velocity.
    common_shifts = np.clip(0, np.minimum(low, high), np.maximum(low, high))
    shifts = np.where(
        is_low_exact, np.where(is_high_exact, common_shifts, low), np.where(is_high_exact, high, low + high)
    )
    ratios = np.log(compute_sizes(observed) / compute_sizes(predicted))
    may_be_larger = predicted_clipped[:, :2] | predicted_clipped[:, 2:]
    may_be_smaller = observed_clipped[:, :2] | observed_clipped[:, 2:]
    return Residuals(edges, shifts, np.where(np.where(ratios > 0, may_be_larger, may_be_smaller), 0, ratios))


def assign_greedily(track_indices: np.ndarray, proposal_indices: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return the indices of the pairs that are taken in order of `costs`, with no track or proposal taken twice."""
    order = np.argsort(costs, kind="stable")
    taken_tracks: set[int] = set()
    taken_proposals: set[int] = set()
    pair_indices = []
    for pair_index, track_index, proposal_index in zip(
        order.tolist(), track_indices[order].tolist(), proposal_indices[order].tolist(), strict=True
    ):
        if track_index not in taken_tracks and proposal_index not in taken_proposals:
            taken_tracks.add(track_index)
            taken_proposals.add(proposal_index)
            pair_indices.append(pair_index)
    return np.array(pair_indices, int)


def estimate_common_shift(previous: np.ndarray, current: np.ndarray) -> np.ndarray | None:
    """Return the translation (2,) that maps the most of `previous` (N, 4) onto `current` (M, 4), or None.

    On a crowded belt, the box nearest to an object's last position may be its follower's.
    """
    if min(len(previous), len(current)) < _MIN_VOTE_COUNT:
        return None
    voters = previous[:: -(-len(previous) // _VOTER_COUNT)]
    shifts = compute_centers(current) - compute_centers(voters)[:, None]  # (voter, proposal, 2)
    nearest = np.argsort(np.linalg.norm(shifts, axis=2), axis=1)[:, :_VOTES_PER_VOTER]
    shifts = np.take_along_axis(shifts, nearest[..., None], axis=1)
    candidates, radius = shifts.reshape(-1, 2), _VOTE_RADIUS * np.median(compute_sizes(voters))
    vote_counts = (np.linalg.norm(candidates[:, None, None] - shifts, axis=3) < radius).any(axis=2).sum(axis=1)
    if vote_counts.max() < max(_MIN_VOTE_COUNT, len(voters) / 2):
        return None
    winners = candidates[vote_counts >= vote_counts.max() * 0.9]  # evenly spaced objects give several
    return winners[np.linalg.norm(winners, axis=1).argmin()]
