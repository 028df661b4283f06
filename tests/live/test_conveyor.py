"""Counting with the real detector and default settings, on real and rendered belts."""

import pytest
from live.belts import count_objects, enroll_belt, load_conveyor, render_belt, score_labels

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("omitted", [(), ("lemon", "broccoli")], ids=["all enrolled", "two not enrolled"])
def test_the_conveyor_gives_eighteen_objects_and_no_wrong_label(test_data, cli, recognizer, omitted):
    belt = load_conveyor(test_data)
    enroll_belt(belt, recognizer.gallery.path, omitted)
    records = cli("run", "--source", belt.video, "--detect", "--json").records
    left = [record for record in records if record.get("state") == "left" and record["frame"] > belt.first_frame]
    expected_labels = [None if label in omitted else label for label in belt.labels]
    for labels in ([record["label"] for record in left], [e.label for e in count_objects(recognizer, belt, 3)]):
        assert len(labels) == 18
        assert all(label in (expected, None) for label, expected in zip(labels, expected_labels, strict=True))
        assert score_labels(labels, expected_labels)[0] >= 17


@pytest.mark.parametrize(
    "options",
    [{"seed": 1}, {"seed": 2, "lane_count": 3, "is_vertical": True, "speed": 16}, {"seed": 4, "bar_width": 40}],
    ids=["one lane", "three lanes", "occluded"],
)
def test_shadows_seams_and_light_add_no_object_to_a_rendered_belt(test_data, recognizer, tmp_path, options):
    belt = render_belt(tmp_path / "belt.avi", test_data, **options)
    enroll_belt(belt, recognizer.gallery.path)
    labels = [event.label for event in count_objects(recognizer, belt)]
    right_count, wrong_count = score_labels(labels, belt.labels)
    assert (len(labels), right_count >= 11, wrong_count) == (12, True, 0)
