import json
import re
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import cv2
import numpy as np
from live.helpers import encode_jpeg, run_http_server, wait_until
from media import write_png_header
from server.helpers import get_metric_samples, get_shot_ids

from edgefsl.server import recording, review, review_capture

SPECIAL_CHARACTER_NAME = '../a/#?"\\&'
HTTP_API_DOC = Path(__file__).parents[2] / "docs" / "http-api.md"


def test_status_health_and_frame_follow_the_camera(server, camera, synthetic_frames):
    api = server.api
    (zone,) = api.get("/api/status").json()["cameras"][0]["zones"]
    assert (zone["zone"], zone["label"], api.get("/healthz").status_code) == (None, "gear", 200)
    frame = cv2.imdecode(np.frombuffer(api.get("/api/picture").content, np.uint8), cv2.IMREAD_COLOR)
    assert cv2.absdiff(frame, synthetic_frames["gear"][0]).mean() < 5
    camera.mode = "off"
    server.events.wait_for_event("label", reason="camera")
    status_codes = [api.get(path).status_code for path in ("/healthz", "/api/picture", "/api/status", "/metrics")]
    assert status_codes == [503, 503, 200, 200]
    assert get_metric_samples(api, "edgefsl_camera_outages_total") == [({"camera": "bench"}, 1)]


def test_event_stream_matches_the_other_sinks_and_closes_at_shutdown(server, camera, synthetic_frames):
    wait_until(lambda: server.monitor.sinks[-1].delivered_count == len(server.events))
    initial_count = len(server.events)
    with (
        server.api.stream("GET", "/api/events") as new_stream,
        server.api.stream("GET", "/api/events?recent=true") as full_stream,
    ):
        camera.set_frames(synthetic_frames["board"][0])
        server.events.wait_for_event("label", label="board")
        server.stop()
        received = [
            [json.loads(line.removeprefix("data:")) for line in stream.iter_lines() if line.startswith("data:")]
            for stream in (new_stream, full_stream)
        ]
    assert received == [server.events[initial_count:], server.events]


def test_name_with_special_characters_works_in_every_route(server, synthetic_frames):
    api, name, jpeg = server.api, SPECIAL_CHARACTER_NAME, encode_jpeg(synthetic_frames["mug"][0])
    assert api.post("/api/photos", params={"name": name}, content=jpeg).json()["added"] == 1
    assert api.post("/api/match", content=jpeg).json()["label"] == name
    assert [warning["name"] for warning in api.get("/api/warnings").json() if warning["few_views"]][:1] == [name]
    assert api.patch("/api/classes?name=gear", json={"name": name}).status_code == 409
    assert api.patch("/api/classes?name=gear", json={"name": name, "merge": True}).status_code == 204
    server.events.wait_for_event("label", label=name)
    assert get_metric_samples(api, "edgefsl_label") == [({"camera": "bench", "zone": "", "label": name}, 1)]
    first_id, *other_ids = get_shot_ids(api)[name]
    assert api.get(f"/api/shots/{first_id}").headers["content-type"] == "image/jpeg"
    assert api.delete(f"/api/shots/{first_id}").status_code == 204
    assert get_shot_ids(api)[name] == other_ids
    assert api.delete("/api/classes", params={"name": name}).status_code == 204
    assert list(get_shot_ids(api)) == ["board", None]


def test_status_and_metrics_distinguish_reserved_class_names_from_no_label(server, recognizer):
    def get_labels():
        (zone,) = server.api.get("/api/status").json()["cameras"][0]["zones"]
        ((metric_labels, _),) = get_metric_samples(server.api, "edgefsl_label")
        return zone["label"], metric_labels["label"]

    for old_name, new_name in [("gear", "unknown"), ("unknown", "None"), ("None", "unavailable")]:
        recognizer.rename(old_name, new_name)
        server.events.wait_for_event("label", label=new_name)
        assert get_labels() == (new_name, new_name)
    recognizer.delete("unavailable")
    server.events.wait_for_event("label", label=None)
    assert get_labels() == (None, "")


