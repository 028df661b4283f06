import cv2
import numpy as np
import pytest
from media import make_background_frame, make_hand_frame, read_frames, write_video

from edgefsl import Box, ModelError, Zone
from edgefsl.cli.preview import render_window
from edgefsl.detection.boxes import compute_ious
from edgefsl.detection.proposals import Proposals
from edgefsl.enrollment.box_refinement import extend_to_silhouettes
from edgefsl.enrollment.contact_sheet import render_contact_sheet
from edgefsl.enrollment.gallery_check import check_gallery
from edgefsl.enrollment.guided import EnrollmentPrompt, enroll_from_source
from edgefsl.enrollment.object_location import ObjectLocator
from edgefsl.enrollment.whole_objects import merge_parts
from edgefsl.imaging.drawing import GREEN
from edgefsl.imaging.video_source import VideoSource
from edgefsl.recognizer.shot_loader import CroppedImage

WIDTH, HEIGHT, SIDE, TOP = 320, 180, 50, 65
SPRITES = {
    "cross": (cv2.MARKER_CROSS, (30, 30, 220)),
    "square": (cv2.MARKER_SQUARE, (220, 90, 20)),
    "star": (cv2.MARKER_STAR, (40, 200, 40)),
}


def draw_frame(**lefts):
    """Draw each named sprite on a gray scene, with its left edge at the given x."""
    frame = np.tile(np.linspace(90, 170, HEIGHT).astype(np.uint8)[:, None, None], (1, WIDTH, 3))
    for name, left in lefts.items():
        marker, color = SPRITES[name]
        cv2.drawMarker(frame, (round(left) + SIDE // 2, TOP + SIDE // 2), color, marker, SIDE - 8, 7)
    return frame


def propose_colored_regions(frame, input_size=None):
    """Exact proposals, so that these tests do not depend on the weights of the proposal network."""
    _, _, statistics, _ = cv2.connectedComponentsWithStats((np.ptp(frame, axis=2) > 80).astype(np.uint8))
    boxes = statistics[1:, :4][statistics[1:, 4] > 40].astype(np.float32)
    return Proposals(boxes, np.full(len(boxes), 0.8, np.float32))


def locate_lefts(model, frames, backgrounds=(), fps=30):
    locator = ObjectLocator(propose_colored_regions, model, backgrounds)
    views = locator.locate_in_take(frames, np.arange(len(frames)) / fps)
    return [view.box.x * WIDTH if view else np.nan for view in views]


def enroll_frames(recognizer, name, frames, path):
    with VideoSource(write_video(path, frames)) as source:
        return enroll_from_source(recognizer, name, source, shot_count=4)[0]


@pytest.mark.parametrize("backgrounds", [[], [draw_frame()], [np.zeros((50, 50, 3), np.uint8)]])
def test_the_object_stays_the_same_when_a_neighbor_comes_nearer_to_the_middle(fast_model, backgrounds):
    lefts = np.linspace(190, 60, 10)
    frames = [draw_frame(cross=left, square=left + 90) for left in lefts]
    np.testing.assert_allclose(locate_lefts(fast_model, frames, backgrounds), lefts, atol=2)


@pytest.mark.parametrize("background_left", [135, 20])
def test_an_object_of_the_background_is_passed_over_even_if_it_has_moved(fast_model, background_left):
    frames = [draw_frame(star=135, cross=230)] * 4
    np.testing.assert_allclose(locate_lefts(fast_model, frames), 135, atol=2)
    np.testing.assert_allclose(locate_lefts(fast_model, frames, [draw_frame(star=background_left)]), 230, atol=2)


def test_a_take_with_nothing_new_has_no_boxes(fast_model):
    assert np.isnan(locate_lefts(fast_model, [draw_frame(star=135)] * 3, [draw_frame(star=135)])).all()


def test_the_object_is_found_again_after_gaps_between_sparse_frames(fast_model):
    lefts = [135, 60, np.nan, np.nan, np.nan, 190, 100]
    frames = [draw_frame(square=265) if np.isnan(left) else draw_frame(cross=left, square=265) for left in lefts]
    np.testing.assert_allclose(locate_lefts(fast_model, frames, fps=0.5), lefts, atol=2)


@pytest.mark.parametrize(("gap", "expected_widths"), [(0, [100]), (30, [35, 35, 104])])
def test_only_parts_that_touch_are_merged_under_a_coarse_proposal(gap, expected_widths):
    width = (100 - gap) / 2
    fine = Proposals(np.array([[0, 0, width, 50], [100 - width, 0, width, 50]]), np.array([0.8, 0.7]))
    merged = merge_parts(fine, Proposals(np.array([[0.0, 0, 104, 52]]), np.array([0.5])))
    assert merged.boxes[:, 2].tolist() == expected_widths


def test_a_partial_box_is_extended_over_its_silhouette_but_not_over_a_neighbor():
    alone, with_neighbor = np.zeros((2, 100, 100), bool)
    alone[20:80, 40:60] = with_neighbor[20:80, 40:80] = True
    whole, part = np.array([0.4, 0.2, 0.2, 0.6]), np.array([0.4, 0.5, 0.2, 0.3])
    boxes = extend_to_silhouettes([alone, alone, with_neighbor], {0: whole, 1: part, 2: whole})
    np.testing.assert_allclose(list(boxes.values()), [whole] * 3)
    np.testing.assert_allclose(extend_to_silhouettes([alone], {0: part})[0], part)


@pytest.mark.parametrize("has_background", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_hand_held_object_gets_a_box_that_is_whole_and_has_no_arm(recognizer, test_data, has_background):
    frames = read_frames(test_data / "video/cup.mp4")[::8]
    backgrounds = [make_background_frame(frames[0]), *map(make_hand_frame, frames[::10])] if has_background else []
    locator = ObjectLocator(recognizer.propose_objects, recognizer.model, backgrounds)
    ious = []
    for frame, view in zip(frames, locator.locate_in_take(frames, 0.3 * np.arange(len(frames))), strict=True):
        black_pixels = cv2.morphologyEx((frame.max(axis=2) < 30).astype(np.uint8), cv2.MORPH_OPEN, np.ones((9, 9)))
        if view:
            boxes = np.array([tuple(view.box.scale_axes(640, 480)), cv2.boundingRect(black_pixels)])
            ious.append(compute_ious(boxes[:1], boxes[1:]).item())
    assert len(ious) > 0.75 * len(frames)
    assert np.mean(np.array(ious) > 0.5) > 0.8


def test_frames_after_the_object_has_left_are_not_enrolled(recognizer, tmp_path, monkeypatch):
    monkeypatch.setattr(recognizer, "propose_objects", propose_colored_regions)
    frames = [draw_frame(cross=left) for left in np.linspace(200, -30, 14)] + [draw_frame(square=265)] * 8
    assert enroll_frames(recognizer, "cross", frames, tmp_path / "take.avi").verdict == "partly-empty"
    for shot in recognizer.gallery.list_shots("cross"):
        left = np.linspace(200, -30, 14)[int(shot.origin.split()[-1])]
        np.testing.assert_allclose(tuple(shot.box.scale_axes(WIDTH, HEIGHT))[:3], (left, TOP, SIDE), atol=12)


def test_enrollment_works_without_the_proposal_network(recognizer, tmp_path, monkeypatch):
    def raise_offline(*_):
        raise ModelError("the model 'detector' is not on this machine")

    monkeypatch.setattr(recognizer, "propose_objects", raise_offline)
    enroll_frames(recognizer, "cross", [draw_frame(cross=left) for left in range(60, 180, 20)], tmp_path / "take.avi")
    assert [shot.box for shot in recognizer.gallery.list_shots("cross")] == [None] * 4


def test_the_verdict_is_on_the_object_rather_than_the_frame(recognizer):
    def enroll_box(name, box_left, neighbor_lefts):
        box = Box(box_left / WIDTH, TOP / HEIGHT, SIDE / WIDTH, SIDE / HEIGHT)
        frames = [draw_frame(cross=20, square=250, star=left) for left in neighbor_lefts]
        return recognizer.enroll(name, [CroppedImage(frame, "frame", box=box) for frame in frames])

    assert enroll_box("cross", 20, [80, 130, 190]).distinct_views == 1
    assert enroll_box("square", 250, [81, 131, 189]).verdict == "few-views"
    report = enroll_box("copy", 20, [82, 132, 188])
    assert (report.verdict, report.looks_like) == ("looks-like", "cross")
    assert [check.distinct_views for check in check_gallery(recognizer)] == [1, 1, 1]


def test_the_contact_sheet_and_the_preview_show_the_box(recognizer):
    frame, box = draw_frame(), Box(0.5, 0.5, 0.25, 0.25)
    recognizer.enroll("gray", [CroppedImage(frame, "frame", box=box)])
    sheet = np.asarray(render_contact_sheet(recognizer.gallery, check_gallery(recognizer))).astype(int)
    assert np.ptp(np.nonzero(sheet[..., 1] - sheet[..., 0] > 150)[1]) == pytest.approx(96 / 4, abs=1)
    window = render_window(EnrollmentPrompt(frame, Zone("right", 160, 0, 160, 180), "Hold"), box)
    columns = np.nonzero((window == GREEN).all(axis=2))[1] * WIDTH / window.shape[1]
    np.testing.assert_allclose((columns.min(), columns.max()), (240, 280), atol=3)


# The boxes are model-labeled, in the 640x360 frame at `start` + 0.4 seconds.
@pytest.mark.parametrize(
    ("start", "has_background", "expected_box"),
    [
        (5.3, True, (325, 158, 115, 115)),
        (6.5, False, (225, 185, 125, 95)),
    ],
    ids=["artichoke", "pepper"],
)
def test_a_short_take_on_a_conveyor_gives_boxes_of_the_middle_item(
    recognizer, test_data, start, has_background, expected_box
):
    if has_background:
        with VideoSource(test_data / "video/conveyor.mp4") as source:
            enroll_from_source(recognizer, None, source, seconds=0.1, shot_count=1)
    with VideoSource(test_data / "video/conveyor.mp4", start_time=start) as source:
        enroll_from_source(recognizer, "item", source, seconds=0.8, shot_count=6)
    shots = recognizer.gallery.list_shots("item")
    offsets = np.array([int(shot.origin.split()[-1]) - round(30 * start) for shot in shots])
    assert (len(shots), offsets.min() >= 0, offsets.max() < 24, np.ptp(offsets) > 12) == (6, True, True, True)
    boxes = np.array([tuple(shot.box.scale_axes(640, 360)) for shot in shots])
    boxes[:, 0] += 10.5 * (offsets - 12)  # the belt moves 10.5 pixels a frame
    assert compute_ious(boxes, np.array([expected_box], float)).min() > 0.5
