import threading
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from live.color_detector import enroll_colors, install_color_detector
from live.helpers import TIMEOUT_SECONDS, EdgefslProcess, NetworkCamera, RecordingSink, wait_until

from edgefsl import Recognizer
from edgefsl.live.monitor import Monitor
from edgefsl.live.settings import Settings
from edgefsl.server.runner import run_server


@pytest.fixture
def stack():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def camera(stack, synthetic_frames):
    """A network camera that initially shows a static gear."""
    camera = stack.enter_context(NetworkCamera().serve_stream())
    camera.set_frames(synthetic_frames["gear"][0])
    return camera


@pytest.fixture
def color_detector(recognizer, monkeypatch):
    """Replaces the detector. The gallery has the classes red and green, and gray as background; blue is unknown."""
    enroll_colors(recognizer, {"red": "red", "green": "green", None: "gray"})
    return install_color_detector(monkeypatch, Recognizer)


@pytest.fixture
def launch_process(stack):
    def start_process(*arguments):
        process = EdgefslProcess(*arguments)
        stack.callback(process.stop, kill=True)
        return process

    return start_process


@pytest.fixture
def start_monitor(recognizer, camera):
    """Start a monitor of `camera` on a thread. With `console`, its API is served too."""

    def start_loop(*sinks, console=None, detect=False, **camera_settings):
        cameras = {"bench": {"source": camera.url, "lost_after": TIMEOUT_SECONDS} | camera_settings}
        settings = Settings(name="line 1", detect=detect, cameras=cameras, console={"port": 0} | (console or {}))
        recording_sink = RecordingSink()
        monitor = Monitor(recognizer, settings, [recording_sink, *sinks])
        running = SimpleNamespace(monitor=monitor, events=recording_sink.events, camera=monitor.cameras["bench"])
        if console is not None:
            running.server_stack = exit_stack.enter_context(ExitStack())  # closing it stops the server early
            running.link = running.server_stack.enter_context(run_server(monitor, settings.console))[0]
            base_url = httpx.URL(running.link).copy_with(host="127.0.0.1", query=None)
            client = httpx.Client(base_url=base_url, timeout=TIMEOUT_SECONDS, trust_env=False)
            running.api = exit_stack.enter_context(client)
        thread = threading.Thread(target=monitor.run_loop)
        thread.start()
        running.stop = lambda: (monitor.stop(), thread.join())
        running.wait_frames = lambda frame_count: _wait_for_frames(running.camera, frame_count)
        exit_stack.callback(running.stop)
        return running

    with ExitStack() as exit_stack:
        yield start_loop


def _wait_for_frames(camera, frame_count):
    expected_index = camera.frame.index + frame_count
    wait_until(lambda: camera.frame.index >= expected_index)
