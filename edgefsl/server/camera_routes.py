"""Read-only routes for health, metrics, status, events and frames. None of them waits for the database."""

from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.monitor import Monitor
from edgefsl.server.metrics import METRICS_MEDIA_TYPE, render_metrics
from edgefsl.server.review import ReviewQueue
from edgefsl.server.schemas import Health, Status
from edgefsl.server.status import build_status, is_healthy
from edgefsl.server.streams import (
    FULL_FRAME_SIZE,
    MJPEG_MEDIA_TYPE,
    EventStream,
    FrameEncoder,
    encode_jpeg,
    stream_mjpeg_parts,
)

_FRAME_JPEG_QUALITY = 90

CameraName = Annotated[str | None, Query(description="Default: the first camera.")]


class JpegResponse(Response):
    media_type = "image/jpeg"


class _EventStreamResponse(StreamingResponse):
    media_type = "text/event-stream"


class _MjpegResponse(StreamingResponse):
    media_type = MJPEG_MEDIA_TYPE


def find_camera(monitor: Monitor, name: str | None) -> CameraPipeline:
    """Return the camera named `name`, or the first camera for None. Raise HTTP 404 if there is no such camera."""
    if name is not None and name not in monitor.cameras:
        raise HTTPException(404, f"there is no camera named {name!r}. The cameras are: {', '.join(monitor.cameras)}.")
    return monitor.cameras[name or next(iter(monitor.cameras))]


def make_no_frame_error(camera: CameraPipeline) -> HTTPException:
    return HTTPException(503, f"{camera.name} has no frame: {camera.message or 'it is still connecting.'}")


def create_camera_router(monitor: Monitor, event_stream: EventStream, review_queue: ReviewQueue) -> APIRouter:
    router = APIRouter(tags=["watching"])
    encoders = {
        camera: FrameEncoder(camera, FULL_FRAME_SIZE, draws_objects=True) for camera in monitor.cameras.values()
    }
    encoding_limiter = CapacityLimiter(2)  # separate from the default thread pool, which blocked writes can exhaust

    def build_current_status() -> Status:
        return build_status(monitor, review_queue.revision)

    @router.get("/healthz", name="health", responses={503: {"model": Health}})
    async def get_health(response: Response) -> Health:
        """Return 200 while every camera is online and the recognition loop is running. Requires no token."""
        if is_healthy(monitor):
            return Health(status="ok")
        response.status_code = 503
        return Health(status="degraded")

    @router.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Return the metrics in the Prometheus text format."""
        return Response(render_metrics(monitor), media_type=METRICS_MEDIA_TYPE)

    @router.get("/api/status")
    async def get_status() -> Status:
        return build_current_status()

    @router.get("/api/events", response_class=_EventStreamResponse, status_code=200)
    async def get_events(
        recent: Annotated[bool, Query(description="Start with the last 50 events.")] = False,
        with_status: Annotated[bool, Query(alias="status", description="Add `status` messages, 4 per second.")] = False,
    ) -> Response:
        """Stream server-sent events. Each message's data is one event, as `edgefsl run --json` prints it."""
        messages = event_stream.subscribe_client(recent, build_current_status if with_status else None)
        return _EventStreamResponse(messages, headers={"X-Accel-Buffering": "no"})

    @router.get("/api/picture", name="get_picture", response_class=JpegResponse)
    async def get_frame(camera: CameraName = None) -> Response:
        """Return the latest frame at full resolution."""
        pipeline = find_camera(monitor, camera)
        if (frame := pipeline.frame) is None:
            raise make_no_frame_error(pipeline)
        return JpegResponse(
            await to_thread.run_sync(encode_jpeg, frame.image, _FRAME_JPEG_QUALITY, limiter=encoding_limiter)
        )

    @router.get("/api/video", response_class=_MjpegResponse, status_code=200)
    async def get_video(camera: CameraName = None) -> Response:
        """Stream MJPEG for an <img> element, at up to 10 frames per second."""
        return _MjpegResponse(stream_mjpeg_parts(encoders[find_camera(monitor, camera)], lambda: monitor.stopping))

    return router
