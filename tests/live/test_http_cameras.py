"""Snapshot URLs, corrupt frames and slow cameras, against a loopback server."""

import base64
import itertools
import random
import subprocess
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import pytest
from live.helpers import encode_jpeg, require_executable, run_http_server, wait_until

from edgefsl import InputError, SourceError
from edgefsl.imaging.jpeg_stream import split_jpegs
from edgefsl.imaging.video_source import VideoSource

MULTIPART = "multipart/x-mixed-replace; boundary=frame"


@pytest.fixture
def jpegs(synthetic_frames):
    return [encode_jpeg(image) for image in synthetic_frames["gear"][:7]]


@pytest.fixture
def serve_camera(stack):
    def start_server(images, content_type=MULTIPART, interval=0.03, challenge="Basic"):
        image_cycle = itertools.cycle(images)
        expected = {"Basic": base64.b64encode(b"admin:hunter/2").decode(), "Digest": 'Digest username="admin"'}

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                is_authorized = expected[challenge] in self.headers.get("Authorization", "")
                self.send_response(200 if is_authorized else 401)
                self.send_header("WWW-Authenticate", f'{challenge} realm="camera", nonce="1"')
                self.send_header("Content-Type", content_type)
                self.end_headers()
                with suppress(ConnectionError):
                    if is_authorized and content_type != MULTIPART:
                        self.wfile.write(next(image_cycle))
                    while is_authorized and content_type == MULTIPART:
                        self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%b\r\n" % next(image_cycle))
                        time.sleep(interval)

        return f"http://admin:hunter%2F2@127.0.0.1:{stack.enter_context(run_http_server(Handler))}/hunter3/image.jpg"

    return start_server


def get_camera_states(running):
    return [event["state"] for event in running.events if event["event"] == "camera"]


@pytest.mark.parametrize(("content_type", "challenge"), [("image/jpeg", "Basic"), ("text/plain", "Digest")])
def test_a_snapshot_url_is_a_live_camera(
    enrolled_recognizer, start_monitor, serve_camera, jpegs, content_type, challenge
):
    running = start_monitor(source=serve_camera(jpegs, content_type, challenge=challenge))
    running.events.wait_for_event("label", label="gear")
    running.wait_frames(3)
    assert get_camera_states(running) == ["online"]
    assert "hunter" not in str(running.events)


@pytest.mark.parametrize("content_type", [MULTIPART, "image/jpeg"])
def test_corrupt_frames_are_counted_and_the_camera_stays_online(
    enrolled_recognizer, start_monitor, serve_camera, jpegs, content_type
):
    corrupt = [bytes(3000), jpegs[0][: len(jpegs[0]) // 2]]
    running = start_monitor(source=serve_camera([jpegs[0], corrupt[0], jpegs[1], corrupt[1], *jpegs[2:]], content_type))
    running.events.wait_for_event("label", label="gear")
    wait_until(lambda: running.camera.reader.damaged_frame_count >= 2)
    running.stop()
    assert get_camera_states(running) == ["online"]
    assert sum(event["count"] for event in running.events if event["event"] == "damaged") >= 2


@pytest.mark.parametrize("failure", ["disconnect", "truncated body", "server error"])
def test_a_snapshot_url_whose_first_request_fails_is_still_live(stack, jpegs, failure):
    request_indices = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            current_failure = failure if next(request_indices) == 0 else None
            if current_failure == "disconnect":
                return
            self.send_response(503 if current_failure == "server error" else 200)
            self.send_header("Content-Type", "image/jpeg")
            self.send_header("Content-Length", str(len(jpegs[0])))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(jpegs[0][:500] if current_failure else jpegs[0])

    with VideoSource(f"http://127.0.0.1:{stack.enter_context(run_http_server(Handler))}/image.jpg") as source:
        assert source.is_live
        assert len(list(itertools.islice(source, 3))) == 3


def test_a_camera_slower_than_lost_after_gets_a_label(enrolled_recognizer, start_monitor, serve_camera, jpegs):
    running = start_monitor(source=serve_camera(jpegs, interval=1.5), lost_after=0.5)
    running.events.wait_for_event("label", label="gear")
    assert get_camera_states(running) == ["online"]


def test_errors_name_the_cause_and_not_the_path(serve_camera, jpegs):
    url = serve_camera(jpegs)
    with pytest.raises(SourceError, match=r"^http://127.0.0.1:\d+ did not open: HTTP status 401"):
        VideoSource(url.replace("admin", "guest"))
    with pytest.raises(InputError, match=r"only to a video file, and http://127.0.0.1:\d+ is live"):
        VideoSource(url, start_time=1)


@pytest.mark.parametrize("seed", range(5))
def test_jpegs_with_thumbnails_are_split_at_any_chunk_boundary(jpegs, synthetic_frames, seed):
    thumbnail = encode_jpeg(synthetic_frames["gear"][0][:16, :16])
    images = [jpeg[:2] + b"\xff\xe1" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail + jpeg[2:] for jpeg in jpegs]
    stream = b"".join(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%b\r\n" % image for image in images)
    offsets = [0, *sorted(random.Random(seed).sample(range(len(stream)), len(stream) // 5**seed // 2)), len(stream)]
    assert list(split_jpegs(stream[start:end] for start, end in itertools.pairwise(offsets))) == images


def test_a_corrupt_packet_does_not_end_a_stream_that_ffmpeg_reads(stack):
    arguments = "-v error -f lavfi -i testsrc2=s=320x240:r=15:d=4 -c:v libx264 -preset ultrafast -g 10 -f flv -"
    data = subprocess.run([require_executable("ffmpeg"), *arguments.split()], check=True, capture_output=True).stdout
    offset = 13  # of the first FLV tag
    for _ in range(30):
        offset += 15 + int.from_bytes(data[offset + 1 : offset + 4], "big")
    data = data[: offset + 16] + b"\x7f\xff\xff\xff" + data[offset + 20 :]  # an invalid NAL unit size

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(data)

    with VideoSource(f"http://127.0.0.1:{stack.enter_context(run_http_server(Handler))}/live") as source:
        assert source.is_live
        assert (len(list(source)), source.damaged_frame_count) == (59, 1)
