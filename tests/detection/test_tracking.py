"""The tracker, on simulated proposals with box noise, misses, weak frames and false positives."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from edgefsl.detection.tracking import Tracker, TrackState

FRAME_SIZE = np.array([640, 360])
MIN_OBJECTNESS = 0.4
SEEDS = range(2)


def clip_box(box):
    start, end = np.maximum(box[:2], 0), np.minimum(box[:2] + box[2:], FRAME_SIZE)
    return np.concatenate([start, end - start])


def split_at_occluder(box, occluder):
    """Return the parts of `box` to the left and right of `occluder`, a range of x."""
    if occluder is None or box[0] >= occluder[1] or box[0] + box[2] <= occluder[0]:
        return [box]
    right_width = box[0] + box[2] - occluder[1]
    return [
        np.array([box[0], box[1], occluder[0] - box[0], box[3]]),
        np.array([occluder[1], box[1], right_width, box[3]]),
    ]


def propose_boxes(rng, true_boxes, occluder=None, miss_rate=0.05):
    """Return boxes, objectness and the index of each box's object, which is None for a false positive."""
    proposals = []
    for object_index, true_box in enumerate(true_boxes):
        for box in split_at_occluder(clip_box(true_box), occluder):
            if (box[2:] > 0.25 * true_box[2:]).all() and rng.random() > miss_rate:
                noise = rng.normal(0, 0.025, 4) * np.tile(box[2:], 2)
                noisy_box = clip_box(box + np.concatenate([noise[:2], noise[2:] - noise[:2]]))
                proposals.append((noisy_box, rng.uniform(0.15 if rng.random() < 0.2 else 0.5, 1), object_index))
    for objectness in (0.15, 0.2, 0.6 if rng.random() < 0.03 else 0.12):
        proposals.append((np.concatenate([rng.uniform(0, 280, 2) * (2, 1), rng.uniform(20, 70, 2)]), objectness, None))
    boxes, objectness, object_indices = zip(*sorted(proposals, key=lambda proposal: -proposal[1]), strict=True)
    return np.array(boxes), np.array(objectness), object_indices


def run_tracker(rng, get_true_boxes, timestamps, **options):
    """Return the object that each confirmed track without a host followed most, and the share of frames that agree."""
    tracker, hits, counted_ids = Tracker(MIN_OBJECTNESS), defaultdict(Counter), set()
    for timestamp in timestamps:
        boxes, objectness, object_indices = propose_boxes(rng, get_true_boxes(timestamp), **options)
        for track in tracker.update_tracks(boxes, objectness, timestamp, tuple(FRAME_SIZE)):
            if track.state is TrackState.CONFIRMED and track.host_id is None:
                counted_ids.add(track.id)
            if track.proposal_index is not None:
                hits[track.id][object_indices[track.proposal_index]] += 1
    majorities = [hits[track_id].most_common(1)[0] for track_id in counted_ids]
    purity = sum(count for _, count in majorities) / max(1, sum(hits[track_id].total() for track_id in counted_ids))
    return Counter(object_index for object_index, _ in majorities), purity


