"""The public pipeline and drawing."""

import threading
from dataclasses import asdict

import numpy as np
import pytest
from docs.manual import ROOT, find_code_blocks
from live.color_detector import draw_belt, draw_frame
from live.helpers import store_zones, wait_until
from media import read_frames, write_video

from edgefsl import (
    Box,
    CameraEvent,
    Detection,
    FrameState,
    InputError,
    LabelEvent,
    Match,
    ObjectEvent,
    Pipeline,
    SourceError,
    Zone,
    draw_results,
)
from edgefsl.imaging.drawing import GREEN, get_label_color

IMAGE = draw_frame()
ZONE = Zone("left", 10, 60, 100, 100)


def test_a_source_and_its_frames_give_the_labels_of_run(cli, enrolled_recognizer, synthetic_clips, tmp_path):
    frames = [frame for name in ("gear", "board") for frame in read_frames(synthetic_clips[name])[:12]]
    video, pipeline = write_video(tmp_path / "two.avi", frames), Pipeline(enrolled_recognizer)
    records = [record for record in cli("run", "--source", video, "--json").records if record["event"] == "label"]
    online, *events, ended = pipeline.iterate_events(video)
    assert (online, ended.state) == (CameraEvent("online", None), "ended")
    assert [event.label for event in events] == ["gear", "board"]
    assert all(asdict(event).items() <= record.items() for event, record in zip(events, records, strict=True))
    assert list(pipeline.iterate_events(read_frames(video))) == events
    timed_frames = [(frame, index / 30) for index, frame in enumerate(read_frames(video))]
    assert [event for pair in timed_frames for event in pipeline.process_frame(*pair)] == events


def test_a_source_gives_the_objects_of_run(cli, recognizer, color_detector, tmp_path):
    video = write_video(tmp_path / "belt.avi", draw_belt(["red", "blue"]))
    records = [r for r in cli("run", "--source", video, "--detect", "--json").records if r["event"] == "object"]
    items = list(Pipeline(recognizer, detect=True).iterate_events(video, with_frames=True))
    events = [asdict(item) | {"box": list(item.box)} for item in items if isinstance(item, ObjectEvent)]
    assert len(events) == 4
    assert all(event.items() <= record.items() for event, record in zip(events, records, strict=True))
    states = [item for item in items if isinstance(item, FrameState)]
    assert [state.index for state in states] == list(range(len(read_frames(video))))
    assert [(tracked.track, tracked.label) for tracked in states[25].objects] == [(1, "red"), (2, None)]


def test_a_stored_zone_is_named_and_a_short_video_gets_its_label(enrolled_recognizer, synthetic_frames):
    size = synthetic_frames["gear"][0].shape[1::-1]
    store_zones(enrolled_recognizer, [Zone("all", 0, 0, *size, size)], None)
    pipeline = Pipeline(enrolled_recognizer, zones=["all"])
    assert pipeline.process_frame(synthetic_frames["gear"][0]) == []
    (event,) = pipeline.end_video()
    assert (type(event), event.zone, event.label, pipeline.end_video()) == (LabelEvent, "all", "gear", [])


def test_a_camera_reconnects_and_closing_the_iterator_releases_it(enrolled_recognizer, camera):
    def find_event(event_type, **fields):
        return next(e for e in events if isinstance(e, event_type) and asdict(e).items() >= fields.items())

    threads, pipeline = set(threading.enumerate()), Pipeline(enrolled_recognizer)
    events = pipeline.iterate_events(camera.url)
    find_event(LabelEvent, label="gear")
    camera.mode = "off"
    assert "hunter2" not in find_event(CameraEvent, state="lost").message
    camera.mode = "on"
    find_event(LabelEvent, label="gear")
    with pytest.raises(InputError, match="Close it"):
        pipeline.process_frame(IMAGE)
    events.close()
    wait_until(lambda: not {thread.name for thread in set(threading.enumerate()) - threads} & {"capture", "supervisor"})


