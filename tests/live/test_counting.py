"""Object events and counts, with a detector whose results are exact. test_conveyor.py uses the real one."""

from collections import Counter

import numpy as np
import pytest
from live.color_detector import ColorDetector, ColorModel, draw_belt, draw_frame, enroll_colors
from live.helpers import store_zones, wait_until
from media import read_frames, write_video

from edgefsl import Box, ObjectEvent, Pipeline, Zone
from edgefsl.detection.proposals import Proposals
from edgefsl.imaging.drawing import get_label_color
from edgefsl.imaging.source_spec import get_source_id

pytestmark = pytest.mark.usefixtures("color_detector")

RED_SQUARE, EMPTY_FRAME = draw_frame(("red", 100, 70)), draw_frame()


def summarize_events(events, *keys):
    return [tuple(getattr(event, key) for key in keys) for event in events if isinstance(event, ObjectEvent)]


def run_frames(recognizer, frames, **options):
    pipeline = Pipeline(recognizer, detect=True, **options)
    return pipeline, list(pipeline.iterate_events(frames))


class FrameFeeder:
    """Gives frames to a pipeline at 30 per second, and returns the (state, label, reason) of their events."""

    def __init__(self, recognizer):
        self.pipeline, self._frame_count = Pipeline(recognizer, detect=True), 0

    def __call__(self, image, frame_count):
        events = []
        for _ in range(frame_count):
            self._frame_count += 1
            events += self.pipeline.process_frame(image, self._frame_count / 30)
        return summarize_events(events, "state", "label", "reason")


@pytest.mark.parametrize("speed", [4, 12, 35])
def test_each_object_appears_once_and_leaves_once(recognizer, speed):
    pipeline, events = run_frames(recognizer, draw_belt(["red", "red", "blue", "gray", "green"], speed))
    appeared, left = ([event for event in events if event.state == state] for state in ("appeared", "left"))
    assert [event.label for event in left] == [event.label for event in appeared] == ["red", "red", None, "green"]
    assert [event.track for event in left] == [event.track for event in appeared] == sorted({e.track for e in left})
    assert all(event.reason == "gone" and event.box.x > 250 for event in left)
    assert pipeline.counts[None].total == {"green": 1, "red": 2, None: 1}


@pytest.mark.parametrize("seed", range(4))
def test_events_pair_up_and_agree_with_the_counts_on_any_video(recognizer, seed):
    rng = np.random.default_rng(seed)
    zones = [Zone("a", 0, 0, 200, 180), Zone("b", 120, 40, 10, 100)]
    pipeline, present = Pipeline(recognizer, detect=True, zones=zones, left_after=0.3), set()
    positions, velocities, left_count = rng.uniform(0, 180, (5, 2)), rng.normal(0, 5, (5, 2)), 0
    colors = rng.choice(["red", "green", "blue", "gray"], 5)
    for index in range(121):
        positions = (positions + velocities) % (320, 180)
        image = draw_frame(*((color, *position) for color, position in zip(colors, positions, strict=True)))
        for event in pipeline.process_frame(image, index / 30) if index < 120 else pipeline.end_video():
            assert ((event.zone, event.track) in present) == (event.state == "left")
            present ^= {(event.zone, event.track)}
            left_count += event.state == "left"
        assert sum(sum(counts.current.values()) for counts in pipeline.counts.values()) == len(present)
        assert sum(sum(counts.total.values()) for counts in pipeline.counts.values()) == left_count
    assert left_count and not present


@pytest.mark.parametrize(
    "hidden", [np.s_[:, :, 150:160], np.s_[:, :, 130:200], np.s_[15:25]], ids=["bar", "wall", "all"]
)
def test_an_occlusion_counts_no_object_twice(recognizer, hidden):
    frames = np.array(draw_belt(["red", "blue"], speed=6))
    frames[hidden] = 0
    events = run_frames(recognizer, frames)[1]
    assert summarize_events(events, "state", "label") == [
        (state, label) for state in ("appeared", "left") for label in ("red", None)
    ]


