"""Multi-object tracking from boxes, objectness and timestamps.

Each track has a constant-velocity Kalman filter on its position, and a box that includes its hidden parts. As in
ByteTrack (Zhang and others, 2022), weak proposals continue a track, under stricter limits than strong ones.
"""

import enum
from dataclasses import dataclass

import numpy as np

from edgefsl.detection.association import (
    OUTWARD_SIGNS,
    Residuals,
    assign_greedily,
    compute_centers,
    compute_pair_overlaps,
    compute_residuals,
    compute_sizes,
    convert_to_boxes,
    convert_to_corners,
    estimate_common_shift,
    find_clipped_edges,
)
from edgefsl.detection.boxes import compute_areas, compute_intersections

DEFAULT_MAX_LOST_SECONDS = 2.0

# Life cycle.
_CONFIRMATION_HIT_COUNT, _CONFIRMATION_STRONG_COUNT = 3, 2
_MIN_MISS_COUNT = 3  # before a track times out, at any frame rate
_TENTATIVE_TIMEOUT_SECONDS = 0.15
# A track that was last seen as a small remnant at the border has left, whatever velocity that gave it.
_MAX_REMNANT_AREA, _REMNANT_TIMEOUT_SECONDS = 0.4, 0.3  # the first is a fraction of the track's box
_RECENT_SECONDS = 0.15  # a track that is unseen for longer is matched more strictly
_WEAK_CONFIRMATION_HIT_COUNT = 8  # for a track without enough strong proposals
_SUPPORT_FACTOR = 0.6  # of `min_objectness`: a weaker proposal moves a track, but does not start or sustain one
_MIN_NESTED_OVERLAP = 0.7  # intersection over the smaller box
_MIN_WHOLE_AREA = 0.7  # of the track's box

# Standard deviations. A size is the square root of a box's area.
_MEASUREMENT_NOISE = 0.08  # sizes
_VELOCITY_DRIFT, _RELATIVE_VELOCITY_DRIFT = 1.0, 0.3  # in one second: sizes per second, and a fraction of the speed
_INITIAL_SPEED = 1.0  # the frame's longer side per second
_BORROWED_SPEED_ERROR = 7.0  # sizes per second
_MANEUVER_SPEED, _RELATIVE_MANEUVER_SPEED = 4.0, 0.1  # sizes per second, and a fraction of the previous speed
_MAX_STEP_ERROR, _MAX_POSITION_ERROR = 0.4, 0.25  # sizes: of a prediction over one frame, and over several
_MAX_TRAVEL_ERROR = 0.08  # added to those, as a fraction of the predicted distance
_WEAK_NOISE_FACTOR = 3.0

# Association. A cost is a negative log-likelihood.
_GATE, _WEAK_GATE = 3.5, 2.5  # standard deviations
_MAX_LOG_GROWTH, _MAX_LOG_SHRINKAGE = np.log(3.5), np.log(6)
_MAX_SIMILAR_LOG_RATIO, _MAX_EQUAL_LOG_RATIO = np.log(1.6), np.log(1.2)
_MAX_WEAK_SHIFT, _MAX_EQUAL_SHIFT, _MAX_REVERSAL = 0.3, 0.15, 0.3  # sizes
# A box that jumps between two extents of one object fails the gates above, but overlaps the track's last proposal.
_MIN_JITTER_OVERLAP, _MAX_JITTER_LOG_RATIO = 0.4, np.log(2)  # the first is an intersection over the smaller box
_MAX_JITTER_TRAVEL = 0.4  # sizes since the last hit; after more, the next object may be where that proposal was
_DONOR_COUNT, _CONSENSUS_SECONDS = 3, 0.5
_ACCELERATION_GATE = 1.5  # standard deviations, beyond which a residual counts as a change of velocity
_SIZE_COST = 3.0  # per unit of log size ratio
_TENTATIVE_COST, _LOST_COST, _MANEUVER_COST, _WEAK_COST, _NESTED_COST = 1.0, 3.0, 3.0, 4.0, 9.0
_JITTER_COST = 1000.0  # exceeds any other, so that it only matches what would otherwise stay unmatched

