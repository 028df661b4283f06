import threading
from contextlib import ExitStack

import httpx
import pytest
from live.fixtures import camera, color_detector, launch_process, stack, start_monitor
from live.helpers import TIMEOUT_SECONDS, wait_until

from edgefsl.live.monitor import Monitor
from edgefsl.live.settings import Settings
from edgefsl.server.runner import run_server

__all__ = ["camera", "color_detector", "launch_process", "stack", "start_monitor"]


@pytest.fixture
def server(enrolled_recognizer, start_monitor):
    """A monitor with its API, after its first label."""
    server = start_monitor(console={})
    server.events.wait_for_event("label", label="gear")
    return server


@pytest.fixture
def short_stall_timeout(monkeypatch):
    monkeypatch.setattr("edgefsl.live.monitor._STALL_TIMEOUT_SECONDS", 1.0)


@pytest.fixture
def serve_sources(recognizer):
    """A function that serves the cameras given as name=source, and returns a client once each is online or lost."""

    def start_server(**sources):
        cameras = {name: {"source": source, "lost_after": TIMEOUT_SECONDS} for name, source in sources.items()}
        settings = Settings(cameras=cameras, console={"port": 0})
        monitor = Monitor(recognizer, settings, wait_for_devices=True)
        console_url = exit_stack.enter_context(run_server(monitor, settings.console))[0]
        thread = threading.Thread(target=monitor.run_loop)
        thread.start()
        exit_stack.callback(thread.join)
        exit_stack.callback(monitor.stop)
        wait_until(lambda: all(pipeline.frame_count or pipeline.message for pipeline in monitor.cameras.values()))
        return exit_stack.enter_context(httpx.Client(base_url=console_url, timeout=TIMEOUT_SECONDS, trust_env=False))

    with ExitStack() as exit_stack:  # not the `stack` fixture, which may outlive the recognizer
        yield start_server
