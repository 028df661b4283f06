"""Detection metrics, against values worked out by hand."""

import random
from dataclasses import replace

import pytest

from edgefsl import Box, Detection
from edgefsl.evaluation.detection import (
    SceneDetections,
    compute_average_precision,
    compute_detection_metrics,
    drop_ignored_detections,
)


def create_box(index):
    """Boxes of different indices do not overlap."""
    return Box(100 * index, 0, 10, 10)


def create_detection(index, name, score, is_labeled=True):
    return Detection(create_box(index), name if is_labeled else None, name, score)


def create_scene(names, *detections):
    objects = [(name, create_box(index)) for index, name in enumerate(names.split())]
    return SceneDetections(objects, [create_detection(*arguments) for arguments in detections])


@pytest.mark.parametrize(
    ("outcomes", "box_count", "expected"),
    [
        ("TT", 2, 100),
        ("TF", 1, 100),
        ("FT", 1, 50),
        ("T", 4, 25),
        ("TFFTT", 4, 100 * (1 + 3 / 5 + 3 / 5) / 4),  # the precision 2/4 is interpolated to the later 3/5
        ("", 3, 0),
        ("F", 0, None),
    ],
)
def test_average_precision_is_the_interpolated_area(outcomes, box_count, expected):
    ranked = [(1 - index / 10, outcome == "T") for index, outcome in enumerate(outcomes)]
    assert compute_average_precision(ranked[::-1], box_count) == pytest.approx(expected)


def test_a_false_positive_ranks_first_among_equal_scores():
    assert compute_average_precision([(0.5, True), (0.5, False)], 1) == 50


def test_every_metric_of_a_worked_example():
    scenes = [
        create_scene("nut nut bolt", (0, "nut", 0.9), (0, "nut", 0.8), (1, "nut", 0.3, False), (2, "bolt", 0.7)),
        create_scene("bolt bolt mug", (0, "nut", 0.6), (2, "bolt", 0.95)),
        create_scene("nut mug", (0, "nut", 0.5), (1, "nut", 0.1, False)),
        create_scene(""),
    ]
    metrics = compute_detection_metrics(scenes, {"nut", "bolt", "absent"})
    bolt, mug, nut = metrics.classes
    # By score, nut is T F F T T F of 3 boxes, and bolt is F T of 3.
    assert (nut.ap50, bolt.ap50) == pytest.approx((100 * (1 + 3 / 5 + 3 / 5) / 3, 100 / 6))
    assert (nut.boxes, nut.labeled, nut.correct, nut.unknown, nut.missed, nut.confused_with) == (3, 4, 2, 1, 0, {})
    assert (nut.precision, nut.recall, nut.exact_counts) == pytest.approx((50, 200 / 3, 200 / 3))
    assert (bolt.labeled, bolt.correct, bolt.unknown, bolt.missed, bolt.confused_with) == (2, 1, 0, 1, {"nut": 1})
    assert (bolt.precision, bolt.recall, bolt.exact_counts) == pytest.approx((50, 100 / 3, 50))
    assert (mug.enrolled, mug.boxes, mug.unknown, mug.confused_with) == (False, 2, 1, {"bolt": 1})
    assert (mug.ap50, mug.precision, mug.recall, mug.exact_counts) == (None, None, None, None)
    assert (metrics.scenes, metrics.boxes) == (4, 6)
    assert (metrics.ap50, metrics.precision, metrics.recall, metrics.exact_counts) == pytest.approx((45, 50, 50, 75))


@pytest.mark.parametrize(("width", "recall"), [(20, 100), (20.01, 0)])
def test_a_detection_is_correct_from_an_iou_of_one_half(width, recall):
    scene = SceneDetections([("nut", Box(0, 0, 10, 10))], [Detection(Box(0, 0, width, 10), "nut", "nut", 1)])
    assert compute_detection_metrics([scene], {"nut"}).recall == recall


def test_a_wrong_duplicate_does_not_take_the_box_of_a_correct_label():
    metrics = compute_detection_metrics([create_scene("nut", (0, "bolt", 0.9), (0, "nut", 0.5))], {"nut", "bolt"})
    bolt, nut = metrics.classes
    assert (nut.correct, nut.confused_with, bolt.precision, bolt.ap50, metrics.ap50) == (1, {}, 0, None, 100)


def test_an_ignored_box_drops_only_the_detections_inside_it_that_match_no_object():
    scene = create_scene("nut", (0, "nut", 0.9), (1, "nut", 0.8), (2, "nut", 0.7))
    kept = drop_ignored_detections(scene, [Box(0, 0, 204, 10)]).detections  # covers 40% of the last one
    assert [detection.score for detection in kept] == [0.9, 0.7]


def test_a_rate_without_samples_is_none():
    metrics = compute_detection_metrics([create_scene("", (0, "nut", 0.1, False))], {"nut"})
    assert (metrics.ap50, metrics.precision, metrics.recall, metrics.exact_counts) == (None, None, None, 100)
    assert metrics.classes == []


@pytest.mark.parametrize("seed", range(10))
def test_each_box_has_one_outcome_and_the_input_order_is_irrelevant(seed):
    rng = random.Random(seed)

    def sample_box():
        return Box(rng.uniform(0, 8), rng.uniform(0, 8), rng.uniform(10, 14), rng.uniform(10, 14))

    def sample_detection():
        name = rng.choice("ab")
        return Detection(sample_box(), rng.choice([name, None]), name, rng.random())

    scenes = [
        SceneDetections(
            [(rng.choice("abc"), sample_box()) for _ in range(rng.randrange(6))],
            [sample_detection() for _ in range(rng.randrange(6))],
        )
        for _ in range(8)
    ]
    metrics = compute_detection_metrics(scenes, set("ab"))
    for row in metrics.classes:
        assert row.boxes == sum(name == row.name for scene in scenes for name, _ in scene.objects)
        assert row.missed >= 0 and row.correct <= row.labeled
        assert row.correct + sum(row.confused_with.values()) + row.unknown + row.missed == row.boxes
    reordered = [replace(scene, objects=scene.objects[::-1], detections=scene.detections[::-1]) for scene in scenes]
    assert compute_detection_metrics(reordered[::-1], set("ab")) == metrics
