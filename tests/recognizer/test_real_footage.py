"""Accuracy requirements, measured on real images and videos."""

import cv2
import numpy as np
import pytest
from media import find_field_images, make_background_frame, make_hand_frame, read_frames, write_video

from edgefsl import Recognizer
from edgefsl.enrollment.guided import enroll_from_source
from edgefsl.imaging.video_source import VideoSource


@pytest.fixture(scope="module")
def videos(test_data):
    return {name: read_frames(test_data / f"video/{name}.mp4") for name in ("cup", "box")}


def enroll_frames(recognizer, name, frames, tmp_path):
    with VideoSource(write_video(tmp_path / "enrollment.avi", frames)) as source:
        return enroll_from_source(recognizer, name, source)[0]


def measure_label_rate(recognizer, frames, label):
    return np.mean([recognizer.match(frame).label == label for frame in frames])


@pytest.fixture
def cup_and_box(recognizer, videos, tmp_path):
    expected_verdicts = {"cup": "unverified", "box": "good"}  # the first class has nothing to be contrasted with
    for name, frames in videos.items():
        assert enroll_frames(recognizer, name, frames[: len(frames) // 3], tmp_path).verdict == expected_verdicts[name]
    return recognizer


def test_enrolling_a_third_of_a_video_labels_the_rest(cup_and_box, videos, test_data):
    for name, frames in videos.items():
        labels = [cup_and_box.match(frame).label for frame in frames[len(frames) // 3 :]]
        assert labels.count(name) >= 0.9 * len(labels)
        assert set(labels) <= {name, None}
    for file_name in ("tree.avi", "bottles.mp4"):
        with VideoSource(test_data / "video" / file_name) as source:
            assert (
                measure_label_rate(cup_and_box, (frame.image for frame in source if frame.index % 3 == 0), None) >= 0.98
            )


@pytest.mark.parametrize(("name", "start"), [("cup", 0), ("cup", 110), ("box", 0), ("box", 120)])
def test_a_one_second_burst_has_too_few_views(recognizer, videos, tmp_path, name, start):
    report = enroll_frames(recognizer, name, videos[name][start : start + 30], tmp_path)
    assert report.verdict == ("few-views" if report.distinct_views < 3 else "short-take")


def test_the_empty_scene_and_bare_hand_stay_unknown_as_classes_are_added(cup_and_box, videos, test_data, tmp_path):
    cup, toys = videos["cup"], list(find_field_images(test_data, "toys", "teach").items())
    for inpaint in (make_background_frame, make_hand_frame):
        enroll_frames(cup_and_box, None, [inpaint(frame) for frame in cup[:72:4]], tmp_path)
    negative_clips = [[inpaint(frame) for frame in cup[72::5]] for inpaint in (make_background_frame, make_hand_frame)]
    for new_classes in ([], toys[:2], toys[2:18]):
        cup_and_box.enroll_many({name: paths[:5] for name, paths in new_classes})
        assert min(measure_label_rate(cup_and_box, frames, None) for frames in negative_clips) >= 0.95
        assert measure_label_rate(cup_and_box, cup[72::2], "cup") >= 0.8  # rules out rejecting every frame
    assert len(cup_and_box.classes()) == 20


def test_an_object_at_the_edge_of_the_frame_gets_its_label(cup_and_box, videos):
    def shift_to_left_edge(frame):
        left = np.flatnonzero((frame.max(axis=2) < 45).sum(axis=0) > 20)[0]
        return cv2.warpAffine(
            frame, np.float32([[1, 0, -left], [0, 1, 0]]), (640, 480), borderMode=cv2.BORDER_REPLICATE
        )

    assert measure_label_rate(cup_and_box, map(shift_to_left_edge, videos["cup"][:72:4]), "cup") >= 0.9


def measure_accept_rates(recognizer, queries_by_class, enrolled_names):
    """Return the true accept rate on enrolled classes and the false accept rate on the others, in percent."""
    predictions = [(name, recognizer.match(path).label) for name, paths in queries_by_class.items() for path in paths]
    true_accept_rate = np.mean([label == name for name, label in predictions if name in enrolled_names])
    return 100 * np.array(
        [
            true_accept_rate,
            np.mean([label in enrolled_names for name, label in predictions if name not in enrolled_names]),
        ]
    )


@pytest.mark.parametrize(("name", "class_count"), [("hands", 1), ("hands", 4), ("steel", 2)])
def test_an_unrelated_class_changes_the_accept_rates_by_at_most_5_points(recognizer, test_data, name, class_count):
    """The mean is over three galleries, because INT8 rounding alone moves one gallery's change by 2 points."""
    classes = [(class_name, paths[:5]) for class_name, paths in find_field_images(test_data, name, "teach").items()]
    queries_by_class = find_field_images(test_data, name, "test")
    unrelated_shots = next(iter(find_field_images(test_data, "grocery", "teach").values()))[:5]
    changes = []
    for start in range(0, 6, 2):
        shots_by_class = dict(classes[start : start + class_count])
        recognizer.enroll_many(shots_by_class)
        initial_rates = measure_accept_rates(recognizer, queries_by_class, shots_by_class)
        recognizer.enroll("unrelated", unrelated_shots)
        changes.append(np.abs(measure_accept_rates(recognizer, queries_by_class, shots_by_class) - initial_rates))
        for class_name in recognizer.classes():
            recognizer.delete(class_name)
    assert np.mean(changes, axis=0).max() <= 5, changes


def test_the_tolerance_sets_the_false_accept_rate(recognizer, test_data):
    shots_by_class = {
        name: paths[:5] for name, paths in list(find_field_images(test_data, "toys", "teach").items())[::3]
    }
    queries_by_class = {name: paths[::2] for name, paths in find_field_images(test_data, "toys", "test").items()}
    recognizer.enroll_many(shots_by_class)
    false_accept_rates = []
    for tolerance in (0.02, 0.15, 0.4):
        with Recognizer.open(recognizer.gallery.path, tolerance=tolerance) as overriding:
            false_accept_rates.append(measure_accept_rates(overriding, queries_by_class, shots_by_class)[1])
    assert false_accept_rates[0] < 8 < false_accept_rates[1] < 30 < false_accept_rates[2]
