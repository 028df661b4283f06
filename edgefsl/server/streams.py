"""Events and encoded frames, for streaming responses and the console's feed."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from pydantic import BaseModel

from edgefsl.imaging.preprocessing import resize_to_fit
from edgefsl.live import motion
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.events import Event, serialize_event
from edgefsl.live.frame_processor import FrameState
from edgefsl.live.sinks.base import QUEUE_LENGTH, Sink
from edgefsl.recognizer.result_drawing import draw_detections

MJPEG_MEDIA_TYPE = "multipart/x-mixed-replace; boundary=frame"
_MJPEG_PART = b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n--frame\r\n"
FULL_FRAME_SIZE = 960  # pixels, on the longer side
_PREVIEW_QUALITY = 75
_MIN_FRAME_INTERVAL_SECONDS = 0.1  # with motion
_MAX_FRAME_INTERVAL_SECONDS = 1.0  # without motion
_STATUS_INTERVAL_SECONDS = 0.25
_KEEPALIVE_INTERVAL_SECONDS = 15.0
_RECENT_EVENT_COUNT = 50

StatusGetter = Callable[[], BaseModel]

_frame_serials = itertools.count(1)


class EventStream(Sink):
    """Broadcasts events to SSE clients from one bounded history. A slow client sees a gap in `sequence`."""

    kind = "stream"

    def __init__(self) -> None:
        super().__init__("the event stream")
        self._history: deque[Event] = deque(maxlen=QUEUE_LENGTH)
        self._listeners: set[Callable[[], object]] = set()
        self._is_closed = False

    def subscribe_client(self, include_recent: bool, get_status: StatusGetter | None) -> AsyncIterator[str]:
        """Return the SSE text of all events from now on, with periodic `status` messages if `get_status` is given."""
        last_sequence = self._history[-1]["sequence"] if self._history else 0
        if include_recent:
            last_sequence -= _RECENT_EVENT_COUNT
        return self._stream_events_after(last_sequence, get_status)

    def list_recent_events(self, last_sequence: int) -> list[Event]:
        """Return the latest events after `last_sequence`, oldest first."""
        recent_events = list(itertools.islice(reversed(self._history.copy()), _RECENT_EVENT_COUNT))
        return [event for event in reversed(recent_events) if event["sequence"] > last_sequence]

    async def _stream_events_after(self, last_sequence: int, get_status: StatusGetter | None) -> AsyncIterator[str]:
        wakeup, loop = asyncio.Event(), asyncio.get_running_loop()
        interval = _STATUS_INTERVAL_SECONDS if get_status else _KEEPALIVE_INTERVAL_SECONDS

        def wake_client() -> None:
            loop.call_soon_threadsafe(wakeup.set)

        self._listeners.add(wake_client)
        try:
            while True:
                wakeup.clear()
                is_closed = self._is_closed  # read before the history, so that the final events are sent
                messages = [f"event: status\ndata: {get_status().model_dump_json()}\n\n"] if get_status else []
                if self._history and self._history[-1]["sequence"] > last_sequence:
                    new_events = [event for event in list(self._history) if event["sequence"] > last_sequence]
                    last_sequence = new_events[-1]["sequence"]
                    messages += [f"data: {serialize_event(event)}\n\n" for event in new_events]
                yield "".join(messages) or ": idle\n\n"
                if is_closed:
                    return
                timer = loop.call_later(interval, wakeup.set)
                await wakeup.wait()
                timer.cancel()
        finally:
            self._listeners.discard(wake_client)

    def _deliver_event(self, event: Event) -> bool:
        self._history.append(event)
        self._notify_listeners()
        return True

    def _release_resources(self) -> None:
        self._is_closed = True
        self._notify_listeners()

    def _notify_listeners(self) -> None:
        for listener in list(self._listeners):
            with suppress(RuntimeError):  # the event loop is closed
                listener()


@dataclass(frozen=True)
class EncodedFrame:
    serial: int  # unique among all encoders
    jpeg: bytes
    state: FrameState


class FrameEncoder:
    """One camera's frames as JPEG. A frame is encoded once for all clients, and only when one asks for it."""

    def __init__(self, camera: CameraPipeline, max_size: int, draws_objects: bool = False) -> None:
        self._camera, self._max_size, self._draws_objects = camera, max_size, draws_objects
        self._frame: EncodedFrame | None = None
        self._thumbnail = np.empty(0)
        self._checked_at = self._encoded_at = -math.inf  # time.monotonic()

    def get_wait_seconds(self) -> float:
        """Return the time after which `get_frame` may have another frame."""
        remaining_seconds = self._checked_at + _MIN_FRAME_INTERVAL_SECONDS - time.monotonic()
        return remaining_seconds if remaining_seconds > 0 else _MIN_FRAME_INTERVAL_SECONDS

    def get_frame(self) -> EncodedFrame | None:
        """Return a recent frame, or None while the camera has none."""
        now, state = time.monotonic(), self._camera.frame_state
        if state is None:
            self._frame = None
        elif now - self._checked_at >= 0.9 * _MIN_FRAME_INTERVAL_SECONDS:  # the margin allows for timer jitter
            self._checked_at, thumbnail = now, motion.make_thumbnail(state.image)
            is_outdated = self._frame is None or state.objects != self._frame.state.objects
            is_due = now - self._encoded_at >= _MAX_FRAME_INTERVAL_SECONDS
            if is_outdated or is_due or motion.has_changed(thumbnail, self._thumbnail):
                has_boxes = self._draws_objects and state.objects
                image = draw_detections(state.image, state.objects) if has_boxes else state.image
                self._frame = EncodedFrame(next(_frame_serials), encode_preview(image, self._max_size), state)
                self._thumbnail, self._encoded_at = thumbnail, now
        return self._frame


async def stream_mjpeg_parts(encoder: FrameEncoder, should_stop: Callable[[], bool]) -> AsyncIterator[bytes]:
    """Yield multipart parts. Each ends with the boundary, because browsers render a part only after that."""
    last_serial = None
    yield b"--frame\r\n"
    while not should_stop():
        if (frame := encoder.get_frame()) and frame.serial != last_serial:
            last_serial = frame.serial
            yield _MJPEG_PART % (len(frame.jpeg), frame.jpeg)
        await asyncio.sleep(_MIN_FRAME_INTERVAL_SECONDS)


def encode_preview(image: np.ndarray, max_size: int) -> bytes:
    """Return `image` as a JPEG for display, whose longer side is at most `max_size`."""
    if max(image.shape[:2]) > max_size:
        image = resize_to_fit(image, max_size, max_size)
    return encode_jpeg(image, _PREVIEW_QUALITY)


def encode_jpeg(image: np.ndarray, quality: int) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
