"""Idempotency keys, undo, preconditions, batches and the feed, over HTTP."""

import gc
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from gallery.helpers import hold_lock
from live.color_detector import draw_frame, enroll_colors
from live.helpers import TIMEOUT_SECONDS, encode_jpeg, wait_until
from server.helpers import get_shot_ids

from edgefsl import Recognizer
from edgefsl.gallery.undo import DeletedShots
from edgefsl.server import edits, idempotency
from edgefsl.server.gallery_warnings import WarningCache


def test_a_key_applies_a_write_once_and_undoes_it_once(server, recognizer, synthetic_frames, monkeypatch):
    monkeypatch.setattr(idempotency, "_DUPLICATE_WAIT_SECONDS", 0.01)
    api, jpeg = server.api, encode_jpeg(synthetic_frames["mug"][0])

    def post_image(content=jpeg, key="a", **headers):
        return api.post("/api/photos?name=mug", content=content, headers={"Idempotency-Key": key, **headers})

    with socket.create_connection(("127.0.0.1", api.base_url.port)) as connection:  # an upload that breaks off
        headers = "Host: localhost\r\nIdempotency-Key: a\r\nContent-Length: 99"
        connection.sendall(f"POST /api/photos?name=mug HTTP/1.1\r\n{headers}\r\n\r\npart".encode())
    with ThreadPoolExecutor(2) as executor, hold_lock(recognizer.gallery.path, "BEGIN EXCLUSIVE"):
        attempts = [executor.submit(post_image) for _ in range(2)]
        duplicate = wait_until(lambda: next((attempt for attempt in attempts if attempt.done()), None)).result()
        assert (duplicate.status_code, duplicate.headers["Retry-After"]) == (409, "1")
    (first,) = (response for attempt in attempts if (response := attempt.result()).is_success)
    assert post_image().json() == first.json() and recognizer.classes()["mug"] == 1
    assert post_image(jpeg + b"0").status_code == post_image(key="a b").status_code == 422
    assert post_image(key="b", **{"Server-Instance": "earlier"}).status_code == 412
    assert api.post("/api/undo", content=iter([b" " * 200_000]), headers={"Idempotency-Key": "c"}).status_code == 413

    for _ in range(2):
        assert api.post("/api/undo", json={"key": "a"}).status_code == 204
    assert post_image().is_success and "mug" not in recognizer.classes()
    assert [(edit["summary"], edit["undone"]) for edit in api.get("/api/edits").json()] == [
        ("Added 1 shot to “mug”", True)
    ]
    assert api.delete("/api/classes?name=gear").is_success and len(api.get("/api/edits").json()) == 1


def test_an_expired_edit_leaves_no_copy_of_its_shots(enrolled_recognizer, start_monitor, monkeypatch):
    def count_copies():
        gc.collect()
        return sum(type(value) is DeletedShots for value in gc.get_objects())

    monkeypatch.setattr(edits, "UNDO_SECONDS", 0.1)
    api, initial_count = start_monitor(console={}).api, count_copies()
    assert api.delete("/api/classes?name=gear", headers={"Idempotency-Key": "a"}).headers["Edit-Summary"]
    wait_until(lambda: count_copies() <= initial_count)
    assert api.post("/api/undo", json={"key": "a"}).status_code == 404


def test_a_failed_precondition_or_invalid_request_changes_nothing(server, recognizer, camera, synthetic_frames):
    api, jpeg = server.api, encode_jpeg(synthetic_frames["mug"][0])
    zone = {"name": "left", "box": [0, 0, 99, 99]}
    camera.set_frames(synthetic_frames["mug"][0])
    item_path = f"/api/review/{wait_until(lambda: api.get('/api/review').json())[0]['id']}"
    batch_path = f"/api/batches/{api.post('/api/batches').json()['id']}"
    assert api.put("/api/zones", json=zone).is_success
    assert api.put(f"{batch_path}/photos?index=0&name=mug", content=jpeg).is_success
    revision = recognizer.gallery.get_revision()
    for expected_status, request, body in [
        (409, "DELETE /api/classes?name=gear&version=0", None),
        (409, "DELETE /api/background?version=0", None),
        (409, f"DELETE /api/shots/{get_shot_ids(api)['gear'][0]}?version=0", None),
        (409, "PATCH /api/classes?name=gear&version=0", {"name": "cog"}),
        (409, "PATCH /api/classes?name=gear", {"name": "cog", "merge": True, "version": "0"}),
        (409, "PUT /api/zones", zone | {"box": [1, 1, 99, 99], "move": False}),
        (409, "DELETE /api/zones?name=left&box=1,1,99,99", None),
        (409, f"POST {item_path}", {"name": "cog", "existing": True}),
        (404, f"GET {item_path}/picture?view=1", None),
        (409, f"PUT {batch_path}/photos?index=0&name=cog", jpeg),
        (422, f"PUT {batch_path}/photos?index=1000&name=mug", jpeg),
        (422, f"PUT {batch_path}/photos?index=1&name=mug", bytes(200_000)),
        (404, "POST /api/batches/0/finish", None),
        (409, "POST /api/stills", {}),
        (404, "POST /api/stills/0/objects", {"name": "mug", "box": [0, 0, 9, 9]}),
        (422, "POST /api/recordings/0/finish?end=nan", None),
        (404, "GET /api/feed?camera=missing", None),
    ]:
        response = api.request(*request.split(), **{"json" if isinstance(body, dict) else "content": body})
        assert (response.status_code, bool(response.json()["detail"])) == (expected_status, True), request
    recording_id = api.post("/api/recordings", json={"name": "mug"}).json()["id"]
    assert "no frame" in api.post(f"/api/recordings/{recording_id}/finish?end=-1").json()["detail"]
    assert recognizer.gallery.get_revision() == revision


def test_the_feed_and_the_counting_go_on_during_a_refit(color_detector, recognizer, start_monitor, camera, monkeypatch):
    def read_feed():
        line, _, jpeg = server.api.get("/api/feed").content.partition(b"\n")
        assert jpeg[:2] in (b"\xff\xd8", b"")
        return json.loads(line)

    def list_labels():
        return [tracked["label"] for tracked in (read_feed()["frame"] or {"objects": []})["objects"]]

    monkeypatch.setattr(WarningCache, "request_update", lambda _: None)  # the check needs the real detector
    camera.set_frames(draw_frame(("red", 100, 70)))
    server, refit_allowed, get_detector = (
        start_monitor(console={}, detect=True),
        threading.Event(),
        Recognizer.get_detector,
    )
    wait_until(lambda: list_labels() == ["red"])
    monkeypatch.setattr(
        Recognizer, "get_detector", lambda self: refit_allowed.wait(TIMEOUT_SECONDS) and get_detector(self)
    )
    try:
        enroll_colors(recognizer, {"blue": "blue"})
        camera.set_frames(draw_frame(("blue", 200, 70)))
        wait_until(lambda: list_labels() == [None])
        assert (feed := read_feed())["stored_revision"] > feed["status"]["gallery_revision"]
    finally:
        refit_allowed.set()
    wait_until(lambda: list_labels() == ["blue"])
