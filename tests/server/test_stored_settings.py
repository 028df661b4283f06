"""A running server follows the settings that another program stores in the gallery."""

import pytest
from live.helpers import encode_jpeg, wait_until
from server.helpers import get_metric_samples, get_shot_ids

from edgefsl import Recognizer
from edgefsl.live.service import create_monitor
from edgefsl.live.settings import Settings


def store_model(gallery_path, model_directory):
    """Store the model from another recognizer, and return its name."""
    with Recognizer.open(gallery_path, model_directory) as recognizer:
        recognizer.store_settings()
        return recognizer.model.manifest.name


@pytest.mark.parametrize("setting", ["tolerance", "matcher", "model"])
def test_status_matches_and_review_follow_a_stored_setting(
    server, recognizer, camera, synthetic_frames, small_model, tmp_path, setting
):
    api, query_path = server.api, tmp_path / "query.jpg"
    query_path.write_bytes(encode_jpeg(synthetic_frames["gear"][1]))
    camera.set_frames(synthetic_frames["mug"][0])
    initial_items = wait_until(lambda: api.get("/api/review").json())
    initial_match = api.post("/api/match", content=query_path.read_bytes()).json()

    value = {"tolerance": 0.5, "matcher": "prototype", "model": small_model}[setting]
    with Recognizer.open(recognizer.gallery.path, **{setting: value}) as other_recognizer:
        other_recognizer.store_settings()
        expected = other_recognizer.match(query_path)
        model_name, matcher = other_recognizer.model.manifest.name, other_recognizer.matcher
    expected_status = {"model": model_name, "matcher": matcher, "threshold": expected.threshold}
    wait_until(lambda: api.get("/api/status").json().items() >= expected_status.items())

    assert get_metric_samples(api, "edgefsl_threshold") == [({}, pytest.approx(expected.threshold))]
    match = api.post("/api/match", content=query_path.read_bytes()).json()
    assert (match["score"], match["threshold"]) == pytest.approx((expected.score, expected.threshold), abs=1e-4)
    assert match != initial_match
    if setting == "model":
        assert initial_items[0] not in api.get("/api/review").json()


def test_status_follows_a_stored_model_while_the_camera_is_offline(server, recognizer, camera, small_model):
    camera.mode = "off"
    server.events.wait_for_event("label", reason="camera")
    model_name = store_model(recognizer.gallery.path, small_model)
    wait_until(lambda: server.api.get("/api/status").json()["model"] == model_name)


def test_recording_survives_a_model_change(server, recognizer, camera, synthetic_frames, small_model):
    api = server.api
    recognizer.enroll_background(synthetic_frames["table"][:2])
    camera.set_frames(*synthetic_frames["mug"])
    server.events.wait_for_event("label", label=None)
    recording_id = api.post("/api/recordings", json={"name": "mug"}).json()["id"]
    server.wait_frames(15)
    model_name = store_model(recognizer.gallery.path, small_model)
    wait_until(lambda: api.get("/api/status").json()["model"] == model_name)
    assert api.post(f"/api/recordings/{recording_id}/finish").json()["added"] == len(get_shot_ids(api)["mug"]) > 0
    assert api.get("/api/status").json()["model"] == model_name


def test_enrolling_through_a_service_keeps_the_stored_settings(recognizer, synthetic_clips, synthetic_frames):
    recognizer.enroll("gear", synthetic_frames["gear"][0])
    stored_settings = recognizer.gallery.read_snapshot().settings
    settings = Settings(
        gallery=recognizer.gallery.path,
        tolerance=0.5,
        matcher="prototype",
        cameras={"a": {"source": str(synthetic_clips["gear"])}},
    )
    with create_monitor(settings, console=True) as monitor:
        monitor.recognizer.enroll("mug", synthetic_frames["mug"][0])
        assert monitor.recognizer.threshold == 0.5
    assert list(recognizer.classes()) == ["gear", "mug"]
    assert recognizer.gallery.read_snapshot().settings == stored_settings
