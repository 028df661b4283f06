"""Routes that record shots from a camera."""

import math
import threading
from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from edgefsl.errors import InputError
from edgefsl.gallery.following import check_editable
from edgefsl.imaging.geometry import Zone
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.monitor import Monitor
from edgefsl.server.camera_routes import find_camera, make_no_frame_error
from edgefsl.server.expiring_store import generate_ids
from edgefsl.server.frame_history import FrameHistory
from edgefsl.server.recording import LiveRecording
from edgefsl.server.schemas import NewRecording, Recording, Report

EndTime = Annotated[float | None, Query(allow_inf_nan=False, description="On the `clock` of /api/feed. Default: now.")]


def create_recording_router(
    monitor: Monitor, histories: Mapping[CameraPipeline, FrameHistory], recordings: dict[int, LiveRecording]
) -> APIRouter:
    """`recordings` receives the recording in progress, by its id."""
    router, recognizer = APIRouter(prefix="/api", tags=["teaching"]), monitor.recognizer
    recording_ids, recording_lock = generate_ids(), threading.Lock()

    def pop_recording(recording_id: int) -> LiveRecording:
        with recording_lock:
            if recording_id not in recordings:
                raise HTTPException(404, "this recording has ended, or was replaced by a newer one.")
            return recordings.pop(recording_id)

    @router.post("/recordings", status_code=201)
    def start_recording(body: NewRecording) -> Recording:
        """Start recording shots, for at most 30 seconds. A recording in progress is discarded."""
        class_name, camera = body.get_class_name(), find_camera(monitor, body.camera)
        check_editable(recognizer.get_current_snapshot().settings)
        if camera.frame is None:
            raise make_no_frame_error(camera)
        zone = _select_recording_zone(camera, body.zone)
        start_time = -math.inf if body.start is None else body.start
        earlier_frames = [] if body.start is None else histories[camera].list_frames_since(body.start)
        with recording_lock:
            while recordings:
                recordings.popitem()[1].close()
            recording_id = next(recording_ids)
            recordings[recording_id] = LiveRecording(
                recognizer, class_name, camera, zone, body.shots, earlier_frames, start_time
            )
        return Recording(id=recording_id)

    @router.post("/recordings/{recording_id}/finish")
    def finish_recording(recording_id: int, end: EndTime = None) -> Report:
        """Stop recording, and enroll the sharpest and most diverse of the frames up to `end`."""
        return Report.build_from_report(pop_recording(recording_id).finish_enrollment(end))

    @router.delete("/recordings/{recording_id}", status_code=204)
    def discard_recording(recording_id: int) -> None:
        pop_recording(recording_id).close()

    return router


def _select_recording_zone(camera: CameraPipeline, zone_name: str | None) -> Zone | None:
    """Return the zone `zone_name` of `camera`, or for None its only zone. A result of None is the whole frame."""
    zones = {zone_state.name: zone_state.zone for zone_state in camera.zone_states}
    if zone_name is None and len(zones) == 1:
        return next(iter(zones.values()))
    if zone_name not in zones:
        raise InputError(f"specify which zone of {camera.name} to record: {', '.join(filter(None, zones)) or 'null'}.")
    return zones[zone_name]
