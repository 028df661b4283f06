"""Routes that freeze a camera's frame, and enroll boxes from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, HTTPException, Response

from edgefsl.detection.boxes import compute_ious
from edgefsl.gallery.shots import decode_shot
from edgefsl.imaging.geometry import Box
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.frame_processor import FrameState
from edgefsl.live.monitor import Monitor
from edgefsl.recognizer import Detection
from edgefsl.recognizer.shot_loader import CroppedImage
from edgefsl.server.camera_routes import JpegResponse, find_camera, make_no_frame_error
from edgefsl.server.expiring_store import ExpiringStore, generate_ids
from edgefsl.server.frame_history import FrameHistory
from edgefsl.server.schemas import NewObject, NewStill, Report, Still
from edgefsl.server.streams import encode_jpeg, encode_preview

_MAX_STILL_COUNT, _STILL_LIFETIME_SECONDS = 16, 1800.0
_JPEG_QUALITY = 97
_PREVIEW_SIZE = 1280  # pixels, on the longer side
_MIN_OBJECTNESS = 0.25  # lower than in detection: the user wants to teach what the detector misses
_MAX_PROPOSAL_COUNT = 50
_MAX_DISTINCT_IOU = 0.4


@dataclass(frozen=True)
class _StillFrame:
    jpeg: bytes
    origin: str


def create_still_router(monitor: Monitor, histories: Mapping[CameraPipeline, FrameHistory]) -> APIRouter:
    router, still_ids = APIRouter(prefix="/api", tags=["teaching"]), generate_ids()
    stills: ExpiringStore[int, _StillFrame] = ExpiringStore(_MAX_STILL_COUNT, _STILL_LIFETIME_SECONDS)
    limiter = CapacityLimiter(1)

    def find_still(still_id: int) -> _StillFrame:
        if (still := stills.get_value(still_id)) is None:
            raise HTTPException(404, "this frozen frame has expired. Freeze another.")
        stills.put_value(still_id, still)
        return still

    def propose_objects(state: FrameState) -> list[Detection]:
        """Return the tracked objects, then the other proposals."""
        proposals = monitor.get_detector().propose_boxes(state.image)
        boxes = proposals.boxes[proposals.objectness >= _MIN_OBJECTNESS][:_MAX_PROPOSAL_COUNT]
        tracked_boxes = np.array([[*tracked.box] for tracked in state.objects]).reshape(-1, 4)
        is_distinct = compute_ious(boxes, tracked_boxes).max(axis=1, initial=0) < _MAX_DISTINCT_IOU
        return [*state.objects, *(Detection(Box(*box), None, None, 0.0) for box in boxes[is_distinct].tolist())]

    @router.post("/stills", status_code=201)
    async def create_still(body: NewStill) -> Still:
        """Keep one frame, and propose the boxes of its objects. Requires --detect."""
        camera = find_camera(monitor, body.camera)
        if not monitor.detect:
            raise HTTPException(409, "boxes are enrolled for detection. Start the server with --detect.")
        if (state := histories[camera].find_shown_state(body.frame) or camera.frame_state) is None:
            raise make_no_frame_error(camera)
        objects = await to_thread.run_sync(propose_objects, state, limiter=limiter)
        jpeg = await to_thread.run_sync(encode_jpeg, state.image, _JPEG_QUALITY, limiter=limiter)
        still_id, (height, width) = next(still_ids), state.image.shape[:2]
        stills.put_value(still_id, _StillFrame(jpeg, f"{camera.name}, frame {state.index}"))
        fields = {"id": still_id, "frame": state.index, "width": width, "height": height, "objects": objects}
        return Still.model_validate(fields, from_attributes=True)

    @router.get("/stills/{still_id}/picture", response_class=JpegResponse)
    async def get_still_picture(still_id: int) -> Response:
        """Return the frame, at most 1,280 pixels on its longer side."""
        jpeg = find_still(still_id).jpeg
        return JpegResponse(
            await to_thread.run_sync(lambda: encode_preview(decode_shot(jpeg), _PREVIEW_SIZE), limiter=limiter)
        )

    @router.post("/stills/{still_id}/objects")
    async def enroll_still_object(still_id: int, body: NewObject) -> Report:
        """Enroll the object in `box`. The rest of the frame does not become background."""
        still, box = find_still(still_id), Box(*body.box)

        def enroll_box() -> Report:
            scene = CroppedImage(decode_shot(still.jpeg), still.origin), [(body.name, box)]
            return Report.build_from_report(monitor.recognizer.enroll_scenes([scene], complete=False)[0])

        return await to_thread.run_sync(enroll_box)

    return router
