"""Guided enrollment from a real HTTP stream, in a real terminal."""

import itertools
import os
import pty
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import pytest
from media import read_frames


@pytest.fixture
def stream_url(synthetic_clips):
    jpegs = [cv2.imencode(".jpg", frame)[1].tobytes() for frame in read_frames(synthetic_clips["gear"])]

    class MjpegHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(ConnectionError):
                for jpeg in itertools.islice(itertools.cycle(jpegs), 3000):
                    header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    self.wfile.write(header.encode() + jpeg + b"\r\n")
                    time.sleep(0.04)

    with ThreadingHTTPServer(("127.0.0.1", 0), MjpegHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://admin:hunter2@127.0.0.1:{server.server_port}/video"
        server.shutdown()


def test_a_stream_is_previewed_in_the_terminal_and_enrolled(stream_url, recognizer, synthetic_frames):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "edgefsl", "enroll", "--source", stream_url, "--no-background", "--seconds", "2"]
    environment = os.environ | {"TERM": "xterm-256color", "DISPLAY": "", "WAYLAND_DISPLAY": "", "NO_COLOR": ""}
    with subprocess.Popen(command, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd, env=environment) as process:
        os.close(slave_fd)
        os.write(master_fd, b"gear\n")
        terminal_output = b""
        with suppress(OSError):
            while chunk := os.read(master_fd, 1 << 16):
                terminal_output += chunk
    os.close(master_fd)
    assert process.returncode == 0
    for expected_text in ("Class name:", "▀", "Starting in 3", "Starting in 1", "Recording", "12 shots added"):
        assert expected_text.encode() in terminal_output
    assert recognizer.match(synthetic_frames["gear"][1]).label == "gear"
    assert b"hunter2" not in terminal_output + recognizer.gallery.path.read_bytes()


def test_a_stream_without_a_terminal_skips_the_background_steps(stream_url, cli):
    result = cli("enroll", "gear", "--source", stream_url, "--seconds", 1, "--shots", 3, "--json")
    assert [record["name"] for record in result.records] == ["gear"]
    assert ("background steps are skipped" in result.stderr, "Clear the scene" in result.stderr) == (True, False)