@pytest.mark.parametrize(("objectness", "expected_labels"), [(0.5, ["red"]), (0.9, ["red", None])])
def test_a_weak_unknown_box_that_touches_an_object_is_a_part_of_it(
    recognizer, monkeypatch, objectness, expected_labels
):
    def propose_boxes(detector, image):
        proposals = propose_by_color(detector, image)
        proposals.objectness[proposals.boxes[:, 2] < 25] = objectness
        return proposals

    propose_by_color = ColorDetector.propose_boxes
    monkeypatch.setattr(ColorDetector, "propose_boxes", propose_boxes)
    frames = [draw_frame(("red", x, 70), ("blue", x, 101, 20)) for x in range(20, 200, 8)]
    events = run_frames(recognizer, frames)[1]
    assert [event.label for event in events if event.state == "left"] == expected_labels


@pytest.mark.parametrize(("objectness", "expected_count"), [(0.6, 1), (0.9, 2)])
def test_a_weaker_box_of_the_same_class_that_lies_mostly_on_an_object_is_a_part_of_it(
    recognizer, monkeypatch, objectness, expected_count
):
    def propose_boxes(detector, image):
        boxes = propose_by_color(detector, image).boxes
        displaced_boxes = boxes[boxes[:, 0] > 80] + (12, 0, 0, 0)
        return Proposals(np.vstack([boxes, displaced_boxes]), np.array([0.9] + [objectness] * len(displaced_boxes)))

    propose_by_color = ColorDetector.propose_boxes
    monkeypatch.setattr(ColorDetector, "propose_boxes", propose_boxes)
    events = run_frames(recognizer, [draw_frame(("red", x, 70)) for x in range(20, 200, 8)])[1]
    assert [event.label for event in events if event.state == "left"] == ["red"] * expected_count


def draw_tray(x, contents):
    """Return a frame with a blue tray, and a square of each color in `contents` on it, away from its center."""
    return draw_frame(("blue", x, 30, 120), *((color, x + 8 + 70 * index, 38) for index, color in enumerate(contents)))


@pytest.fixture
def nested_proposals(monkeypatch):
    """Propose the blue region, and with less objectness each square on it."""

    def propose_boxes(detector, image):
        trays = propose_by_color(detector, image).boxes
        contents = propose_by_color(detector, image * np.uint8([0, 1, 1])).boxes
        return Proposals(np.vstack([trays, contents]), np.repeat([0.9, 0.7], [len(trays), len(contents)]))

    propose_by_color = ColorDetector.propose_boxes
    monkeypatch.setattr(ColorDetector, "propose_boxes", propose_boxes)


@pytest.mark.usefixtures("nested_proposals")
@pytest.mark.parametrize("speed", [0, 4, 12])
@pytest.mark.parametrize(
    ("contents", "expected_labels"), [(["red", "green"], {"red": 1, "green": 1}), (["gray", "gray"], {None: 1})]
)
def test_of_a_tray_and_its_contents_the_labeled_ones_are_counted(recognizer, speed, contents, expected_labels):
    frames = [draw_tray(x, contents) for x in (range(-120, 360, speed) if speed else [100] * 40)]
    assert (
        Counter(event.label for event in run_frames(recognizer, frames)[1] if event.state == "left") == expected_labels
    )


@pytest.mark.usefixtures("nested_proposals")
def test_an_object_that_is_put_on_a_counted_tray_is_counted_too(recognizer):
    feed_frames = FrameFeeder(recognizer)
    assert feed_frames(draw_tray(100, []), 60) == [("appeared", None, "seen")]
    assert feed_frames(draw_tray(100, ["red"]), 60) == [("appeared", "red", "seen")]


@pytest.mark.usefixtures("nested_proposals")
def test_a_labeled_object_hides_its_parts_at_no_cost(recognizer, color_detector):
    enroll_colors(recognizer, {"box": "blue"})
    assert FrameFeeder(recognizer)(draw_tray(100, ["red"]), 40) == [("appeared", "box", "seen")]
    assert sum(color_detector.crop_counts) == 3


