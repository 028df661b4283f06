"""`POST /api/detect`."""

from media import write_images

from edgefsl import Zone
from edgefsl.imaging.source_spec import get_source_id
from edgefsl.imaging.sprites import draw_scene
from edgefsl.server.security import MAX_JSON_BYTES


def test_an_upload_gets_the_detections_of_the_command_line(scene_recognizer, serve_sources, camera, cli, tmp_path):
    (path,) = write_images(tmp_path / "new", [draw_scene(["gear", "circuit board"] * 4, seed=10)[0]])
    scene_recognizer.gallery.store_zone(Zone("left", 0, 0, 200, 300, (400, 300)), get_source_id(camera.url))
    api, body = serve_sources(bench=camera.url), path.read_bytes() + bytes(MAX_JSON_BYTES)  # over other routes' limit
    detections = api.post("/api/detect", content=body).json()["detections"]
    assert detections == cli("detect", path, "--json").records[0]["detections"] and len(detections) == 8
    expected = [found for found in detections if found["box"][0] + found["box"][2] / 2 < 320]
    assert api.post("/api/detect?zone=left&camera=bench", content=body).json()["detections"] == expected
    assert 0 < len(expected) < 8

    for query, content, status, message in [
        ("", b"text", 422, "the upload is damaged"),
        ("?zone=right", body, 404, "no zone"),
        ("?zone=left&camera=other", body, 404, "no camera"),
    ]:
        response = api.post(f"/api/detect{query}", content=content)
        assert response.status_code == status and message in response.json()["detail"]
    schemas = api.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["Detection"]["required"] == list(detections[0]) == ["box", "label", "nearest", "score"]
