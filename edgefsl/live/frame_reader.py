"""Reading one source on its own thread, and reconnecting when it fails."""

import enum
import math
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import cv2

from edgefsl.errors import EdgeFSLError, SourceError
from edgefsl.imaging.camera_mode import CameraMode
from edgefsl.imaging.source_spec import is_file
from edgefsl.imaging.video_source import Frame, VideoSource, is_network_source, redact_credentials
from edgefsl.live.backoff import generate_backoff_delays
from edgefsl.live.settings import CameraSettings

_READ_AHEAD_FRAME_COUNT = 8  # for a file
# A capture thread is abandoned after this long without a frame: before its first frame, and after it.
_OPEN_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS = 45.0, 15.0
_MAX_BLOCKED_THREAD_COUNT = 3  # a thread that is blocked in a driver cannot be stopped
_MAX_RECONNECT_DELAY_SECONDS = 5.0
_IDLE_FPS = 10
_SAMPLED_ROW_COUNT = 32  # compared between frames to detect a frozen source
_INITIAL_FRAME_TIMEOUT = 10.0  # seconds for the second frame, before which the frame interval is unknown
_TIMEOUT_INTERVAL_COUNT = 3  # a camera is not lost before this many of its frame intervals have passed
_POLL_INTERVAL_SECONDS = 0.25


class ConnectionState(str, enum.Enum):
    CONNECTING = "connecting"
    ONLINE = "online"
    LOST = "lost"
    FROZEN = "frozen"
    ENDED = "ended"


@dataclass(frozen=True)
class CapturedFrame:
    frame: Frame  # its index and time keep increasing across reconnections
    captured_at: float  # time.monotonic()


@dataclass(frozen=True)
class SourceStatusChange:
    state: ConnectionState
    message: str


