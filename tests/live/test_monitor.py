"""The live loop, against a network camera on the loopback interface."""

import sqlite3
import threading
import time
from contextlib import closing

import cv2
import numpy as np
import pytest
from live.helpers import TIMEOUT_SECONDS, RecordingSink, store_zones, wait_until
from media import read_frames

from edgefsl import Recognizer, Zone
from edgefsl.imaging.source_spec import get_source_id
from edgefsl.live import frame_reader, monitor

pytestmark = pytest.mark.usefixtures("enrolled_recognizer")


def test_a_label_event_is_emitted_only_on_a_change(start_monitor, camera, synthetic_frames):
    running = start_monitor()
    running.events.wait_for_event("label", label="gear", previous=None, zone=None, camera="bench", device="line 1")
    camera.set_frames(*synthetic_frames["board"])
    running.events.wait_for_event("label", label="board", previous="gear", reason="seen")
    running.wait_frames(30)
    running.stop()
    assert running.events.get_labels() == ["gear", "board"]
    assert [event["sequence"] for event in running.events] == list(range(1, len(running.events) + 1))


@pytest.mark.parametrize(
    ("mode", "state", "settings"),
    [("off", "lost", {}), ("silent", "lost", {"lost_after": 1}), ("frozen", "frozen", {"frozen_after": 1})],
)
def test_an_outage_clears_the_label_until_the_camera_reconnects(start_monitor, camera, mode, state, settings):
    running = start_monitor(**settings)
    running.events.wait_for_event("label", label="gear")
    camera.mode = mode
    assert "hunter2" not in running.events.wait_for_event("camera", state=state)["message"]
    running.events.wait_for_event("label", label=None, previous="gear", reason="camera", score=None)
    camera.mode = "on"
    running.events.wait_for_event("camera", state="online")
    running.events.wait_for_event("label", label="gear", previous=None)


def test_zones_follow_a_new_resolution_and_a_new_aspect_ratio_is_an_outage(start_monitor, camera, synthetic_frames):
    def reconnect_camera(*size):
        camera.mode = "off"
        running.events.wait_for_event("camera", state="lost")
        camera.set_frames(cv2.resize(synthetic_frames["gear"][0], size))
        camera.mode = "on"

    running = start_monitor(zones={"all": [0, 0, 400, 300]})
    running.events.wait_for_event("label", label="gear")
    reconnect_camera(800, 600)
    assert running.events.wait_for_event("zones", width=800)["zones"] == [{"zone": "all", "box": [0, 0, 800, 600]}]
    running.events.wait_for_event("label", label="gear")
    reconnect_camera(640, 360)
    assert "640x360" in running.events.wait_for_event("camera", state="lost")["message"]
    reconnect_camera(400, 300)
    running.events.wait_for_event("camera", state="online")
    running.events.wait_for_event("label", label="gear")


def test_a_frozen_camera_is_reopened_and_has_no_label_while_its_frames_are_identical(start_monitor, camera):
    running = start_monitor(frozen_after=0.5)
    running.events.wait_for_event("label", label="gear")
    camera.mode, connections = "frozen", camera.connections
    running.events.wait_for_event("camera", state="frozen")
    running.events.wait_for_event("label", label=None, reason="camera")
    wait_until(lambda: camera.connections >= connections + 2)
    running.stop()
    assert running.events.get_labels() == ["gear", None]


def test_a_stream_that_is_down_at_the_start_is_retried_and_reported_once(start_monitor, camera, monkeypatch):
    # One attempt to open the source makes several connections, so `camera.connections` does not count attempts.
    open_attempts, open_source = [], frame_reader.FrameReader._open_source
    monkeypatch.setattr(
        frame_reader.FrameReader, "_open_source", lambda reader: open_attempts.append(reader) or open_source(reader)
    )
    camera.mode = "off"
    running = start_monitor()
    running.events.wait_for_event("camera", state="lost")
    wait_until(lambda: len(open_attempts) >= 3)  # the second attempt has failed too
    camera.mode = "on"
    running.events.wait_for_event("label", label="gear")
    assert [event["state"] for event in running.events if event["event"] == "camera"] == ["lost", "online"]


