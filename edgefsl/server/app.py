"""The ASGI application: API routes, the console's static files and error responses."""

import mimetypes
import secrets
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from edgefsl.errors import EdgeFSLError, InputError, format_validation_error
from edgefsl.gallery.shots import sanitize_text
from edgefsl.live.detector_refitter import DetectorRefitter
from edgefsl.live.monitor import Monitor
from edgefsl.server.batch_routes import create_batch_router
from edgefsl.server.camera_routes import create_camera_router
from edgefsl.server.edits import EditLog
from edgefsl.server.export_routes import create_export_router
from edgefsl.server.feed_routes import ConsoleState, create_feed_router
from edgefsl.server.frame_history import FrameHistory
from edgefsl.server.gallery_routes import create_gallery_router
from edgefsl.server.gallery_warnings import WarningCache
from edgefsl.server.idempotency import IdempotencyMiddleware
from edgefsl.server.image_routes import create_image_router
from edgefsl.server.recording_routes import create_recording_router
from edgefsl.server.review import ReviewQueue
from edgefsl.server.review_routes import create_review_router
from edgefsl.server.schemas import Problem
from edgefsl.server.security import SecurityMiddleware
from edgefsl.server.still_routes import create_still_router
from edgefsl.server.streams import EventStream
from edgefsl.server.zone_routes import create_zone_router

_STATIC_DIRECTORY = Path(__file__).with_name("static")


def attach_console_state(monitor: Monitor) -> ConsoleState:
    """Add a sink, observers and a detector refitter to `monitor`. Call it before `monitor.run_loop`."""
    histories = {camera: FrameHistory(camera) for camera in monitor.cameras.values()}
    state = ConsoleState(
        secrets.token_hex(8), EventStream(), ReviewQueue(monitor), EditLog(), WarningCache(monitor), histories, {}
    )
    monitor.sinks.append(state.event_stream)
    monitor.observers += [state.review_queue, lambda camera: histories[camera].add_current_frame()]
    if monitor.detect:
        monitor.detector_refitter = DetectorRefitter(monitor.recognizer)
    return state


def create_app(
    monitor: Monitor, state: ConsoleState, token: str | None, allowed_hosts: Collection[str] = ()
) -> ASGIApp:
    recognizer = monitor.recognizer
    app = FastAPI(
        title="edgefsl",
        version=version("edgefsl"),
        docs_url=None,  # Swagger UI and ReDoc load their scripts from a CDN
        redoc_url=None,
        responses={"4XX": {"model": Problem, "description": "The cause of the error, and how to correct it."}},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((EdgeFSLError, RequestValidationError, ClientDisconnect), _render_error),
    )
    for router in (
        create_feed_router(monitor, state),
        create_camera_router(monitor, state.event_stream, state.review_queue),
        create_zone_router(monitor),
        create_image_router(monitor),
        create_batch_router(recognizer),
        create_recording_router(monitor, state.histories, state.recordings),
        create_still_router(monitor, state.histories),
        create_review_router(recognizer, state.review_queue),
        create_gallery_router(recognizer, state.warning_cache),
        state.edit_log.create_router(recognizer.gallery),
        create_export_router(recognizer),
    ):
        app.include_router(router)
    mimetypes.add_type("text/javascript", ".js")  # some systems map it to text/plain, which browsers reject for modules
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.add_route("/", lambda _: FileResponse(_STATIC_DIRECTORY / "index.html"), include_in_schema=False)
    return SecurityMiddleware(IdempotencyMiddleware(app, state.edit_log, state.instance), token, allowed_hosts)


async def _render_error(_request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        return JSONResponse({"detail": sanitize_text(format_validation_error(error))}, 422)  # type: ignore[arg-type]
    detail = sanitize_text(str(error).replace("\n", " "))
    return JSONResponse({"detail": detail}, 422 if isinstance(error, InputError) else 409)