# A box grows quickly and shrinks slowly, so that it keeps its size while the object passes behind an occluder.
_GROWTH_RATE = 0.5  # per frame
_SHRINK_RATE_PER_SECOND, _SHRINK_RATE_PER_SIZE = 0.7, 0.5

_STATE_DTYPE = np.dtype(
    [
        ("id", int),
        ("corners", float, 4),  # estimated for the last hit; may reach outside the frame
        ("clipped", bool, 4),  # edges that have never been seen, and are only bounds
        ("velocity", float, 2),  # pixels per second
        ("covariance", float, 3),  # per axis: position variance, covariance, velocity variance
        ("box", float, 4),  # the last proposal
        ("hit_count", int),
        ("strong_count", int),
        ("miss_count", int),  # consecutive frames without support
        ("free_count", int),  # consecutive hits without a host; stays once it reaches _CONFIRMATION_HIT_COUNT
        ("host_id", int),  # 0 for none
        ("unseen_seconds", float),
        ("unsupported_seconds", float),
    ]
)


class TrackState(enum.Enum):
    TENTATIVE = "tentative"  # too few hits so far
    CONFIRMED = "confirmed"  # and matched in this frame
    LOST = "lost"  # confirmed, but not matched in this frame


@dataclass(frozen=True, eq=False)
class Track:
    """A track after one frame."""

    id: int  # from 1, in order of creation
    state: TrackState
    box: np.ndarray  # (4,): the last proposal that it matched
    proposal_index: int | None  # of this frame's match
    velocity: np.ndarray  # (2,) pixels per second
    hit_count: int  # frames with a match
    strong_count: int  # frames with a match of at least `min_objectness`
    is_clipped: bool  # whether `box` touches the frame's border
    is_partial: bool  # whether `box` is much smaller than in earlier frames, as under an occlusion
    host_id: int | None  # an older track whose box this one has been inside or around from its start


@dataclass(frozen=True)
class _Predictions:
    """Motion hypotheses, one or two for each track."""

    track_indices: np.ndarray
    corners: np.ndarray
    velocity: np.ndarray
    covariance: np.ndarray
    deviations: np.ndarray  # pixels: the expected distance to the track's proposal, on each axis
    costs: np.ndarray
    is_maneuver: np.ndarray
    is_recent: np.ndarray