def test_every_wrong_argument_is_an_input_error_and_the_pipeline_goes_on(recognizer):
    pipeline = Pipeline(recognizer)
    pipeline.process_frame(IMAGE, 5)
    wrong_options = {
        "detect": ["yes", None],
        "zones": [ZONE, "left", [3], [(0, 0, 5, 5)]],
        "name_after": [-1, "1", float("nan"), True],
        "left_after": [0, 10**400],
        "allow_for_hands": [1],
    }
    for name, values in wrong_options.items():
        for value in values:
            with pytest.raises(InputError, match=name):
                Pipeline(recognizer, **{name: value})
    for call in [
        lambda: Pipeline("gallery.db"),
        lambda: pipeline.process_frame(None, 6),
        lambda: pipeline.process_frame(IMAGE.astype(float), 6),
        lambda: pipeline.process_frame(IMAGE, 4),
        lambda: pipeline.process_frame(IMAGE, "6"),
        lambda: list(pipeline.iterate_events([IMAGE])),
        *(lambda source=source: pipeline.iterate_events(source) for source in (None, IMAGE, 1.5, True, "", "a\0")),
        *(lambda fps=fps: pipeline.iterate_events([IMAGE], fps=fps) for fps in (0, "30")),
        lambda: pipeline.iterate_events("clip.mp4", fps=30),
        lambda: pipeline.iterate_events([IMAGE], with_frames="yes"),
        lambda: list(Pipeline(recognizer).iterate_events([IMAGE, 3])),
        *(
            lambda zones=zones: Pipeline(recognizer, zones=zones).process_frame(IMAGE)
            for zones in (["missing"], [ZONE, ZONE], [Zone("large", 0, 0, 999, 9)])
        ),
        *(lambda results=results: draw_results(IMAGE, results) for results in (None, "mug", [Box(0, 0, 1, 1)])),
        lambda: draw_results(None, []),
        lambda: draw_results(IMAGE, [], zones=["left"]),
        lambda: draw_results(IMAGE[:50], pipeline.frame_state),
    ]:
        with pytest.raises(InputError):
            call()
    pipeline.process_frame(IMAGE, 6)
    assert pipeline.frame_state.index == 1


def test_a_missing_source_is_a_source_error(recognizer, tmp_path):
    with pytest.raises(SourceError, match="no such video file"):
        list(Pipeline(recognizer).iterate_events(tmp_path / "missing.mp4"))


def test_matches_and_detections_are_drawn_on_a_copy():
    assert tuple(draw_results(IMAGE, Match("mug", "mug", 0.9, 0.85))[0, 0]) == GREEN
    assert tuple(draw_results(IMAGE, [Match("mug", "mug", 0.9, 0.85, "left")], zones=ZONE)[159, 50]) == GREEN
    image = draw_results(IMAGE[..., 0], iter([Detection(Box(150, 60, 50, 50), "mug", "mug", 0.9)]), zones=[ZONE])
    assert (tuple(image[100, 150]), image[159, 50].any()) == (get_label_color("mug"), True)
    assert not np.shares_memory(draw_results(IMAGE, []), IMAGE)
    assert not IMAGE.any()


def test_the_documented_example_hands_the_objects_to_supervision(color_detector, tmp_path, monkeypatch):
    pytest.importorskip("supervision")
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "clip.avi", draw_belt(["red", "blue"])[:26]).rename("clip.mp4")
    (code,) = (code for code in find_code_blocks(ROOT / "docs/python.md", "python") if "supervision" in code)
    exec(code, namespace := {})
    detections = namespace["detections"]
    assert (detections.tracker_id.tolist(), detections["class_name"].tolist()) == ([1, 2], ["red", "unknown"])
    assert detections.xyxy == pytest.approx(np.array([[220, 70, 250, 100], [130, 70, 160, 100]]), abs=2)
    assert namespace["annotated"][:65].any()  # the captions
