"""The recent frames of a camera that a console is showing. A request may refer to them after a network delay."""

import time
from collections import deque

from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.frame_processor import FrameState
from edgefsl.live.frame_reader import CapturedFrame

_HISTORY_SECONDS, _MAX_HISTORY_FPS = 10.0, 10.0
_MAX_HISTORY_BYTES, _MAX_SHOWN_BYTES = 64 << 20, 24 << 20
_MAX_SHOWN_COUNT = 12
_WATCH_TIMEOUT_SECONDS = 30.0


class FrameHistory:
    """It holds references to frames, so it costs no CPU time. Large frames are kept at a lower rate."""

    def __init__(self, camera: CameraPipeline) -> None:
        self._camera = camera
        self._captured_frames: deque[CapturedFrame] = deque()
        self._shown_states: tuple[FrameState, ...] = ()
        self._watched_at: float | None = None

    def add_current_frame(self) -> None:
        """Call it on the monitor's thread after each frame."""
        frames, captured = self._captured_frames, self._camera.captured_frame
        if captured is None or self._watched_at is None or time.monotonic() - self._watched_at > _WATCH_TIMEOUT_SECONDS:
            frames.clear()
            self._shown_states = ()
            return
        interval = max(1 / _MAX_HISTORY_FPS, _HISTORY_SECONDS * captured.frame.image.nbytes / _MAX_HISTORY_BYTES)
        if not frames or captured.captured_at - frames[-1].captured_at >= interval:
            frames.append(captured)
        while frames[0].captured_at < captured.captured_at - _HISTORY_SECONDS:
            frames.popleft()

    def add_shown_state(self, state: FrameState) -> None:
        """Keep a frame that was sent to a console, and keep the history for the next _WATCH_TIMEOUT_SECONDS."""
        self._watched_at = time.monotonic()
        kept_count = max(1, min(_MAX_SHOWN_COUNT, _MAX_SHOWN_BYTES // state.image.nbytes))
        self._shown_states = (state, *(other for other in self._shown_states if other is not state))[: kept_count + 1]

    def find_shown_state(self, frame_index: int | None) -> FrameState | None:
        return next((state for state in self._shown_states if state.index == frame_index), None)

    def list_frames_since(self, start_time: float) -> list[CapturedFrame]:
        """Return the frames that were captured from `start_time`, a time.monotonic() value."""
        return [captured for captured in self._captured_frames.copy() if captured.captured_at >= start_time]