class Tracker:
    """Links the proposals of one video into tracks. A proposal of `min_objectness` or more is strong.

    A track ends when it has left the frame, or after `max_lost_seconds` without a match.
    """

    def __init__(self, min_objectness: float, max_lost_seconds: float = DEFAULT_MAX_LOST_SECONDS) -> None:
        self._min_objectness, self._max_lost_seconds = min_objectness, max_lost_seconds
        self._min_support = _SUPPORT_FACTOR * min_objectness
        self._states = np.zeros(0, _STATE_DTYPE)
        self._next_id, self._timestamp = 1, 0.0
        self._scene_velocity = np.zeros(2)  # of the last tracks that moved; outlives them, as a belt's speed does
        self._consensus_until = -np.inf  # timestamp until which several tracks support `_scene_velocity`

    def update_tracks(
        self, boxes: np.ndarray, objectness: np.ndarray, timestamp: float, frame_size: tuple[int, int]
    ) -> list[Track]:
        """Add a frame's `boxes` (N, 4) and `objectness` (N,), best first. Return the live tracks, oldest first.

        `timestamp` is in seconds, and `frame_size` is (width, height). A track that is not returned has ended.
        """
        boxes, objectness = np.asarray(boxes, float).reshape(-1, 4), np.asarray(objectness, float)
        elapsed, self._timestamp = max(timestamp - self._timestamp, 1e-3), timestamp
        corners, is_strong = convert_to_corners(boxes), objectness >= self._min_objectness
        clipped, is_supporting = find_clipped_edges(corners, frame_size), objectness >= self._min_support

        states = self._states
        was_seen = states["unseen_seconds"] == 0
        states["unseen_seconds"] += elapsed
        states["unsupported_seconds"] += elapsed
        states["miss_count"] += 1
        self._borrow_velocities(corners[is_strong], was_seen, elapsed)
        predictions = _predict_motion(states, was_seen, frame_size, has_consensus=timestamp <= self._consensus_until)
        rows, matched_indices, residuals, is_precise = _match_proposals(
            states, predictions, corners, clipped, is_strong, is_supporting
        )
        observations = corners[matched_indices], clipped[matched_indices], is_precise
        _correct_states(states, predictions, rows, residuals, *observations)
        proposal_indices = np.full(len(states), -1)
        proposal_indices[predictions.track_indices[rows]] = matched_indices

        new_indices = np.setdiff1d(np.flatnonzero(is_supporting), matched_indices)
        states = np.concatenate([states, self._create_states(corners[new_indices], clipped[new_indices])])
        proposal_indices = np.concatenate([proposal_indices, new_indices])
        self._record_hits(states, proposal_indices, boxes, objectness)
        is_live = ~self._find_ended(states, frame_size)
        self._states = states[is_live]
        _update_hosts(self._states)
        return _build_tracks(self._states, proposal_indices[is_live], frame_size)

    def skip_frame(self, timestamp: float) -> None:
        """Advance to a frame that equals the previous one: no track moves, and none comes closer to its timeout."""
        self._timestamp = timestamp

    def remove_tracks(self, track_ids: list[int]) -> None:
        """End these tracks. Their proposals may start new ones."""
        self._states = self._states[~np.isin(self._states["id"], track_ids)]

    def _borrow_velocities(self, strong_corners: np.ndarray, was_seen: np.ndarray, elapsed: float) -> None:
        """Give each track with one hit the velocity of the nearest moving tracks, or else that of the scene."""
        states = self._states
        is_new, centers = states["hit_count"] == 1, compute_centers(states["corners"])
        speeds = np.linalg.norm(states["velocity"], axis=1)
        is_donor = was_seen & _find_confirmed(states) & (speeds > _compute_scales(states) / 2)
        velocities = states["velocity"][is_donor]
        if len(velocities):
            self._scene_velocity = np.median(velocities, axis=0)
        if len(velocities) >= _DONOR_COUNT:
            self._consensus_until = self._timestamp + _CONSENSUS_SECONDS
            distances = np.linalg.norm(centers[is_new, None] - centers[is_donor], axis=2)
            states["velocity"][is_new] = np.median(velocities[distances.argsort(axis=1)[:, :_DONOR_COUNT]], axis=1)
            return
        if not len(velocities) and self._timestamp > self._consensus_until:
            shift = estimate_common_shift(states["corners"][is_new & was_seen], strong_corners)
            if shift is not None:
                self._scene_velocity, self._consensus_until = shift / elapsed, self._timestamp + _CONSENSUS_SECONDS
        states["velocity"][is_new] = self._scene_velocity

    def _create_states(self, corners: np.ndarray, clipped: np.ndarray) -> np.ndarray:
        states = np.zeros(len(corners), _STATE_DTYPE)
        states["id"] = self._next_id + np.arange(len(corners))
        states["corners"], states["clipped"] = corners, clipped
        states["covariance"][:, 0] = (_MEASUREMENT_NOISE * _compute_scales(states)) ** 2
        self._next_id += len(corners)
        return states

    def _record_hits(
        self, states: np.ndarray, proposal_indices: np.ndarray, boxes: np.ndarray, objectness: np.ndarray
    ) -> None:
        indices = np.flatnonzero(proposal_indices >= 0)
        hit_objectness = objectness[proposal_indices[indices]]
        states["box"][indices] = boxes[proposal_indices[indices]]
        states["unseen_seconds"][indices] = 0
        states["hit_count"][indices] += 1
        states["strong_count"][indices] += hit_objectness >= self._min_objectness
        supported_indices = indices[hit_objectness >= self._min_support]
        states["unsupported_seconds"][supported_indices] = states["miss_count"][supported_indices] = 0

    def _find_ended(self, states: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
        timeouts = np.where(_find_confirmed(states), self._max_lost_seconds, _TENTATIVE_TIMEOUT_SECONDS)
        is_clipped = find_clipped_edges(convert_to_corners(states["box"]), frame_size).any(axis=1)
        is_remnant = compute_areas(states["box"]) < _MAX_REMNANT_AREA * compute_sizes(states["corners"]).prod(axis=1)
        timeouts = np.where(is_clipped & is_remnant, np.minimum(timeouts, _REMNANT_TIMEOUT_SECONDS), timeouts)
        has_timed_out = (states["unsupported_seconds"] > timeouts) & (states["miss_count"] >= _MIN_MISS_COUNT)
        has_exited = _find_outside(_extrapolate_corners(states), frame_size) & (states["unseen_seconds"] > 0)
        return has_timed_out | has_exited


def _compute_scales(states: np.ndarray) -> np.ndarray:
    """Return the size (N,) of each track. A thin box's is at least a third of its length, and a clipped box's all."""
    sides = compute_sizes(states["corners"])
    return np.maximum(np.sqrt(sides.prod(axis=1)), sides.max(axis=1) / np.where(states["clipped"].any(axis=1), 1, 3))


def _find_confirmed(states: np.ndarray) -> np.ndarray:
    is_strong = states["strong_count"] >= _CONFIRMATION_STRONG_COUNT
    return states["hit_count"] >= np.where(is_strong, _CONFIRMATION_HIT_COUNT, _WEAK_CONFIRMATION_HIT_COUNT)


def _find_outside(corners: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    return (corners[:, 2:] <= 0).any(axis=1) | (corners[:, :2] >= frame_size).any(axis=1)


def _extrapolate_corners(states: np.ndarray) -> np.ndarray:
    return states["corners"] + np.tile(states["velocity"], 2) * states["unseen_seconds"][:, None]


def _predict_motion(
    states: np.ndarray, was_seen: np.ndarray, frame_size: tuple[int, int], has_consensus: bool
) -> _Predictions:
    """Return two hypotheses: each track keeps its velocity, or, if it is new or was just seen, has an unknown one.

    A new track may have any speed, unless the other tracks show how the scene moves (`has_consensus`).
    """
    is_new, scales = states["hit_count"] == 1, _compute_scales(states)
    speeds, extrapolated = np.linalg.norm(states["velocity"], axis=1), _extrapolate_corners(states)
    # Without this exception, a track would turn back for the next object that enters where it is leaving.
    outward_speeds = np.tile(states["velocity"], 2) * OUTWARD_SIGNS
    is_leaving = (find_clipped_edges(extrapolated, frame_size) & (outward_speeds > scales[:, None])).any(axis=1)
    is_recent, is_confirmed = was_seen | (states["unseen_seconds"] < _RECENT_SECONDS), _find_confirmed(states)
    maneuver_indices = np.flatnonzero(
        (was_seen & (is_confirmed | (is_new & (states["strong_count"] > 0)))) | (is_confirmed & is_recent & ~is_leaving)
    )
    indices = np.concatenate([np.arange(len(states)), maneuver_indices])
    is_maneuver = np.arange(len(indices)) >= len(states)
    is_new, scales, speeds = is_new[indices], scales[indices], speeds[indices]
    elapsed = states["unseen_seconds"][indices]

    position_variance, covariance, velocity_variance = states["covariance"][indices].T
    maneuver_speeds = _MANEUVER_SPEED * scales + _RELATIVE_MANEUVER_SPEED * speeds
    is_unconstrained = is_new & (not has_consensus)
    unknown_speeds = np.where(is_unconstrained, _INITIAL_SPEED * max(frame_size), maneuver_speeds)
    velocity_variance = np.where(is_new, (_BORROWED_SPEED_ERROR * scales) ** 2, velocity_variance)
    velocity_variance = np.where(is_maneuver, unknown_speeds**2, velocity_variance)
    covariance = np.where(is_maneuver, 0, covariance)
    drift = (_VELOCITY_DRIFT * scales + _RELATIVE_VELOCITY_DRIFT * speeds) ** 2 * elapsed
    position_variance = position_variance + elapsed * (2 * covariance + elapsed * (velocity_variance + drift / 3))
    covariance = covariance + elapsed * (velocity_variance + drift / 2)

    # The bound stops a track that has been lost for long from taking any new object in the frame.
    deviations = np.sqrt(position_variance + (_MEASUREMENT_NOISE * scales) ** 2)
    max_errors = np.where(was_seen[indices] & ~is_new, _MAX_STEP_ERROR, _MAX_POSITION_ERROR)
    max_deviations = max_errors * scales + _MAX_TRAVEL_ERROR * speeds * elapsed
    costs = _TENTATIVE_COST * ~is_confirmed + _LOST_COST * ~is_recent + _NESTED_COST * (states["host_id"] > 0)
    return _Predictions(
        indices,
        np.concatenate([extrapolated, states["corners"][maneuver_indices]]),
        np.where(is_maneuver[:, None], 0, states["velocity"][indices]),
        np.stack([position_variance, covariance, velocity_variance + drift], axis=1),
        np.where(is_maneuver & is_unconstrained, deviations, np.minimum(deviations, max_deviations)),
        costs[indices] + _MANEUVER_COST * (is_maneuver & ~is_unconstrained),
        is_maneuver,
        is_recent[indices],
    )


def _match_proposals(
    states: np.ndarray,
    predictions: _Predictions,
    corners: np.ndarray,
    clipped: np.ndarray,
    is_strong: np.ndarray,
    is_supporting: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, Residuals, np.ndarray]:
    """Return the matched rows of `predictions`, and each one's proposal index, residuals and whether it is precise.

    A match is precise unless its proposal is weak, or is matched by its overlap alone.
    """
    reach = predictions.corners + OUTWARD_SIGNS * _GATE * predictions.deviations[:, None]
    is_near = (reach[:, None, 0] < corners[:, 2]) & (reach[:, None, 2] > corners[:, 0])
    rows, columns = np.nonzero(is_near & (reach[:, None, 1] < corners[:, 3]) & (reach[:, None, 3] > corners[:, 1]))
    track_indices, deviations = predictions.track_indices[rows], predictions.deviations[rows]
    residuals = compute_residuals(
        predictions.corners[rows], states["clipped"][track_indices], corners[columns], clipped[columns]
    )
    distances, ratios = np.linalg.norm(residuals.shifts, axis=1), residuals.log_size_ratios
    scales, z_scores = _compute_scales(states)[track_indices], distances / deviations
    is_strong_match = (z_scores < _GATE) & ((ratios < _MAX_LOG_GROWTH) & (ratios > -_MAX_LOG_SHRINKAGE)).all(axis=1)
    size_changes = abs(ratios).max(axis=1)
    is_similar = size_changes < _MAX_SIMILAR_LOG_RATIO
    velocities, is_maneuver = states["velocity"][track_indices], predictions.is_maneuver[rows]
    speeds = np.linalg.norm(velocities, axis=1)
    # An object may stop within one frame, but a box behind a moving track belongs to the next object.
    is_reversal = (residuals.shifts * velocities).sum(axis=1) < -_MAX_REVERSAL * scales * speeds
    is_reversal &= (speeds > scales) & (states["hit_count"][track_indices] > 1)
    is_strong_match &= ~is_maneuver | (is_similar & ~is_reversal)
    is_weak_match = is_similar & ~is_maneuver & predictions.is_recent[rows] & (distances < _MAX_WEAK_SHIFT * scales)
    is_weak_match |= (size_changes < _MAX_EQUAL_LOG_RATIO) & (distances < _MAX_EQUAL_SHIFT * scales)
    is_weak_match &= z_scores < _WEAK_GATE
    costs = z_scores**2 / 2 + 2 * np.log(deviations / scales) + _SIZE_COST * abs(ratios).sum(axis=1)
    costs += predictions.costs[rows] + _WEAK_COST * ~is_strong[columns]
    is_gated = np.where(is_strong[columns], is_strong_match, is_weak_match)
    is_jitter = predictions.is_recent[rows] & is_supporting[columns] & _find_confirmed(states)[track_indices]
    elapsed = states["unseen_seconds"][track_indices]
    is_jitter &= (size_changes < _MAX_JITTER_LOG_RATIO) & (
        ~is_maneuver | (speeds * elapsed < _MAX_JITTER_TRAVEL * scales)
    )
    travel = np.tile(predictions.velocity[rows] * elapsed[:, None], 2)
    moved_corners = convert_to_corners(states["box"][track_indices]) + travel
    overlaps = compute_pair_overlaps(moved_corners, corners[columns])
    is_jitter &= overlaps >= _MIN_JITTER_OVERLAP
    costs = np.where(is_gated, costs, _JITTER_COST + _MANEUVER_COST * is_maneuver - overlaps)
    pairs = np.flatnonzero(is_gated | is_jitter)
    pairs = pairs[assign_greedily(track_indices[pairs], columns[pairs], costs[pairs])]
    matched_residuals = Residuals(residuals.edges[pairs], residuals.shifts[pairs], ratios[pairs])
    return rows[pairs], columns[pairs], matched_residuals, (is_gated & is_strong[columns])[pairs]


def _correct_states(
    states: np.ndarray,
    predictions: _Predictions,
    rows: np.ndarray,
    residuals: Residuals,
    observed: np.ndarray,
    observed_clipped: np.ndarray,
    is_precise: np.ndarray,
) -> None:
    """Apply the Kalman update of each of `rows` of `predictions` to its track, and resize the track's box."""
    indices, predicted = predictions.track_indices[rows], predictions.corners[rows]
    scales, edge_shifts = _compute_scales(states)[indices], np.tile(residuals.shifts, 2)
    position_variance, covariance, velocity_variance = predictions.covariance[rows].T
    size_errors = abs(residuals.log_size_ratios).max(axis=1) / 4  # a box of another size locates the object less well
    noise_variance = (
        (_MEASUREMENT_NOISE**2 + size_errors**2) * np.where(is_precise, 1, _WEAK_NOISE_FACTOR**2) * scales**2
    )
    # A large residual means an acceleration if the track was just seen, and perhaps a wrong match if it was not.
    elapsed, is_recent = states["unseen_seconds"][indices], predictions.is_recent[rows]
    squared_shifts = (residuals.shifts**2).sum(axis=1)
    excess = is_recent * np.maximum(squared_shifts - _ACCELERATION_GATE**2 * (position_variance + noise_variance), 0)
    position_variance, covariance = position_variance + excess, covariance + excess / elapsed
    velocity_variance = velocity_variance + excess / elapsed**2
    innovation_variance = position_variance + noise_variance + ~is_recent * squared_shifts
    position_gain, velocity_gain = position_variance / innovation_variance, covariance / innovation_variance
    velocity = predictions.velocity[rows] + velocity_gain[:, None] * residuals.shifts

    speeds = np.linalg.norm(velocity, axis=1)
    shrink_rates = 1 - np.exp(-elapsed * (_SHRINK_RATE_PER_SECOND + _SHRINK_RATE_PER_SIZE * speeds / scales))
    is_young = states["hit_count"][indices] < _CONFIRMATION_HIT_COUNT
    shrink_rates = np.where(is_young, _GROWTH_RATE, np.minimum(shrink_rates, _GROWTH_RATE))
    resizes = residuals.edges - edge_shifts
    resizes *= np.where(resizes * OUTWARD_SIGNS > 0, _GROWTH_RATE, shrink_rates[:, None])
    corners = predicted + position_gain[:, None] * edge_shifts + np.where(observed_clipped, 0, resizes)
    was_clipped = states["clipped"][indices]
    is_exceeded = observed_clipped & ((observed - corners) * OUTWARD_SIGNS > 0)
    corners = np.where(is_exceeded | (was_clipped & ~observed_clipped), observed, corners)
    is_inverted = (corners[:, 2:] <= corners[:, :2]).any(axis=1, keepdims=True)

    states["corners"][indices] = np.where(is_inverted, observed, corners)
    states["clipped"][indices] = was_clipped & observed_clipped
    states["velocity"][indices] = velocity
    states["covariance"][indices] = np.stack(
        [
            (1 - position_gain) * position_variance,
            (1 - position_gain) * covariance,
            velocity_variance - velocity_gain * covariance,
        ],
        axis=1,
    )


def _update_hosts(states: np.ndarray) -> None:
    """Find the tracks that may be a part or a duplicate of an older one, or a box around several."""
    indices = np.flatnonzero((states["free_count"] < _CONFIRMATION_HIT_COUNT) & (states["unseen_seconds"] == 0))
    if not len(indices):
        return
    boxes, host_boxes = states["box"][indices], convert_to_boxes(_extrapolate_corners(states))
    areas, host_areas = compute_areas(boxes)[:, None], compute_areas(host_boxes)
    intersections = compute_intersections(boxes, host_boxes)
    is_host = intersections >= _MIN_NESTED_OVERLAP * np.minimum(areas, host_areas)
    is_host &= states["id"] < states["id"][indices, None]
    host_indices = np.where(is_host, intersections / np.maximum(areas, host_areas), -1).argmax(axis=1)
    is_nested = is_host.any(axis=1)
    states["host_id"][indices] = np.where(is_nested, states["id"][host_indices], 0)
    states["free_count"][indices] = np.where(is_nested, 0, states["free_count"][indices] + 1)


def _build_tracks(states: np.ndarray, proposal_indices: np.ndarray, frame_size: tuple[int, int]) -> list[Track]:
    boxes, velocities = states["box"].copy(), states["velocity"].copy()
    is_confirmed = _find_confirmed(states).tolist()
    is_clipped = find_clipped_edges(convert_to_corners(boxes), frame_size).any(axis=1).tolist()
    is_partial = (compute_areas(boxes) < _MIN_WHOLE_AREA * compute_sizes(states["corners"]).prod(axis=1)).tolist()
    fields = states[["id", "hit_count", "strong_count", "host_id"]].tolist()
    tracks = []
    for index, proposal_index in enumerate(proposal_indices.tolist()):
        track_id, hit_count, strong_count, host_id = fields[index]
        confirmed_state = TrackState.CONFIRMED if proposal_index >= 0 else TrackState.LOST
        tracks.append(
            Track(
                id=track_id,
                state=confirmed_state if is_confirmed[index] else TrackState.TENTATIVE,
                box=boxes[index],
                proposal_index=proposal_index if proposal_index >= 0 else None,
                velocity=velocities[index],
                hit_count=hit_count,
                strong_count=strong_count,
                is_clipped=is_clipped[index],
                is_partial=is_partial[index],
                host_id=host_id or None,
            )
        )
    return tracks