def test_a_blocked_read_is_abandoned_for_a_new_connection(start_monitor, monkeypatch, stack):
    released, sources = threading.Event(), []
    stack.callback(released.set)

    class InitiallyBlockingSource(frame_reader.VideoSource):
        def __iter__(self):
            sources.append(self)
            for frame in super().__iter__():
                yield frame
                if self is sources[0]:
                    released.wait()

    monkeypatch.setattr(frame_reader, "VideoSource", InitiallyBlockingSource)
    monkeypatch.setattr(frame_reader, "_READ_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(frame_reader, "_INITIAL_FRAME_TIMEOUT", 1)
    running = start_monitor(lost_after=1)
    running.events.wait_for_event("camera", state="lost")
    running.events.wait_for_event("label", label="gear")
    running.stop()
    assert running.monitor.has_blocked_reader


def test_a_slow_engine_gets_the_newest_frame_not_a_backlog(start_monitor, camera, synthetic_frames):
    camera.set_frames(*synthetic_frames["gear"])
    running, samples = start_monitor(), []

    def delay_loop(camera):
        samples.append((camera.frame.index, camera.reader.skipped_frame_count))
        wait_until(lambda: len(samples) > 2 or camera.reader.skipped_frame_count >= samples[-1][1] + 5)

    running.monitor.observers.append(delay_loop)
    wait_until(lambda: len(samples) > 2)
    assert np.diff([index for index, _ in samples[:3]]).min() > 5


def test_a_static_scene_is_sampled_less_often_until_it_moves(start_monitor, camera, synthetic_frames):
    running, indices = start_monitor(), []
    running.monitor.observers.append(lambda camera: indices.append(camera.frame.index))
    wait_until(lambda: len(indices) > 10 and min(np.diff(indices[-10:])) > 1 and running.camera.reader.is_idle)
    camera.set_frames(*synthetic_frames["board"])
    running.events.wait_for_event("label", label="board")
    wait_until(lambda: indices[-1] - indices[-2] == 1 and not running.camera.reader.is_idle)


def test_a_replayed_file_loops(start_monitor, synthetic_clips):
    running = start_monitor(source=str(synthetic_clips["gear"]), replay=True)
    running.events.wait_for_event("label", label="gear")
    running.wait_frames(len(read_frames(synthetic_clips["gear"])))
    assert [event["state"] for event in running.events if event["event"] == "camera"] == ["online"]


@pytest.mark.parametrize("view_count", [1, 9], ids=["still", "moving"])
def test_gallery_changes_by_another_recognizer_apply_without_debouncing(
    start_monitor, camera, recognizer, synthetic_frames, view_count
):
    camera.set_frames(*synthetic_frames["gear"][:view_count])
    running = start_monitor()
    running.events.wait_for_event("label", label="gear")
    frame_indices = []
    running.monitor.observers.append(lambda camera: frame_indices.append(camera.frame.index))
    with Recognizer.open(recognizer.gallery.path) as other:
        for change, label in [
            (lambda: other.rename("gear", "cog"), "cog"),
            (lambda: other.delete("cog"), None),
            (lambda: other.enroll("wheel", synthetic_frames["gear"][::2]), "wheel"),
            (lambda: other.enroll_background(synthetic_frames["gear"]), None),
        ]:
            change()
            frame_indices.clear()
            frame = running.events.wait_for_event("label", label=label, reason="gallery")["frame"]
            assert sum(index < frame for index in list(frame_indices)) < 20  # of 30 a second
    assert running.events.get_labels() == ["gear", "cog", None, "wheel", None]


def test_a_camera_follows_its_own_stored_zones(start_monitor, recognizer, camera, synthetic_frames):
    height, width = synthetic_frames["gear"][0].shape[:2]
    camera.set_frames(np.hstack([synthetic_frames["gear"][0], synthetic_frames["board"][0]]))
    zones = [Zone(name, x, 0, width, height, (2 * width, height)) for name, x in (("a", 0), ("b", width))]
    store_zones(recognizer, zones, get_source_id("7"))
    running = start_monitor()
    running.events.wait_for_event("zones", zones=[{"zone": None, "box": None}])
    store_zones(recognizer, zones, running.camera.source_id)
    running.events.wait_for_event("label", zone="a", label="gear")
    running.events.wait_for_event("label", zone="b", label="board")
    recognizer.gallery.delete_zone("b", source_id=get_source_id("7"))
    recognizer.gallery.delete_zone("a", source_id=running.camera.source_id)
    running.events.wait_for_event("label", zone="a", label=None, reason="zone")
    running.events.wait_for_event("zones", zones=[{"zone": "b", "box": [width, 0, width, height]}])
    assert [zone_state.debouncer.label for zone_state in running.camera.zone_states] == ["board"]


def test_stored_settings_are_followed_and_change_labels(start_monitor, recognizer, camera, synthetic_frames):
    gear, table = synthetic_frames["gear"][0], synthetic_frames["table"][0]
    blends = (cv2.addWeighted(gear, 1 - weight, table, weight, 0) for weight in np.arange(0, 1, 0.02))
    camera.set_frames(next(image for image in blends if recognizer.match(image).score < 0.96))
    with Recognizer.open(recognizer.gallery.path, tolerance=0.5) as other:
        other.store_settings()
    running = start_monitor()
    running.events.wait_for_event("label", label="gear", threshold=0.5)
    for tolerance, expected_label in ((0.01, None), (0.5, "gear")):
        with Recognizer.open(recognizer.gallery.path, tolerance=tolerance) as other:
            other.store_settings()
        running.events.wait_for_event("label", label=expected_label, reason="gallery", threshold=1 - tolerance)


def test_recognition_continues_while_the_database_is_locked(start_monitor, recognizer, camera, synthetic_frames):
    running = start_monitor()
    running.events.wait_for_event("label", label="gear")
    with closing(sqlite3.connect(recognizer.gallery.path, isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        for name in ("board", "gear"):
            camera.set_frames(*synthetic_frames[name])
            running.events.wait_for_event("label", label=name)
    assert "health" not in [event["event"] for event in running.events]


def test_a_blocked_loop_is_reported_as_stalled(start_monitor, stack, monkeypatch, caplog):
    running, blocked, released = start_monitor(), threading.Event(), threading.Event()
    stack.callback(released.set)
    running.events.wait_for_event("label", label="gear")
    running.monitor.observers.append(lambda _: blocked.set() or released.wait(TIMEOUT_SECONDS))
    wait_until(blocked.is_set)
    monkeypatch.setattr(monitor, "_STALL_TIMEOUT_SECONDS", 1)
    running.events.wait_for_event("health", stalled=True)
    assert running.monitor.is_stalled
    released.set()
    running.events.wait_for_event("health", stalled=False)
    assert "has stalled" in caplog.text


def test_a_slow_first_match_and_an_outage_are_not_stalls(start_monitor, camera, monkeypatch):
    def match_after_release(*arguments):
        released.wait(TIMEOUT_SECONDS)
        return match_many(*arguments)

    released, match_many = threading.Event(), Recognizer.match_many
    monkeypatch.setattr(Recognizer, "match_many", match_after_release)
    monkeypatch.setattr(monitor, "_STALL_TIMEOUT_SECONDS", 2)
    running = start_monitor()
    time.sleep(3)
    released.set()
    running.events.wait_for_event("label", label="gear")
    camera.mode = "off"
    running.events.wait_for_event("camera", state="lost")
    time.sleep(3)
    assert not running.monitor.is_stalled
    assert "health" not in [event["event"] for event in running.events]


def test_a_blocked_sink_does_not_block_the_loop_and_its_drops_are_reported(
    start_monitor, camera, synthetic_frames, stack, caplog
):
    class BlockedSink(RecordingSink):
        kind = "blocked"

        def send_event(self, event):
            for _ in range(200):
                super().send_event(event)

        def _deliver_event(self, event):
            return released.wait()

    released = threading.Event()
    stack.callback(released.set)
    running = start_monitor(blocked := BlockedSink())
    running.events.wait_for_event("label", label="gear")
    camera.set_frames(synthetic_frames["board"][0])
    running.events.wait_for_event("label", label="board")
    wait_until(lambda: any(event["event"] == "dropped" and event["sink"] == "blocked" for event in running.events))
    assert blocked.queued_count <= 1001
    running.stop()
    assert f"never reached the test: {blocked.dropped_count}." in caplog.text


def test_at_the_end_of_a_file_a_slow_sink_is_drained_and_a_blocked_one_is_not(start_monitor, synthetic_clips, stack):
    class SlowSink(RecordingSink):
        def __init__(self, delay):
            super().__init__()
            self._delay = delay

        def _deliver_event(self, event):
            released.wait(self._delay)
            return super()._deliver_event(event)

    released = threading.Event()
    stack.callback(released.set)
    running = start_monitor(slow := SlowSink(0.7), blocked := SlowSink(None), source=str(synthetic_clips["gear"]))
    wait_until(lambda: running.monitor.stopping)
    assert (slow.events, blocked.dropped_count) == (running.events, len(running.events))