def test_a_flicker_is_no_object(recognizer):
    assert run_frames(recognizer, ([draw_frame(("blue", 100, 70))] * 4 + [EMPTY_FRAME] * 70) * 2)[1] == []


def test_each_zone_counts_the_objects_that_cross_it_even_between_two_frames(recognizer):
    zones = [Zone("line", 61, 0, 2, 180), Zone("wide", 100, 0, 100, 180), Zone("above", 0, 0, 320, 40)]
    pipeline, events = run_frames(recognizer, draw_belt(["red", "green"], speed=20), zones=zones)
    assert {name: sum(counts.total.values()) for name, counts in pipeline.counts.items()} == {
        "line": 2,
        "wide": 2,
        "above": 0,
    }
    assert {event.reason for event in events if event.state == "left"} == {"zone"}


def test_jitter_on_the_border_of_a_zone_counts_once(recognizer):
    frames = [draw_frame(("red", 85 + 3 * (-1) ** index, 70)) for index in range(40)]
    events = run_frames(recognizer, frames, zones=[Zone("right", 100, 0, 200, 180)])[1]
    assert summarize_events(events, "state", "reason") == [("appeared", "seen"), ("left", "end")]


def test_a_static_object_is_one_track_for_hours_at_almost_no_cost(recognizer, color_detector):
    timestamps = [index / 30 for index in range(90)] + [10 + 360 * index for index in range(30)]
    events = run_frames(recognizer, ((RED_SQUARE, timestamp) for timestamp in timestamps))[1]
    assert summarize_events(events, "state", "label", "box") == [
        (state, "red", Box(100, 70, 30, 30)) for state in ("appeared", "left")
    ]
    assert len(color_detector.crop_counts) < 20 + 30
    assert sum(color_detector.crop_counts) == 3


def test_a_static_object_that_the_network_misses_stays_until_its_pixels_change(recognizer, color_detector, monkeypatch):
    feed_frames = FrameFeeder(recognizer)
    assert feed_frames(RED_SQUARE, 20) == [("appeared", "red", "seen")]
    no_proposals = color_detector.detector.propose_boxes(EMPTY_FRAME)
    monkeypatch.setattr(color_detector.detector, "propose_boxes", lambda _: no_proposals)
    assert feed_frames(RED_SQUARE, 300) == []
    assert feed_frames(EMPTY_FRAME, 65) == [("left", "red", "gone")]


@pytest.mark.parametrize(("gap_frame_count", "color", "label"), [(10, "green", "green"), (0, "blue", None)])
def test_an_object_that_replaces_another_in_its_place_is_a_new_one(recognizer, gap_frame_count, color, label):
    enroll_colors(recognizer, {"cyan": "gray"})  # the nearest class of blue
    feed_frames = FrameFeeder(recognizer)
    feed_frames(RED_SQUARE, 30)
    assert feed_frames(EMPTY_FRAME, gap_frame_count) == []
    assert feed_frames(draw_frame((color, 100, 70)), 150) == [("left", "red", "gone"), ("appeared", label, "seen")]


def test_a_hundred_new_objects_are_embedded_over_several_frames(recognizer, color_detector):
    image = draw_frame(*(("red", 10 + 30 * column, 5 + 17 * row, 12) for row in range(10) for column in range(10)))
    assert FrameFeeder(recognizer)(image, 16) == [("appeared", "red", "seen")] * 100
    assert max(color_detector.crop_counts) == 16


