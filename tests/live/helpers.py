"""Test helpers: a network camera, server processes, the edgefsl process, and polling."""

import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest

from edgefsl.live.sinks.base import Sink

TIMEOUT_SECONDS = 60  # only a failing test waits this long


def wait_until(condition, describe_state=lambda: ""):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out. {describe_state()}"
        time.sleep(0.02)
    return result


def require_executable(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}: see .ci/setup-live")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def store_zones(recognizer, zones, source_id):
    recognizer.gallery.add_shots([], zones=zones, source_id=source_id)


def encode_jpeg(image):
    return cv2.imencode(".jpg", image)[1].tobytes()


@contextmanager
def run_http_server(handler):
    handler.log_message = lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_port
        server.shutdown()


class Daemon:
    """A server process that can be killed and restarted on the same port."""

    def __init__(self, command, port=None):
        self.command, self.port, self.process = [*map(str, command)], port, None

    def start(self):
        self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL)
        wait_until(lambda: self.port is None or self._is_listening())
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        assert self.process.poll() is None, f"{self.command} ended"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0


class NetworkCamera:
    """Motion JPEG over HTTP. `mode` is "on", "off" (closes connections), "silent" (sends nothing) or "frozen"."""

    def __init__(self):
        self.mode, self.connections, self.url, self._jpegs = "on", 0, None, []

    def set_frames(self, *images):
        """Stream `images` in a loop with sensor noise, since bit-identical frames indicate a frozen camera."""
        noises = np.random.default_rng(0).integers(0, 4, (max(7, 2 * len(images)), *images[0].shape), np.uint8)
        self._jpegs = [encode_jpeg(cv2.add(images[i // 2 % len(images)], noise)) for i, noise in enumerate(noises)]

    def stream_frames(self, handler):
        self.connections += 1
        if self.mode == "off":
            return
        handler.send_response(200)
        handler.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        handler.end_headers()
        with suppress(ConnectionError):
            for index in itertools.takewhile(lambda _: self.mode != "off", itertools.count()):
                jpegs = self._jpegs
                jpeg = jpegs[0 if self.mode == "frozen" else index % len(jpegs)]
                if self.mode != "silent":
                    part_header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    handler.wfile.write(part_header.encode() + jpeg + b"\r\n")
                time.sleep(0.03)

    @contextmanager
    def serve_stream(self):
        class Handler(BaseHTTPRequestHandler):
            do_GET = lambda handler: self.stream_frames(handler)  # noqa: E731

        with run_http_server(Handler) as port:
            self.url = f"http://admin:hunter2@127.0.0.1:{port}/video"
            yield self
            self.mode = "off"


class EventLog(list):
    """Events in order of arrival."""

    _next_index = 0

    def wait_for_event(self, kind, **fields):
        """Wait for a matching event after the one that the previous call returned."""

        def find_event():
            for index in range(self._next_index, len(self)):
                if self[index].items() >= {"event": kind, **fields}.items():
                    self._next_index = index + 1
                    return self[index]
            return None

        return wait_until(find_event, lambda: f"No {kind} {fields} in {self[self._next_index :]}")

    def get_labels(self):
        return [event["label"] for event in self if event["event"] == "label"]


class RecordingSink(Sink):
    kind = "test"

    def __init__(self):
        super().__init__("the test")
        self.events = EventLog()

    def _deliver_event(self, event):
        self.events.append(event)
        return True


class EdgefslProcess:
    """The edgefsl command in a subprocess, with --json."""

    def __init__(self, *arguments):
        command = [sys.executable, "-m", "edgefsl", *map(str, arguments), "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.events, self.errors = EventLog(), []
        self._readers = [
            threading.Thread(target=lambda: self.events.extend(map(json.loads, self.process.stdout))),
            threading.Thread(target=lambda: self.errors.extend(self.process.stderr)),
        ]
        for reader in self._readers:
            reader.start()

    @property
    def output(self):
        return "".join(self.errors) + json.dumps(self.events)

    @property
    def console_url(self):
        return wait_until(lambda: re.search(r"Console: (\S+)", "".join(self.errors)), lambda: self.output)[1]

    def stop(self, kill=False):
        self.process.kill() if kill else self.process.terminate()
        self.process.wait(TIMEOUT_SECONDS)
        for reader in self._readers:
            reader.join()
        return self.process.returncode
