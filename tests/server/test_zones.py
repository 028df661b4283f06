import cv2
import pytest
from live.helpers import NetworkCamera, encode_jpeg, wait_until
from server.helpers import get_shot_ids, get_zone_boxes

from edgefsl import Zone
from edgefsl.gallery.schema import LEGACY_SOURCE_ID
from edgefsl.gallery.shots import decode_shot
from edgefsl.live.settings import MAX_ZONES

LEFT_BOX, RIGHT_BOX = [0, 0, 60, 90], [100, 50, 120, 80]
WHOLE_FRAME = {None: None}


@pytest.fixture
def api(enrolled_recognizer, camera, stack, serve_sources, synthetic_frames):
    """A client of a server with the cameras `left` and `right`, whose frames have the same size."""
    right_camera = stack.enter_context(NetworkCamera().serve_stream())
    right_camera.set_frames(synthetic_frames["board"][0])
    return serve_sources(left=camera.url, right=right_camera.url)


def put_zone(api, camera_name, zone_name, box):
    return api.put("/api/zones", json={"name": zone_name, "box": box, "camera": camera_name}).status_code


def wait_for_zones(api, **expected_zones):
    wait_until(lambda: get_zone_boxes(api) == expected_zones, lambda: get_zone_boxes(api))


def enroll_and_get_aspect_ratio(api, jpeg, **query):
    api.post("/api/photos", params={"name": "upload", **query}, content=jpeg).raise_for_status()
    height, width, _ = decode_shot(api.get(f"/api/shots/{get_shot_ids(api)['upload'][-1]}").content).shape
    return pytest.approx(width / height, rel=0.02)


def test_zone_belongs_to_one_camera(api):
    assert put_zone(api, "left", "zone-1", LEFT_BOX) == 204
    wait_for_zones(api, left={"zone-1": LEFT_BOX}, right=WHOLE_FRAME)
    assert api.delete("/api/zones?name=zone-1&camera=right").status_code == 404
    assert put_zone(api, "right", "zone-1", RIGHT_BOX) == 204
    wait_for_zones(api, left={"zone-1": LEFT_BOX}, right={"zone-1": RIGHT_BOX})
    assert api.delete("/api/zones?name=zone-1").status_code == 204
    wait_for_zones(api, left=WHOLE_FRAME, right={"zone-1": RIGHT_BOX})


def test_deleting_a_format_1_zone_affects_one_camera(api, recognizer, synthetic_frames):
    frame_size = synthetic_frames["gear"][0].shape[1::-1]
    zones = [Zone("a", *LEFT_BOX, frame_size), Zone("b", *RIGHT_BOX, frame_size)]
    recognizer.gallery.add_shots([], zones=zones, source_id=LEGACY_SOURCE_ID)
    both_zones = {"a": LEFT_BOX, "b": RIGHT_BOX}
    wait_for_zones(api, left=both_zones, right=both_zones)
    assert put_zone(api, "left", "b", LEFT_BOX) == 204
    wait_for_zones(api, left={"a": LEFT_BOX, "b": LEFT_BOX}, right=both_zones)
    assert [api.delete("/api/zones", params={"name": name}).status_code for name in "ab"] == [204, 204]
    wait_for_zones(api, left=WHOLE_FRAME, right=both_zones)


def test_zone_limit_applies_to_each_camera(api):
    assert {put_zone(api, "left", f"zone-{index}", LEFT_BOX) for index in range(MAX_ZONES)} == {204}
    assert put_zone(api, "left", "extra", LEFT_BOX) == 409
    assert put_zone(api, "left", "zone-0", RIGHT_BOX) == 204
    assert put_zone(api, "right", "extra", RIGHT_BOX) == 204


def test_upload_is_cropped_only_if_the_request_names_a_zone(api, recognizer, synthetic_frames):
    frame = synthetic_frames["gear"][1]
    jpeg, enlarged_jpeg = encode_jpeg(frame), encode_jpeg(cv2.resize(frame, None, fx=2, fy=2))
    whole_match = api.post("/api/match", content=jpeg).json()
    put_zone(api, "left", "zone-1", LEFT_BOX)
    put_zone(api, "right", "zone-1", RIGHT_BOX)
    stored_zones = recognizer.gallery.read_snapshot().zones
    assert api.post("/api/match", content=jpeg).json() == whole_match
    assert api.post("/api/match?whole_frame=true", content=jpeg).json() == whole_match
    zone_match = api.post("/api/match?zone=zone-1", content=jpeg).json()
    assert (whole_match["label"], zone_match["label"], zone_match["zone"]) == ("gear", None, "zone-1")

    assert enroll_and_get_aspect_ratio(api, jpeg) == frame.shape[1] / frame.shape[0]
    assert enroll_and_get_aspect_ratio(api, jpeg, zone="zone-1") == 60 / 90
    assert enroll_and_get_aspect_ratio(api, enlarged_jpeg, zone="zone-1", camera="right") == 120 / 80
    assert recognizer.gallery.read_snapshot().zones == stored_zones


def test_zones_from_settings_are_read_only_and_can_be_named(enrolled_recognizer, start_monitor, synthetic_frames):
    server = start_monitor(console={}, zones={"a": [0, 0, 99, 99], "b": [9, 9, 99, 50]})
    server.events.wait_for_event("label")
    api, gallery = server.api, enrolled_recognizer.gallery
    assert put_zone(api, "bench", "c", LEFT_BOX) == api.delete("/api/zones?name=a").status_code == 409
    assert "a, b" in api.post("/api/recordings", json={"name": "x"}).json()["detail"]
    recording_id = api.post("/api/recordings", json={"background": True, "zone": "b"}).json()["id"]
    assert api.post(f"/api/recordings/{recording_id}/finish").status_code == 200
    assert decode_shot(gallery.read_shot_image(get_shot_ids(api)[None][0])).shape == (50, 99, 3)
    assert enroll_and_get_aspect_ratio(api, encode_jpeg(synthetic_frames["mug"][0]), zone="b") == 99 / 50
    assert not gallery.read_snapshot().zones