def test_recording_is_enrolled_only_if_finished(server, camera, synthetic_frames, monkeypatch):
    api, initial_shot_ids = server.api, get_shot_ids(server.api)
    camera.set_frames(*synthetic_frames["mug"])

    def start_recording():
        return f"/api/recordings/{api.post('/api/recordings', json={'name': 'mug'}).json()['id']}"

    replaced_path, discarded_path = start_recording(), start_recording()
    assert api.delete(discarded_path).status_code == 204
    assert [api.post(f"{path}/finish").status_code for path in (replaced_path, discarded_path)] == [404, 404]
    with monkeypatch.context() as patch:
        patch.setattr(recording, "MAX_SECONDS", 0.1)
        patch.setattr(recording, "_FINISH_TIMEOUT_SECONDS", 0)
        expired_path = start_recording()
        wait_until(lambda: all(thread.name != "recording" for thread in threading.enumerate()))
        assert "not finished in time" in api.post(f"{expired_path}/finish").json()["detail"]
    assert get_shot_ids(api) == initial_shot_ids
    finished_path = start_recording()
    server.wait_frames(30)
    assert api.post(f"{finished_path}/finish").json()["added"] == len(get_shot_ids(api)["mug"]) > 1
    server.events.wait_for_event("label", label="mug")


def test_review_queue_is_bounded_and_omits_duplicates_and_resolved_crops(server, camera, synthetic_frames, monkeypatch):
    monkeypatch.setattr(review, "MAX_ITEMS", 3)
    monkeypatch.setattr(review_capture, "_CAPTURE_INTERVAL_SECONDS", 0)
    api = server.api

    def list_item_ids():
        return [item["id"] for item in api.get("/api/review").json()]

    camera.set_frames(synthetic_frames["mug"][0])
    server.events.wait_for_event("label", label=None)
    (item_id,) = wait_until(list_item_ids)
    assert api.post(f"/api/review/{item_id}", json={"background": True}).json()["added"] == 1
    assert api.post(f"/api/review/{item_id}", json={"background": True}).status_code == 404
    server.wait_frames(30)
    assert (list_item_ids(), len(get_shot_ids(api)[None])) == ([], 1)
    assert api.delete("/api/background").status_code == 204
    camera.set_frames(*synthetic_frames["mug"], *(255 - frame for frame in synthetic_frames["mug"]))
    wait_until(lambda: max(list_item_ids(), default=0) > item_id + 5)
    assert len(list_item_ids()) == 3


def test_url_secrets_reach_no_response_and_no_stored_data(
    enrolled_recognizer, camera, stack, serve_sources, synthetic_frames
):
    class NotFoundHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    failing_port = stack.enter_context(run_http_server(NotFoundHandler))
    camera.set_frames(synthetic_frames["mug"][0])
    api = serve_sources(
        online=f"{camera.url}/hunter2?key=hunter2",
        failing=f"http://admin:hunter2@127.0.0.1:{failing_port}/hunter2/video?key=hunter2",
    )
    item_id = wait_until(lambda: api.get("/api/review").json())[0]["id"]
    recording_id = api.post("/api/recordings", json={"name": "mug"}).json()["id"]
    zone = {"name": "left", "box": [0, 0, 99, 99]}
    responses = [
        api.post(f"/api/review/{item_id}", json={"name": "mug"}),
        api.post(f"/api/recordings/{recording_id}/finish"),
        api.put("/api/zones", json=zone),
        *(api.get(path) for path in ("/api/status", "/metrics", "/api/warnings", "/api/review")),
        api.delete("/api/zones?name=missing"),
        api.get("/api/picture?camera=failing"),
        api.put("/api/zones", json=zone | {"camera": "failing"}),
        api.post("/api/recordings", json={"name": "mug", "camera": "failing"}),
    ]
    assert [response.status_code for response in responses] == [200, 200, 204, 200, 200, 200, 200, 404, 503, 503, 503]
    assert api.get("/api/status").json()["cameras"][1]["source"] == f"http://127.0.0.1:{failing_port}"
    with api.stream("GET", "/api/events?recent=true&status=true") as stream:
        text = next(stream.iter_text()) + "".join(response.text for response in responses)
    assert not re.search("hunter2|admin|/video", text)
    assert not re.search(b"hunter2|admin|/video", enrolled_recognizer.gallery.path.read_bytes())


