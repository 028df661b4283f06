import random

import numpy as np
import pytest

from edgefsl import Match
from edgefsl.live.debounce import LabelDebouncer
from edgefsl.live.occlusion import make_edge_crops, select_unoccluded_match
from edgefsl.live.settings import DebounceSettings

CUP, BOX = ("cup", 0.99), ("box", 0.99)
OCCLUDED_CUP, UNRELATED, BACKGROUND = ("cup", 0.15), ("cup", 0.02), ("cup", 0.0)


def make_match(nearest, score):
    return Match(nearest if score >= 0.85 else None, nearest, score, 0.85)


def simulate_changes(*segments, fps=30, is_moving=True, **settings):
    """Each segment is ((nearest, score), seconds). Return each new label with its time in seconds."""
    debouncer, changes = LabelDebouncer(DebounceSettings(**settings)), []
    matches = [make_match(*result) for result, seconds in segments for _ in range(round(seconds * fps))]
    for index, match in enumerate(matches):
        if debouncer.add_match(match, 1 / fps, is_moving):
            assert debouncer.label in (None, match.label)
            changes.append((debouncer.label, (index + 1) / fps))
    return changes


def simulate_labels(*segments, **options):
    return [label for label, _ in simulate_changes(*segments, **options)]


@pytest.mark.parametrize("fps", [12, 30, 120])
def test_delays_are_in_seconds_at_any_frame_rate(fps):
    expected = [(label, pytest.approx(time, abs=0.1)) for label, time in (("cup", 0.25), ("box", 2.25), (None, 5))]
    assert simulate_changes((CUP, 2), (BOX, 2), (UNRELATED, 2), fps=fps) == expected


def test_a_slow_camera_needs_three_frames():
    assert simulate_changes((CUP, 3), (BOX, 2), (CUP, 3), (UNRELATED, 3), fps=1) == [("cup", 3), (None, 11)]


def test_the_first_label_is_reported_even_if_unknown():
    assert simulate_changes((UNRELATED, 5)) == [(None, pytest.approx(0.25, abs=0.05))]


def test_glitches_do_not_change_the_label():
    assert simulate_labels(*[(CUP, 1), (BOX, 0.2), (CUP, 1), (UNRELATED, 0.8)] * 10) == ["cup"]


@pytest.mark.parametrize("seed", range(5))
def test_a_score_near_the_threshold_does_not_flap(seed):
    rng = random.Random(seed)
    segments = [(("cup", rng.uniform(0.8, 0.9)), 1 / 30) for _ in range(3000)]
    assert simulate_labels((CUP, 1), *segments, is_moving=False) == ["cup"]


def test_occasional_false_accepts_do_not_keep_a_label():
    assert simulate_labels((CUP, 1), *[(UNRELATED, 0.3), (CUP, 1 / 30)] * 30) == ["cup", None]


def test_a_possible_occlusion_extends_the_timeout_by_half():
    assert simulate_labels((CUP, 1), (OCCLUDED_CUP, 1.4), (CUP, 1)) == ["cup"]
    assert simulate_changes((CUP, 1), (OCCLUDED_CUP, 9))[1] == (None, pytest.approx(2.5, abs=0.1))
    assert simulate_labels((CUP, 1), (BOX, 1), (OCCLUDED_CUP, 1.4), (CUP, 1)) == ["cup", "box", "cup"]


def test_edge_crops_alone_keep_a_label_for_three_times_the_timeout():
    debouncer = LabelDebouncer(DebounceSettings())
    debouncer.set_label("cup")
    changes = [debouncer.add_match(make_match(*CUP), 1 / 32, is_moving=True, is_edge_crop=True) for _ in range(96)]
    assert (changes.index(True), debouncer.label) == (95, None)


@pytest.mark.parametrize(
    ("result", "options"),
    [
        (UNRELATED, {}),
        (BACKGROUND, {}),
        (("box", 0.15), {}),
        (OCCLUDED_CUP, {"is_moving": False}),
        (OCCLUDED_CUP, {"allow_for_hands": False}),
    ],
)
def test_nothing_else_extends_the_timeout(result, options):
    assert simulate_changes((CUP, 1), (result, 3), **options)[1] == (None, pytest.approx(2, abs=0.1))


@pytest.mark.parametrize("seed", range(20))
def test_a_score_below_the_threshold_never_sets_or_keeps_a_label(seed):
    rng = random.Random(seed)
    segments = [((rng.choice(["cup", "box"]), rng.uniform(0, 0.84)), rng.uniform(0.1, 1)) for _ in range(40)]
    *first_changes, (last_label, last_time) = simulate_changes((CUP, 1), (BOX, 1), *segments)
    assert [label for label, _ in first_changes] == ["cup", "box"]
    assert last_label is None
    assert last_time <= 2 + 1.5 + 1 / 30


def test_without_delays_every_frame_sets_the_label():
    segments = [(result, 1 / 30) for result in (CUP, UNRELATED, BOX, CUP, BOX, OCCLUDED_CUP)]
    assert simulate_labels(*segments, name_after=0, unknown_after=0) == ["cup", None, "box", "cup", "box", None]


@pytest.mark.parametrize(
    ("zone_score", "crop_result", "expected_label"),
    [(0.3, ("cup", 0.96), "cup"), (0.3, ("cup", 0.9), None), (0.8, ("cup", 0.93), None), (0.3, BOX, None)],
)
def test_an_edge_crop_needs_a_high_score_and_a_large_gain(zone_score, crop_result, expected_label):
    match = select_unoccluded_match(make_match("cup", zone_score), [make_match(*UNRELATED), make_match(*crop_result)])
    assert (match.label, match.score) == (expected_label, crop_result[1] if expected_label else zone_score)


def test_edge_crops_are_never_empty():
    assert [crop.shape for crop in make_edge_crops(np.zeros((8, 1)))] == [(6, 1), (6, 1), (8, 1), (8, 1)]
