"""A frame processor that is fed by a reader, and the state of its connection."""

import time
from collections import deque
from dataclasses import asdict
from typing import Any

from edgefsl.errors import InputError
from edgefsl.imaging.source_spec import get_source_id
from edgefsl.live.events import EventEmitter
from edgefsl.live.frame_processor import FrameProcessor
from edgefsl.live.frame_reader import CapturedFrame, ConnectionState, FrameReader, SourceStatusChange
from edgefsl.live.settings import Settings

_FPS_WINDOW_FRAME_COUNT = 30
_LATENCY_SMOOTHING = 0.2  # weight of the newest sample in the exponential moving average


class CameraPipeline(FrameProcessor):
    """The camera `name` of `settings`."""

    def __init__(self, name: str, settings: Settings, reader: FrameReader, emit_event: EventEmitter) -> None:
        camera_settings = settings.cameras[name]
        super().__init__(name, settings, camera_settings.zones, get_source_id(camera_settings.source), emit_event)
        self.reader = reader
        self.state, self.message = ConnectionState.CONNECTING, ""
        self.outage_count = 0
        self.latency = 0.0  # seconds from capture to result, smoothed
        self.captured_frame: CapturedFrame | None = None  # `frame`, with the time of its capture
        self._completion_times: deque[float] = deque(maxlen=_FPS_WINDOW_FRAME_COUNT)

    @property
    def fps(self) -> float:
        times = self._completion_times.copy()
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 and times[-1] > times[0] else 0.0

    def describe_mode(self) -> dict[str, Any]:
        """Return the fields that events and the status share. `mode` is None unless a local camera is online."""
        mode, requested = self.reader.mode if self.state is ConnectionState.ONLINE else None, self.reader.requested_mode
        return {
            "mode": asdict(mode) if mode else None,
            "requested_mode": asdict(requested) if requested else None,
            "mode_differs": bool(mode and requested and not mode.matches_request(requested)),
        }

    def poll_reader(self) -> CapturedFrame | SourceStatusChange | None:
        """Apply and return the reader's next item, if it has one. A frame then needs `process_frames`."""
        item = self.reader.poll_item()
        if isinstance(item, CapturedFrame) and self.size:
            try:
                self.check_frame_size(item.frame)
            except InputError as error:  # a new aspect ratio is an outage
                item = SourceStatusChange(ConnectionState.LOST, str(error))
        if isinstance(item, CapturedFrame):
            self.captured_frame = item
            self._set_state(ConnectionState.ONLINE, "")
            self.accept_frame(item.frame, self.reader.fps)
        elif item:
            self._handle_disconnect(item)
        return item

    def _complete_frame(self, inference_count: int) -> None:
        self.reader.is_idle, now = self.is_idle, time.monotonic()
        self._completion_times.append(now)
        if inference_count and self.captured_frame:
            latency = now - self.captured_frame.captured_at
            self.latency += (latency - self.latency) * (_LATENCY_SMOOTHING if self.latency else 1)
        super()._complete_frame(inference_count)

    def _handle_disconnect(self, change: SourceStatusChange) -> None:
        if change.state is ConnectionState.ENDED:
            self.end_stream()
            self._set_state(change.state, change.message)
            return
        self.outage_count += self.state is ConnectionState.ONLINE
        self.frame, self.captured_frame, self.reader.is_idle = None, None, False
        self._completion_times.clear()
        self._set_state(change.state, change.message)
        self.clear_results()

    def _set_state(self, state: ConnectionState, message: str) -> None:
        if (state, message) != (self.state, self.message):
            self.state, self.message = state, message
            self._emit_event(
                "camera",
                camera=self.name,
                state=state.value,
                source=self.reader.name,
                message=message or None,
                **self.describe_mode(),
            )
