"""Objects and counts in the status, the metrics and the video stream."""

import cv2
import numpy as np
from live.color_detector import draw_frame
from live.helpers import wait_until
from server.helpers import get_metric_samples

from edgefsl.imaging.drawing import get_label_color
from edgefsl.imaging.jpeg_stream import split_jpegs


def test_status_metrics_and_video_show_the_objects(color_detector, start_monitor, camera):
    def get_counts(metric_name):
        return {labels["label"]: value for labels, value in get_metric_samples(server.api, metric_name)}

    camera.set_frames(draw_frame(("red", 100, 70), ("blue", 200, 70)))
    server = start_monitor(console={}, detect=True)
    server.events.wait_for_event("counts", current=2)
    wait_until(lambda: len(server.camera.frame_state.objects) == 2)
    (status,) = server.api.get("/api/status").json()["cameras"]
    assert [(tracked["label"], round(tracked["box"][0], -1)) for tracked in status["objects"]] == [
        ("red", 100),
        (None, 200),
    ]
    assert get_counts("edgefsl_objects_current") == {"green": 0, "red": 1, "": 1}
    assert get_metric_samples(server.api, "edgefsl_label") == []
    with server.api.stream("GET", "/api/video") as stream:
        image = cv2.imdecode(np.frombuffer(next(split_jpegs(stream.iter_bytes())), np.uint8), cv2.IMREAD_COLOR)
    assert (abs(image[50:70].astype(int) - get_label_color("red")).max(axis=2) < 40).sum() > 100  # the caption

    camera.set_frames(draw_frame(("blue", 200, 70)))
    server.events.wait_for_event("counts", current=1, total=1)
    assert get_counts("edgefsl_objects_total") == {"green": 0, "red": 1, "": 0}
    counts = server.api.get("/api/status").json()["cameras"][0]["zones"][0]["counts"]
    assert (counts["current"], counts["total"], counts["classes"][1]) == (
        1,
        1,
        {"label": "red", "current": 0, "total": 1},
    )