def make_belt(rng, object_count, size, gap_range, lane_count=1, direction=(1, 0)):
    """Return a function from the distance that the belt has moved to the boxes, and the distance that clears it."""
    direction = np.array(direction) / np.linalg.norm(direction)
    offsets = np.cumsum(size * (1 + rng.uniform(*gap_range, (lane_count, object_count // lane_count))), axis=1)
    lanes = np.repeat(np.arange(lane_count) - (lane_count - 1) / 2, offsets.shape[1]) * 1.4 * size
    half_length = abs(direction) @ FRAME_SIZE / 2 + size
    centers = FRAME_SIZE / 2 - np.outer(half_length + offsets.ravel(), direction)
    centers += np.outer(lanes, (-direction[1], direction[0]))
    sizes = size * rng.uniform(0.9, 1, centers.shape)

    def get_boxes(distance):
        return np.hstack([centers + distance * direction - sizes / 2, sizes])

    return get_boxes, 2 * half_length + offsets.max()


def assert_one_track_each(result, object_count):
    track_counts, purity = result
    assert track_counts == Counter(range(object_count))
    assert purity > 0.97


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("size", "speed", "gap_range", "lane_count", "direction"),
    [
        pytest.param(70, 270, (0.2, 2), 1, (-1, 0), id="slow"),
        pytest.param(70, 800, (0, 0), 1, (1, 0), id="touching"),
        pytest.param(30, 1300, (2, 6), 1, (1, 0), id="more than a width per frame"),
        pytest.param(30, 700, (0.3, 2), 4, (0, 1), id="four lanes"),
        pytest.param(40, 500, (0.5, 2), 2, (2, -1), id="diagonal"),
    ],
)
def test_each_object_on_a_belt_is_one_track(seed, size, speed, gap_range, lane_count, direction):
    rng = np.random.default_rng(seed)
    get_boxes, distance = make_belt(rng, 8, size, gap_range, lane_count, direction)
    result = run_tracker(rng, lambda time: get_boxes(speed * time), np.arange(0, distance / speed, 1 / 30))
    assert_one_track_each(result, 8)


@pytest.mark.parametrize("seed", SEEDS)
def test_dropped_frames_and_a_variable_rate_keep_the_tracks(seed):
    rng = np.random.default_rng(seed)
    get_boxes, distance = make_belt(rng, 8, 50, (1, 3))
    timestamps = np.cumsum(rng.choice([1 / 60, 1 / 30, 1 / 15, 1 / 5], 120))
    assert 300 * timestamps[-1] > distance
    assert_one_track_each(run_tracker(rng, lambda time: get_boxes(300 * time), timestamps), 8)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_belt_that_stops_and_starts_keeps_the_tracks(seed):
    rng = np.random.default_rng(seed)
    get_boxes, distance = make_belt(rng, 6, 60, (0.5, 2))
    timestamps = np.arange(0, distance / 250 + 1, 1 / 30)
    result = run_tracker(rng, lambda time: get_boxes(500 * (time // 1 * 0.5 + min(time % 1, 0.5))), timestamps)
    assert_one_track_each(result, 6)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("speed", "occluder_width"), [(270, 20), (270, 120), (800, 60), (120, 150)])
def test_an_object_that_passes_behind_an_occluder_is_one_track(seed, speed, occluder_width):
    rng = np.random.default_rng(seed)
    get_boxes, distance = make_belt(rng, 3, 80, (0.5, 2))
    timestamps = np.arange(0, distance / speed, 1 / 20)
    result = run_tracker(rng, lambda time: get_boxes(speed * time), timestamps, occluder=(280, 280 + occluder_width))
    assert_one_track_each(result, 3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_crowded_belt_that_is_already_moving_is_tracked_from_the_first_frame(seed):
    rng = np.random.default_rng(seed)
    get_boxes, _ = make_belt(rng, 96, 24, (0.2, 1), lane_count=8)
    timestamps = np.arange(10) / 30
    track_counts, purity = run_tracker(rng, lambda time: get_boxes(550 + 750 * time), timestamps)
    assert len(track_counts) >= 90
    assert (max(track_counts.values()), purity > 0.97) == (1, True)


@pytest.mark.parametrize("seed", SEEDS)
def test_objects_that_cross_keep_their_tracks(seed):
    def get_boxes(time):
        return np.array([[50 + 200 * time, 150, 60, 60], [550 - 200 * time, 160, 60, 60]])

    assert_one_track_each(run_tracker(np.random.default_rng(seed), get_boxes, np.arange(75) / 30), 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_object_that_enters_where_another_left_is_a_new_track(seed):
    def get_boxes(time):
        return np.array([[400 + 240 * time, 150, 70, 70], [640 - 240 * (time - 1.05), 150, 70, 70]])

    assert_one_track_each(run_tracker(np.random.default_rng(seed), get_boxes, np.arange(60) / 30), 2)


@pytest.mark.parametrize("belt_speed", [0, 8])
def test_boxes_that_jump_between_extents_of_their_objects_split_under_2_percent_of_the_tracks(belt_speed):
    rng, tracker, track_ids = np.random.default_rng(0), Tracker(MIN_OBJECTNESS), set()
    origins = np.array([(40 + 64 * column, 40 + 64 * row) for row in range(20) for column in range(10)])
    extents = np.array([(3, 11, 37, 34), (9, 1, 28, 30), (3, 14, 42, 30), (2, 8, 25, 30)], float)  # of a leafy twig
    extent_indices = np.zeros(len(origins), int)
    for frame_index in range(60):
        does_jump = (rng.random(len(origins)) < 0.3) & (frame_index > 3)
        extent_indices[does_jump] = rng.integers(len(extents), size=does_jump.sum())
        boxes = extents[extent_indices]
        boxes[:, :2] += origins + np.array([20 * np.sin(frame_index / 10) + belt_speed * frame_index, 0])
        for track in tracker.update_tracks(boxes, np.full(len(boxes), 0.75), frame_index / 30, (1400, 1400)):
            if track.state is TrackState.CONFIRMED:
                track_ids.add(track.id)
    assert len(origins) <= len(track_ids) < 1.02 * len(origins)


def test_a_track_goes_from_tentative_to_confirmed_to_lost_and_times_out():
    tracker, box = Tracker(MIN_OBJECTNESS, max_lost_seconds=0.35), [[100, 100, 50, 50]]
    frames = [(box, [0.15])] * 2 + [(box, [0.9])] * 3 + [(box, [0.3])] * 9 + [([], [])] * 4
    states = [
        [track.state.value for track in tracker.update_tracks(*frame, index / 10, (640, 360))]
        for index, frame in enumerate(frames)
    ]
    assert states == [[]] * 2 + [["tentative"]] * 2 + [["confirmed"]] * 10 + [["lost"]] * 3 + [[]]


def test_a_track_ends_as_soon_as_it_is_outside_the_frame():
    tracker, last_index = Tracker(MIN_OBJECTNESS), None
    for index in range(40):
        box = clip_box(np.array([450 + 10 * index, 100, 50, 50]))
        proposals = ([box], [0.9]) if box[2] > 15 else ([], [])
        last_index = index if tracker.update_tracks(*proposals, index / 30, (640, 360)) else last_index
    assert 18 <= last_index <= 20


def test_skipped_frames_do_not_time_out_a_static_track():
    rng, tracker, track_ids = np.random.default_rng(0), Tracker(MIN_OBJECTNESS), set()
    for hour in range(10):
        tracker.skip_frame(3600 * hour)
        for index in range(1, 12):
            boxes = [] if hour and index < 5 else [np.array([100, 100, 50, 50]) + rng.normal(0, 1, 4)]
            tracks = tracker.update_tracks(boxes, [0.9] * len(boxes), 3600 * hour + index / 30, (640, 360))
            track_ids |= {track.id for track in tracks}
    assert track_ids == {1}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_input_gives_finite_tracks_and_uses_no_proposal_twice(seed):
    rng, tracker, timestamp = np.random.default_rng(seed), Tracker(MIN_OBJECTNESS), 0.0
    for _ in range(100):
        box_count, timestamp = rng.integers(12), timestamp + rng.choice([0, 0.03, 0.03, -1, 1000])
        boxes = np.hstack([rng.uniform(-50, 600, (box_count, 2)), 10 ** rng.uniform(-1, 3, (box_count, 2))])
        with np.errstate(all="raise", under="ignore"):
            tracks = tracker.update_tracks(boxes, rng.random(box_count), timestamp, (640, 360))
        indices = [track.proposal_index for track in tracks if track.proposal_index is not None]
        assert len(indices) == len(set(indices))
        assert all(np.isfinite(track.velocity).all() for track in tracks)