def test_invalid_requests_return_a_reason_and_change_nothing(server, recognizer, synthetic_frames, tmp_path):
    jpeg, revision = encode_jpeg(synthetic_frames["mug"][0]), recognizer.gallery.get_revision()
    oversized_png = write_png_header(tmp_path / "oversized.png", 100_000).read_bytes()
    for expected_status, expected_text, request, body in [
        (422, "the upload is damaged, or not a", "POST /api/photos?name=x", b"text"),
        (422, "damaged", "POST /api/photos?name=x", jpeg[:900]),
        (422, "250 megapixels", "POST /api/photos?name=x", oversized_png),
        (422, "exactly one of", "POST /api/photos", jpeg),
        (422, "empty", "POST /api/photos?name=%20", jpeg),
        (404, "no zone", "POST /api/photos?name=x&zone=z", jpeg),
        (404, "no zone", "POST /api/match?zone=z&camera=bench", jpeg),
        (404, "no camera", "POST /api/match?zone=z&camera=y", jpeg),
        (422, "200 characters", "POST /api/recordings", {"name": "x" * 201}),
        (422, "exactly one of", "POST /api/recordings", {"name": "x", "background": True}),
        (404, "no camera", "POST /api/recordings", {"name": "x", "camera": "y"}),
        (422, "outside", "PUT /api/zones", {"name": "z", "box": [0, 0, 9999, 9]}),
        (422, "box", "PUT /api/zones", {"name": "z", "box": [0, 0, 9]}),
        (404, "no zone", "DELETE /api/zones?name=z", None),
        (404, "no class", "DELETE /api/classes?name=z", None),
        (422, "control character", "PATCH /api/classes?name=gear", {"name": "a\nb"}),
        (404, "no shot", "DELETE /api/shots/999", None),
        (422, "shot_id", f"GET /api/shots/{10**30}", None),
    ]:
        response = server.api.request(*request.split(), **{"json" if isinstance(body, dict) else "content": body})
        assert response.status_code == expected_status, (request, response.text)
        assert expected_text in response.json()["detail"], request
    assert recognizer.gallery.get_revision() == revision


def test_docs_list_exactly_the_routes_and_metrics(server):
    doc = HTTP_API_DOC.read_text()
    paths = server.api.get("/openapi.json").json()["paths"]
    routes = {(method.upper(), re.sub(r"{\w+}", "ID", path)) for path in paths for method in paths[path]}
    assert set(re.findall(r"^\| `([A-Z]+) ([\w/]+)", doc, re.M)) == routes
    metric_cells = re.findall(r"^\| [^|]+ \| (.+) \|$", doc.partition("## Metrics")[2], re.M)
    metric_names = re.findall(r"^# TYPE edgefsl_(\w+)", server.api.get("/metrics").text, re.M)
    assert set(re.findall(r"`(\w+)`", " ".join(metric_cells))) == set(metric_names)


def test_released_operation_ids_are_unchanged(server):
    paths = server.api.get("/openapi.json").json()["paths"]
    operation_ids = {operation["operationId"] for methods in paths.values() for operation in methods.values()}
    assert operation_ids >= set(
        "health get_metrics get_status get_events get_picture get_video set_zone delete_zone start_recording "
        "finish_recording discard_recording add_photo match_photo list_review get_review_picture file_review "
        "dismiss_review list_classes rename_class delete_class delete_background get_shot delete_shot "
        "list_warnings".split()
    )
