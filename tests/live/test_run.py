"""The `edgefsl run` command."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
from live.helpers import TIMEOUT_SECONDS, find_free_port, store_zones, wait_until
from media import read_frames, write_video

from edgefsl import Recognizer, Zone
from edgefsl.cli import preview
from edgefsl.imaging.source_spec import get_source_id
from edgefsl.live.frame_reader import FrameReader
from edgefsl.recognizer.labels import format_label

pytestmark = pytest.mark.usefixtures("enrolled_recognizer")


def get_label_fields(result, *keys):
    assert result.exit_code == 0, result.stderr
    return [tuple(event[key] for key in keys) for event in result.records if event["event"] == "label"]


def test_a_file_gives_every_frame_and_the_same_events_each_time(cli, synthetic_clips, tmp_path):
    frames = [frame for name in ("gear", "mug", "board") for frame in read_frames(synthetic_clips[name])]
    video = write_video(tmp_path / "three.avi", frames, fps=15)
    first, second = (cli("run", "--source", video, "--json") for _ in range(2))
    assert get_label_fields(first, "label") == [("gear",), (None,), ("board",)]
    assert get_label_fields(first, "frame", "score") == get_label_fields(second, "frame", "score")
    assert first.records[-1].items() >= {"event": "stopped", "frames": len(frames), "skipped": 0, "dropped": {}}.items()


def test_a_video_shorter_than_the_debounce_delay_gets_a_label(cli, synthetic_frames, tmp_path):
    assert (
        "camera: gear"
        in cli("run", "--source", write_video(tmp_path / "short.avi", synthetic_frames["gear"][:2])).stdout
    )


def test_a_static_scene_skips_inference_but_a_small_change_does_not(cli, synthetic_frames, tmp_path):
    scene = synthetic_frames["gear"][0]
    noise = np.random.default_rng(0).normal(0, 4, (10, *scene.shape))
    static_frames = list(np.clip(scene + noise, 0, 255).astype(np.uint8)) * 15
    moving_frames = [
        cv2.circle(frame.copy(), (20 + 8 * (i % 20), 20), 6, (255, 0, 255), -1) for i, frame in enumerate(static_frames)
    ]
    static_result, moving_result = (
        cli("run", "--source", write_video(tmp_path / "v.avi", frames), "--json")
        for frames in (static_frames, moving_frames)
    )
    assert get_label_fields(static_result, "label") == [("gear",)]
    assert static_result.records[-1]["inferences"] < 15
    assert moving_result.records[-1]["inferences"] == 150


def test_sources_and_zones_share_one_batch(cli, synthetic_clips, synthetic_frames, monkeypatch):
    batch_sizes, match_many, start_reader = [], Recognizer.match_many, FrameReader.start
    monkeypatch.setattr(Recognizer, "match_many", lambda *a: batch_sizes.append(len(a[1])) or match_many(*a))
    monkeypatch.setattr(FrameReader, "start", lambda reader: start_reader(reader) or wait_until(lambda: reader._items))
    height, width = synthetic_frames["gear"][0].shape[:2]
    zones = f"--zone=all=0,0,{width},{height}", "--zone=corner=0,0,30,30"
    result = cli(
        "run", "--source", f"one={synthetic_clips['gear']}", "--source", synthetic_clips["board"], *zones, "--json"
    )
    assert set(get_label_fields(result, "camera", "zone", "label")) == {
        ("one", "all", "gear"),
        ("camera2", "all", "board"),
        ("one", "corner", None),
        ("camera2", "corner", None),
    }
    assert max(batch_sizes) > 2


def test_stored_zones_apply_to_their_source_unless_overridden(cli, synthetic_clips, synthetic_frames, recognizer):
    size, source = synthetic_frames["gear"][0].shape[1::-1], synthetic_clips["gear"]
    store_zones(recognizer, [Zone("a", 0, 0, *size, size), Zone("b", 0, 0, 30, 30, size)], get_source_id(str(source)))
    for options, expected in [
        (("--source", synthetic_clips["board"]), {("camera", "a"), ("camera", "b"), ("camera2", None)}),
        (("--zone", "b"), {("camera", "b")}),
        (("--whole-frame",), {("camera", None)}),
    ]:
        assert set(get_label_fields(cli("run", "--source", source, *options, "--json"), "camera", "zone")) == expected


def test_a_settings_file_overrides_stored_settings_without_changing_them(cli, synthetic_clips, recognizer, tmp_path):
    config, stored_settings = tmp_path / "edgefsl.toml", recognizer.gallery.get_settings()
    config.write_text('tolerance = 0.5\nmatcher = "prototype"\nengine = "abacus"')
    arguments = "run", "--source", synthetic_clips["gear"], "--json"
    assert get_label_fields(cli(*arguments, "--config", config, "--engine", "auto"), "threshold") == [(0.5,)]
    assert recognizer.gallery.get_settings() == stored_settings
    assert get_label_fields(cli(*arguments), "threshold") == [(0.85,)]


def test_text_output_distinguishes_a_class_named_unknown_from_no_label(cli, synthetic_clips, recognizer):
    recognizer.rename("gear", "unknown")
    output = cli("run", "--source", f"a={synthetic_clips['gear']}", "--source", f"b={synthetic_clips['mug']}").stdout
    assert 'a: "unknown"  (' in output
    assert "b: unknown  (" in output


def test_distinct_labels_have_distinct_text():
    labels = [None, "unknown", '"unknown"', '""unknown""', "Unknown", "None", "UNAVAILABLE", "mug", '"mug"']
    texts = [format_label(label) for label in labels]
    assert len(set(texts)) == len(labels)
    assert [text for text in texts if text.lower() in ("unknown", "none", "unavailable")] == [format_label(None)]
    assert format_label("mug") == "mug"


def test_a_settings_file_gives_sources_log_and_video_and_options_override_it(cli, synthetic_clips, tmp_path):
    (tmp_path / "in.avi").symlink_to(synthetic_clips["gear"])
    config = tmp_path / "edgefsl.toml"
    config.write_text('name = "a"\nlog = "out/log.jsonl"\nsave = "out"\n[cameras."../x"]\nsource = "in.avi"\n')
    result = cli("run", "--config", config, "--name", "b", "--json")
    assert get_label_fields(result, "device", "camera", "label") == [("b", "../x", "gear")]
    assert [json.loads(line) for line in (tmp_path / "out/log.jsonl").read_text().splitlines()] == result.records
    (video,) = (tmp_path / "out").glob("*.mp4")
    saved, original = read_frames(video), read_frames(synthetic_clips["gear"])
    assert len(saved) == len(original)
    assert cv2.absdiff(saved[-1], original[-1])[:12, :40].mean() > 20  # the caption


def test_the_preview_shows_frames_until_q_is_pressed(cli, synthetic_clips, monkeypatch):
    shown_images = []
    monkeypatch.setattr(preview, "has_gui", lambda: True)
    monkeypatch.setattr(cv2, "namedWindow", lambda *_: None)
    monkeypatch.setattr(cv2, "imshow", lambda _, image: shown_images.append(image))
    monkeypatch.setattr(cv2, "waitKey", lambda _: ord("q") if len(shown_images) == 5 else -1)
    assert cli("run", "--source", synthetic_clips["gear"], "--preview", "--json").records[-1]["frames"] == 5


@pytest.mark.parametrize(
    ("options", "status", "expected_text"),
    [
        ([], 2, "--camera 0"),
        (["--source", "missing.mp4"], 1, "no such video file"),
        (["--camera", "99"], 1, "camera 99 did not open"),
        (["--source", "VIDEO", "--zone", "a=0,0,9000,10"], 1, "reaches outside"),
        (["--source", "VIDEO", "--zone", "a=1,2"], 2, "is not a zone"),
        (["--source", "VIDEO", "--zone", "a=0,0,9,9", "--zone", "a=1,1,9,9"], 2, "same name"),
        (["--source", "a=x.mp4", "--source", "a=y.mp4"], 2, "two sources"),
        (["--source", "VIDEO", "--mqtt", "mqtt://me:hunter2/@127.0.0.1"], 2, "mqtt.url"),
        (["--source", "VIDEO", "--gallery", "missing.db"], 1, "does not exist"),
        (["--source", "VIDEO", "--config", "ENGINE"], 1, "abacus"),
        (["--config", "missing.toml"], 1, "No such file"),
    ],
)
def test_invalid_arguments_give_a_specific_error(cli, synthetic_clips, tmp_path, options, status, expected_text):
    files = {"VIDEO": synthetic_clips["gear"], "ENGINE": tmp_path / "engine.toml"}
    files["ENGINE"].write_text('engine = "abacus"')
    result = cli("run", *(files.get(option, option) for option in options))
    assert result.exit_code == status
    assert expected_text in " ".join(result.stderr.replace("│", "").split())
    assert "hunter2" not in result.stderr


def test_sigterm_stops_cleanly_with_unreachable_sinks_and_no_password_is_ever_shown(launch_process, camera, tmp_path):
    unused_address = f"me:hunter2@127.0.0.1:{find_free_port()}"
    sinks = (
        "--mqtt",
        f"mqtt://{unused_address}",
        "--webhook",
        f"http://{unused_address}/hunter2?key=hunter2",
        "--save",
        tmp_path,
    )
    run = launch_process("run", "--source", camera.url, *sinks)
    run.events.wait_for_event("label", label="gear")
    camera.mode = "off"
    run.events.wait_for_event("camera", state="lost")
    wait_until(lambda: "cannot connect" in run.output and "no answer" in run.output)
    assert run.stop() == 0
    assert len(read_frames(tmp_path / "camera.annotated.mp4")) == run.events.wait_for_event("stopped")["frames"]
    assert run.output.count("Events that never reached") == 2
    assert "hunter2" not in run.output
    assert "Traceback" not in run.output


def test_a_closed_stdout_stops_the_run(camera):
    command = [sys.executable, "-m", "edgefsl", "run", "--source", camera.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.close()
        assert run.wait(TIMEOUT_SECONDS) == 0
        assert b"pipe" not in run.stderr.read().lower()
