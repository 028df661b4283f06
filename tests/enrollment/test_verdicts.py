import logging

import cv2
import numpy as np
import pytest
from media import find_field_images, make_background_frame, read_frames, write_video

from edgefsl.enrollment.guided import enroll_from_source
from edgefsl.imaging.video_source import VideoSource


@pytest.fixture(scope="module")
def clip_frames(synthetic_clips):
    return {name: read_frames(path) for name, path in synthetic_clips.items()}


@pytest.fixture
def enroll_take(recognizer, tmp_path):
    """Return a function that enrolls `frames` as a video, and returns the report and the indices of the shots."""

    def enroll_frames(frames, fps=15, name="object"):
        with VideoSource(write_video(tmp_path / "take.avi", frames, fps)) as source:
            (report,) = enroll_from_source(recognizer, name, source, shot_count=6)
        return report, [int(shot.origin.split()[-1]) for shot in recognizer.gallery.read_snapshot().classes[name]]

    return enroll_frames


def test_good_requires_another_class_or_background(recognizer, synthetic_frames):
    assert recognizer.enroll("gear", synthetic_frames["gear"][::2]).verdict == "unverified"
    assert recognizer.enroll_background(synthetic_frames["table"][:1]).verdict == "good"
    assert recognizer.enroll("gear", synthetic_frames["gear"][1:2]).verdict == "good"
    recognizer.delete("gear")
    reports = recognizer.enroll_many({name: synthetic_frames[name][::2] for name in ("gear", "board")})
    assert [report.verdict for report in reports] == ["good", "good"]


def test_a_first_class_that_accepts_other_objects_is_not_good(recognizer, test_data):
    name, shots = list(find_field_images(test_data, "hands", "teach").items())[2]
    report = recognizer.enroll(name, shots[:5])
    unknown = [paths[0] for other, paths in find_field_images(test_data, "hands", "test").items() if other != name]
    assert np.mean([recognizer.match(path).label == name for path in unknown]) > 0.3
    assert report.verdict == "unverified"
    assert "rejects other objects" in report.advice


@pytest.mark.parametrize("contrast_name", ["unrelated", None])
def test_an_unrelated_class_or_background_does_not_verify_a_class(recognizer, test_data, contrast_name):
    recognizer.enroll_many({contrast_name: find_field_images(test_data, "grocery", "teach")["Anjou"][:5]})
    name, shots = list(find_field_images(test_data, "hands", "teach").items())[2]
    assert recognizer.enroll(name, shots[:5]).verdict == "unverified"


def test_a_class_that_partly_resembles_another_overlaps(enrolled_recognizer, synthetic_frames):
    report = enrolled_recognizer.enroll("part", synthetic_frames["gear"][1:4:2] + synthetic_frames["mug"][::3])
    assert (report.verdict, report.looks_like) == ("overlaps", "gear")
    assert "'gear'" in report.advice


def test_black_and_background_images_are_the_cause_of_their_verdict(recognizer, synthetic_frames):
    assert (
        recognizer.enroll("dark", [frame // 20 for frame in synthetic_frames["gear"][:3]]).verdict == "doubtful-shots"
    )
    recognizer.enroll_background(synthetic_frames["table"][:2])
    report = recognizer.enroll("board", synthetic_frames["board"][::3] + synthetic_frames["table"][2:5])
    assert report.verdict == "doubtful-shots"
    assert [warning.reason for warning in report.doubts] == ["looks like the background"] * 3


def test_a_short_take_with_enough_views_is_called_short(enroll_take, clip_frames):
    report, _ = enroll_take(clip_frames["gear"], fps=45)
    assert (report.verdict, report.distinct_views >= 3) == ("short-take", True)
    assert "too short" in report.advice
    assert enroll_take(clip_frames["board"][:1] * 45, name="static")[0].verdict == "few-views"


@pytest.mark.parametrize(("empty_count", "has_background"), [(45, False), (120, False), (45, True), (270, True)])
def test_empty_frames_are_dropped_and_reported(
    recognizer, enroll_take, clip_frames, caplog, empty_count, has_background
):
    caplog.set_level(logging.INFO, "edgefsl")
    if has_background:
        recognizer.enroll_background(clip_frames["table"][:2])
    report, indices = enroll_take((clip_frames["table"] * 6)[:empty_count] + clip_frames["gear"])
    assert (report.verdict, min(indices) >= empty_count) == ("partly-empty", True)
    assert "% of the take" in caplog.text
    assert [recognizer.match(clip_frames[name][9]).label for name in ("gear", "table")] == ["object", None]


def test_a_real_take_that_is_half_empty_does_not_label_the_empty_scene(recognizer, enroll_take, test_data):
    cup = read_frames(test_data / "video/cup.mp4")[::12]
    empty = [make_background_frame(frame) for frame in cup]
    report, indices = enroll_take(cup + empty, fps=5)
    assert (report.verdict, max(indices) < len(cup)) == ("partly-empty", True)
    assert {recognizer.match(frame).label for frame in empty} == {None}


def test_the_empty_scene_before_an_object_enters_gradually_is_dropped(recognizer, test_data):
    with VideoSource(test_data / "video/conveyor.mp4", start_time=3) as source:
        (report,) = enroll_from_source(recognizer, "artichoke", source, seconds=3.1, shot_count=6)
    indices = [int(shot.origin.split()[-1]) for shot in recognizer.gallery.read_snapshot().classes["artichoke"]]
    assert (report.verdict, min(indices) > 4.5 * source.fps) == ("partly-empty", True)


def test_a_take_of_two_scenes_is_mixed(enroll_take, clip_frames):
    assert enroll_take([~frame for frame in clip_frames["mug"]] + clip_frames["gear"])[0].verdict == "mixed-take"


@pytest.mark.parametrize("prefix", ["static", "blurred"])
def test_a_static_or_blurred_object_is_not_an_empty_scene(enroll_take, clip_frames, prefix):
    frames = clip_frames["gear"]
    first_half = frames[:1] * 45 if prefix == "static" else [cv2.GaussianBlur(frame, (0, 0), 4) for frame in frames]
    assert enroll_take(first_half + frames)[0].verdict == "unverified"
