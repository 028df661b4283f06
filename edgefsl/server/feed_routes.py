"""The console's feed: a long poll whose response holds the status, the new events and the newest frame.

A page has one poll in flight, and each ends within _MAX_WAIT_SECONDS. A proxy therefore never sees an idle connection,
several windows share a browser's connections, and a slow link lowers the frame rate without building up a delay.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Response

from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.monitor import Monitor
from edgefsl.server.camera_routes import CameraName, find_camera
from edgefsl.server.edits import EditLog
from edgefsl.server.frame_history import FrameHistory
from edgefsl.server.gallery_warnings import WarningCache
from edgefsl.server.recording import LiveRecording
from edgefsl.server.review import ReviewQueue
from edgefsl.server.schemas import Feed, FeedFrame, ObjectStatus
from edgefsl.server.status import build_status
from edgefsl.server.streams import FULL_FRAME_SIZE, EncodedFrame, EventStream, FrameEncoder

_MAX_WAIT_SECONDS = 0.25
_REDUCED_FRAME_SIZE = 400  # pixels, on the longer side


class _FeedResponse(Response):
    media_type = "application/octet-stream"


@dataclass(frozen=True)
class ConsoleState:
    """What the routes share, beside the monitor."""

    instance: str  # differs after each restart
    event_stream: EventStream
    review_queue: ReviewQueue
    edit_log: EditLog
    warning_cache: WarningCache
    histories: Mapping[CameraPipeline, FrameHistory]
    recordings: dict[int, LiveRecording]  # at most one, by its id


def create_feed_router(monitor: Monitor, state: ConsoleState) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["watching"])
    encoders = {
        (camera, is_reduced): FrameEncoder(camera, _REDUCED_FRAME_SIZE if is_reduced else FULL_FRAME_SIZE)
        for camera in monitor.cameras.values()
        for is_reduced in (False, True)
    }

    @router.get("/feed", response_class=_FeedResponse, responses={200: {"model": Feed}})
    async def get_feed(
        camera: CameraName = None,
        frame: Annotated[int, Query(description="The `serial` of the last frame received.")] = 0,
        event: Annotated[int, Query(description="The `sequence` of the last event received.")] = 0,
        reduced: Annotated[bool, Query(description="Send a small frame, for a slow link.")] = False,
        recording: Annotated[int, Query(description="The id of a recording whose object is to be located.")] = 0,
    ) -> Response:
        """Wait up to 0.25 s for a new frame. Return one line of JSON, followed by that frame's JPEG if there is one."""
        pipeline = find_camera(monitor, camera)
        encoded = await _wait_for_frame(encoders[pipeline, reduced], frame)
        if encoded:
            state.histories[pipeline].add_shown_state(encoded.state)
        if (live_recording := state.recordings.get(recording)) and live_recording.camera is pipeline:
            live_recording.request_preview()
        stored_revision = monitor.recognizer.get_current_snapshot().revision
        if stored_revision == monitor.revision:  # a refit comes first
            state.warning_cache.request_update()
        feed = Feed(
            instance=state.instance,
            clock=time.monotonic(),
            status=build_status(monitor, state.review_queue.revision),
            stored_revision=stored_revision,
            warning_revision=state.warning_cache.revision,
            edit_revision=state.edit_log.revision,
            events=state.event_stream.list_recent_events(event),
            frame=_describe_frame(encoded) if encoded else None,
            recording_box=list(box) if live_recording and (box := live_recording.object_box) else None,
        )
        return _FeedResponse(b"%b\n%b" % (feed.model_dump_json().encode(), encoded.jpeg if encoded else b""))

    return router


async def _wait_for_frame(encoder: FrameEncoder, last_serial: int) -> EncodedFrame | None:
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while (encoded := encoder.get_frame()) is None or encoded.serial == last_serial:
        if (remaining_seconds := deadline - time.monotonic()) <= 0:
            return None
        await asyncio.sleep(min(encoder.get_wait_seconds(), remaining_seconds))
    return encoded


def _describe_frame(encoded: EncodedFrame) -> FeedFrame:
    (height, width), objects = encoded.state.image.shape[:2], encoded.state.objects
    return FeedFrame(
        serial=encoded.serial,
        index=encoded.state.index,
        width=width,
        height=height,
        objects=[ObjectStatus(**tracked.to_dict()) for tracked in objects],
    )