def test_tracks_and_totals_follow_the_gallery(recognizer, color_detector):
    feed_frames, image = FrameFeeder(recognizer), draw_frame(("red", 100, 70), ("blue", 200, 70))

    def get_counts():
        counts = feed_frames.pipeline.counts[None]
        return {label: (count, counts.total[label]) for label, count in counts.current.items()}

    for frame, frame_count in ((RED_SQUARE, 20), (EMPTY_FRAME, 70), (image, 20)):
        feed_frames(frame, frame_count)
    assert get_counts() == {"green": (0, 0), "red": (1, 1), None: (1, 0)}
    for change, expected_counts in [
        (lambda: recognizer.rename("red", "ruby"), {"green": (0, 0), "ruby": (1, 1), None: (1, 0)}),
        (lambda: recognizer.rename("ruby", "green", merge=True), {"green": (1, 1), None: (1, 0)}),
        (lambda: enroll_colors(recognizer, {"sky": "blue"}), {"green": (1, 1), "sky": (1, 0), None: (0, 0)}),
        (lambda: setattr(color_detector, "model", ColorModel()), {"green": (1, 1), "sky": (1, 0), None: (0, 0)}),
        (lambda: recognizer.delete("green"), {"green": (0, 1), "sky": (1, 0), None: (1, 0)}),
    ]:
        change()
        assert (feed_frames(image, 1), get_counts()) == ([], expected_counts)
    recognizer.gallery.delete_background()
    enroll_colors(recognizer, {None: "red"})
    assert feed_frames(image, 65) == [("left", None, "gone")]


def test_a_new_model_embeds_live_tracks_again(recognizer, color_detector):
    feed_frames = FrameFeeder(recognizer)
    feed_frames(RED_SQUARE, 30)
    color_detector.model, crop_count = ColorModel(), sum(color_detector.crop_counts)
    assert feed_frames(RED_SQUARE, 30) == []
    assert sum(color_detector.crop_counts) == 2 * crop_count


def test_run_prints_saves_and_sums_the_objects_of_a_file(cli, recognizer, tmp_path):
    video = write_video(tmp_path / "belt.avi", draw_belt(["red", "blue", "green"])[:48])
    (config := tmp_path / "edgefsl.toml").write_text("detect = true\n[tracking]\nleft_after = 1")
    records = cli("run", "--source", video, "--config", config, "--save", tmp_path, "--json").records
    left = [record for record in records if record.get("state") == "left"]
    assert [(record["label"], record["reason"]) for record in left] == [
        ("red", "gone"),
        (None, "gone"),
        ("green", "end"),
    ]
    assert left[0].keys() >= {"camera", "zone", "track", "label", "nearest", "score", "box", "frame"}
    assert "label" not in {record["event"] for record in records}
    classes = [{"label": label, "current": int(label == "green"), "total": 1} for label in ("green", "red", None)]
    assert records[-1]["counts"] == [{"camera": "camera", "zone": None, "current": 1, "total": 3, "classes": classes}]
    saved_frame = read_frames(tmp_path / "camera.annotated.mp4")[12].astype(int)
    assert (abs(saved_frame[50:70] - get_label_color("red")).max(axis=2) < 40).sum() > 100  # the caption

    lines = cli("run", "--source", video, "--detect").stdout.splitlines()
    assert "camera: red #1 appeared" in lines[1]
    assert lines[-1] == "  camera: 3 counted (green 1, red 1, unknown 1)"
    assert not cli("run", "--source", video, "--config", config, "--no-detect", "--json").records[0]["detect"]


def test_objects_leave_when_the_zone_the_camera_or_the_monitor_goes(start_monitor, camera, recognizer):
    camera.set_frames(RED_SQUARE)
    running = start_monitor(detect=True)
    running.events.wait_for_event("object", state="appeared", zone=None, label="red")
    store_zones(recognizer, [Zone("all", 0, 0, 320, 180, (320, 180))], get_source_id(camera.url))
    running.events.wait_for_event("object", state="left", zone=None, reason="zone")
    running.events.wait_for_event("object", state="appeared", zone="all")
    wait_until(lambda: running.camera.reader.is_idle)
    camera.mode = "off"
    running.events.wait_for_event("object", state="left", zone="all", label="red", reason="camera")
    camera.mode = "on"
    running.events.wait_for_event("object", state="appeared", zone="all")
    running.stop()
    running.events.wait_for_event("object", state="left", reason="end")
    assert running.events.wait_for_event("stopped")["counts"][0]["total"] == 2