class FrameReader:
    """Queues the newest frame of a live source, or every frame of a file, in order with the status changes.

    A driver may block in a read indefinitely, so each connection has its own capture thread, and a supervisor thread
    enforces the timeouts. `item_available` is set whenever an item is queued.
    """

    def __init__(self, settings: CameraSettings, item_available: threading.Event, wait_for_device: bool) -> None:
        self.name = redact_credentials(settings.source)
        self.is_file = is_file(settings.source)
        self.requested_mode = settings.requested_mode
        self.mode: CameraMode | None = None  # of a local camera's latest connection
        self.fps, self.skipped_frame_count = 30.0, 0
        self.damaged_frame_count = 0  # over all connections
        self.is_idle = False  # while set, a live source delivers about `_IDLE_FPS` frames per second
        self._settings, self._item_available = settings, item_available
        self._retries_first_open = is_network_source(settings.source) or (
            wait_for_device and _is_device(settings.source)
        )
        self._items: deque[CapturedFrame | SourceStatusChange | Exception] = deque()
        self._queue_condition = threading.Condition()
        self._stopped = threading.Event()
        self._capture_threads: list[threading.Thread] = []  # the last one is current
        self._state = ConnectionState.CONNECTING
        self._next_index, self._last_frame_time, self._has_first_frame = 0, 0.0, False
        self._frame_intervals: deque[float] = deque(maxlen=_TIMEOUT_INTERVAL_COUNT)  # seconds, as measured
        self._sampled_rows, self._unchanged_since = b"", 0.0
        self._supervisor = threading.Thread(target=self._run_reconnect_loop, name="supervisor", daemon=True)

    def start(self) -> None:
        self._supervisor.start()

    def poll_item(self) -> CapturedFrame | SourceStatusChange | None:
        """Return the next queued item, or None. Raise the reader's error if it is unrecoverable."""
        with self._queue_condition:
            item = self._items.popleft() if self._items else None
            if len(self._items) <= _READ_AHEAD_FRAME_COUNT // 2:  # a wakeup per frame would cost more than decoding
                self._queue_condition.notify()
        if isinstance(item, Exception):
            raise item
        return item

    def stop(self) -> None:
        self._stopped.set()
        with self._queue_condition:
            self._queue_condition.notify_all()

    def join(self, deadline: float) -> bool:
        """Return False if a capture thread is still blocked at `deadline`, a time.monotonic() value."""
        for thread in [self._supervisor, *self._capture_threads]:
            if thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._capture_threads)

    def _run_reconnect_loop(self) -> None:
        delays = generate_backoff_delays(_MAX_RECONNECT_DELAY_SECONDS)
        while not self._stopped.is_set():
            self._capture_threads = [thread for thread in self._capture_threads if thread.is_alive()]
            first_index = self._next_index
            if len(self._capture_threads) < _MAX_BLOCKED_THREAD_COUNT:
                self._last_frame_time, self._has_first_frame = time.monotonic(), False
                thread = threading.Thread(target=self._read_source, name="capture", daemon=True)
                self._capture_threads.append(thread)
                thread.start()
                self._monitor_thread(thread)
            if self._next_index - first_index > self.fps:  # a connection that fails at once does not reset the backoff
                delays = generate_backoff_delays(_MAX_RECONNECT_DELAY_SECONDS)
            self._stopped.wait(next(delays))

    def _monitor_thread(self, thread: threading.Thread) -> None:
        while thread.is_alive() and not self._stopped.is_set():
            thread.join(_POLL_INTERVAL_SECONDS)
            elapsed, timeout = time.monotonic() - self._last_frame_time, self._get_frame_timeout()
            if self.is_file:
                continue
            if self._state is ConnectionState.ONLINE and elapsed > timeout:
                self._report_status(ConnectionState.LOST, f"no frame from {self.name} for {timeout:.3g} s.")
            if elapsed > timeout + (_READ_TIMEOUT_SECONDS if self._has_first_frame else _OPEN_TIMEOUT_SECONDS):
                self._report_status(ConnectionState.LOST, f"{self.name} does not answer.")
                return

    def _get_frame_timeout(self) -> float:
        """Return the seconds without a frame after which the camera is lost. Slow cameras misstate their rate."""
        intervals = self._frame_intervals.copy()
        measured_timeout = _TIMEOUT_INTERVAL_COUNT * max(intervals) if intervals else _INITIAL_FRAME_TIMEOUT
        return max(self._settings.lost_after, _TIMEOUT_INTERVAL_COUNT / self.fps, measured_timeout)

    def _open_source(self) -> VideoSource:
        return VideoSource(self._settings.source, self.requested_mode, log_damage=False)

    def _iterate_frames(self, source: VideoSource) -> Iterator[Frame]:
        """Yield the frames of `source`, adding its damaged frames to `damaged_frame_count`, and close it."""
        reported_count = 0
        try:
            for frame in source:
                self.damaged_frame_count += source.damaged_frame_count - reported_count
                reported_count = source.damaged_frame_count
                yield frame
        finally:
            source.close()
            self.damaged_frame_count += source.damaged_frame_count - reported_count

    def _read_source(self) -> None:
        try:
            with self._open_source() as source:
                self.fps, self.mode = source.fps, source.mode
                self.is_file = not source.is_live and self._next_index == 0
                if not self.is_file:
                    self._read_live_source(source)
                elif self._settings.replay:
                    self._replay_file()
                else:
                    self._read_file(source)
        except (EdgeFSLError, cv2.error) as error:
            source_error = error if isinstance(error, EdgeFSLError) else SourceError(f"{self.name} cannot be decoded.")
            if self.is_file or not (self._retries_first_open or self._next_index):
                self._end_stream(source_error)
            elif self._is_current():
                self._report_status(ConnectionState.LOST, str(source_error))
        except Exception as error:
            self._end_stream(error)

    def _read_live_source(self, source: VideoSource) -> None:
        opened_at, first_index, frozen_after = (
            time.monotonic(),
            self._next_index,
            self._settings.frozen_after or math.inf,
        )
        for frame in self._iterate_frames(source):
            if not self._is_current():
                return
            if self._has_first_frame:
                self._frame_intervals.append(time.monotonic() - self._last_frame_time)
            self._last_frame_time, self._has_first_frame = time.monotonic(), True
            unchanged_seconds = self._measure_unchanged_seconds(frame)
            if unchanged_seconds > frozen_after:
                self._report_status(
                    ConnectionState.FROZEN,
                    f"{self.name} has sent identical frames for {frozen_after:g} s. "
                    "If that is normal for it, raise frozen_after.",
                )
                if self._last_frame_time - opened_at > frozen_after:
                    return
                continue
            self._enqueue_frame(frame, self._last_frame_time, is_lossless=False)
            if unchanged_seconds < frozen_after / 2:  # a source that may be freezing is checked on every frame
                # A stream may declare a higher rate than it delivers.
                measured_fps = (self._next_index - first_index) / (
                    self._last_frame_time - opened_at + _POLL_INTERVAL_SECONDS
                )
                self._skip_idle_frames(source, min(self.fps, measured_fps))
        if self._is_current():
            self._report_status(ConnectionState.LOST, f"{self.name} stopped sending.")

    def _read_file(self, source: VideoSource) -> None:
        for frame in self._iterate_frames(source):
            if self._stopped.is_set():
                return
            self._enqueue_frame(frame, frame.time, is_lossless=True)
        self._end_stream(SourceStatusChange(ConnectionState.ENDED, f"{self.name} has no more frames."))

    def _replay_file(self) -> None:
        """Deliver each frame at its own timestamp. The frame times continue from one pass to the next."""
        due_time, pass_offset, previous_time = time.monotonic(), 0.0, 0.0
        while True:
            with self._open_source() as source:
                for frame in self._iterate_frames(source):
                    frame_time = pass_offset + frame.time
                    due_time = max(due_time + frame_time - previous_time, time.monotonic() - 1 / self.fps)
                    if self._stopped.wait(due_time - time.monotonic()):
                        return
                    self._enqueue_frame(frame, frame_time, is_lossless=False)
                    previous_time, skipped_count = frame_time, self._skip_idle_frames(source, self.fps)
            pass_offset = previous_time + (1 + skipped_count) / self.fps

    def _skip_idle_frames(self, source: VideoSource, fps: float) -> int:
        """While `is_idle`, skip frames to reduce `fps` to `_IDLE_FPS`. Return the number skipped."""
        skipped_count = 0
        while self.is_idle and skipped_count < round(fps / _IDLE_FPS) - 1 and source.skip_frame():
            skipped_count, self._last_frame_time = skipped_count + 1, time.monotonic()
        self._next_index += skipped_count
        return skipped_count

    def _is_current(self) -> bool:
        return not self._stopped.is_set() and self._capture_threads[-1:] == [threading.current_thread()]

    def _measure_unchanged_seconds(self, frame: Frame) -> float:
        """Return for how long frames have been bit-identical, which sensor noise rules out in a working camera."""
        sampled_rows = frame.image[:: max(1, len(frame.image) // _SAMPLED_ROW_COUNT)].tobytes()
        if sampled_rows != self._sampled_rows:
            self._sampled_rows, self._unchanged_since = sampled_rows, self._last_frame_time
        return self._last_frame_time - self._unchanged_since

    def _enqueue_frame(self, frame: Frame, frame_time: float, is_lossless: bool) -> None:
        """Queue `frame`. If `is_lossless`, wait for space; otherwise replace a frame that is still queued."""
        with self._queue_condition:
            if is_lossless and len(self._items) >= _READ_AHEAD_FRAME_COUNT:
                self._queue_condition.wait_for(
                    lambda: len(self._items) < _READ_AHEAD_FRAME_COUNT or self._stopped.is_set()
                )
            if not is_lossless and self._items and isinstance(self._items[-1], CapturedFrame):
                self._items.pop()
                self.skipped_frame_count += 1
            self._state = ConnectionState.ONLINE
            self._items.append(CapturedFrame(Frame(frame.image, self._next_index, frame_time), time.monotonic()))
            self._next_index += 1
        self._item_available.set()

    def _report_status(self, state: ConnectionState, message: str) -> None:
        with self._queue_condition:
            if state is not self._state:
                self._state = state
                self._items.append(SourceStatusChange(state, message))
        self._item_available.set()

    def _end_stream(self, final_item: SourceStatusChange | Exception) -> None:
        self._stopped.set()
        with self._queue_condition:
            self._items.append(final_item)
        self._item_available.set()


def _is_device(source: str) -> bool:
    return bool(re.search(r"^\d+$|^/dev/|^csi://|!", source))
