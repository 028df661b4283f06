"""Routes that edit a camera's stored zones, and the lookup of a zone that a request names."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from edgefsl.errors import InputError
from edgefsl.gallery.schema import LEGACY_SOURCE_ID
from edgefsl.gallery.snapshot import GallerySnapshot, find_named_zones
from edgefsl.imaging.geometry import Zone
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.monitor import Monitor
from edgefsl.live.settings import MAX_ZONES, validate_name
from edgefsl.server.camera_routes import CameraName, find_camera, make_no_frame_error
from edgefsl.server.schemas import NewZone

ExpectedBox = Annotated[str | None, Query(description="x,y,width,height. Fail if the zone has another box.")]


def create_zone_router(monitor: Monitor) -> APIRouter:
    router, gallery = APIRouter(prefix="/api", tags=["watching"]), monitor.recognizer.gallery

    def find_editable_camera(name: str | None) -> CameraPipeline:
        camera = find_camera(monitor, name)
        if camera.zones_are_fixed:
            raise HTTPException(
                409, f"the zones of {camera.name} come from --zone or the settings file. Change them there."
            )
        return camera

    @router.put("/zones", status_code=204)
    def set_zone(body: NewZone) -> None:
        """Add a zone to a camera, or move that camera's zone of the same name."""
        camera, name = find_editable_camera(body.camera), validate_name(body.name)
        if camera.size is None:
            raise make_no_frame_error(camera)
        current_zones = gallery.read_snapshot().select_zones(camera.source_id, camera.size)
        if not body.move and any(zone.name == name for zone in current_zones):
            raise HTTPException(409, f"{camera.name} already has a zone named {name!r}. Nothing was changed.")
        if len({name, *(zone.name for zone in current_zones)}) > MAX_ZONES:
            raise HTTPException(409, f"{camera.name} has the maximum of {MAX_ZONES} zones. Delete one first.")
        x, y, width, height = body.box
        gallery.store_zone(Zone(name, x, y, width, height, camera.size), camera.source_id)

    @router.delete("/zones", status_code=204)
    def delete_zone(name: str, camera: CameraName = None, box: ExpectedBox = None) -> None:
        """Delete a camera's zone. The other cameras keep their zones."""
        pipeline, name, snapshot = find_editable_camera(camera), validate_name(name), gallery.read_snapshot()
        zones_by_source_id = _find_camera_zones(snapshot, pipeline, name)
        if not zones_by_source_id:
            raise _make_no_zone_error(pipeline, name)
        zones = snapshot.select_zones(pipeline.source_id, pipeline.size) if pipeline.size else []
        if box is not None and not any(str(zone) == f"{name}={box}" for zone in zones):
            raise HTTPException(409, f"the zone {name!r} has been moved since it was shown. Nothing was changed.")
        if legacy_zone := zones_by_source_id.get(LEGACY_SOURCE_ID):
            # Cameras without zones of their own share a format 1 zone, so each gets a copy before it is deleted.
            owner_ids = {pipeline.source_id, *(stored.source_id for stored in snapshot.stored_zones)}
            for other in monitor.cameras.values():
                if other.source_id not in owner_ids and not other.zones_are_fixed and _fits_camera(legacy_zone, other):
                    gallery.store_zone(legacy_zone, other.source_id)
        for source_id in zones_by_source_id:
            gallery.delete_zone(name, source_id)

    return router


def find_zone(monitor: Monitor, name: str, camera_name: str | None) -> Zone:
    """Return the zone `name` of the camera `camera_name`; for None, that of the first camera, or else any stored one.

    Never waits for the database. Raises HTTP 404 if there is no such zone, and InputError if `name` is ambiguous.
    """
    camera, name = find_camera(monitor, camera_name), validate_name(name)
    snapshot = monitor.recognizer.get_current_snapshot()
    if camera.zones_are_fixed:
        zones = [state.zone for state in camera.zone_states if state.zone and state.name == name]
    else:
        zones = list(_find_camera_zones(snapshot, camera, name).values())[:1]
    if not zones and camera_name is None:
        zones = list({stored.zone for stored in find_named_zones(snapshot.stored_zones, name, [None])})
    if not zones:
        raise _make_no_zone_error(camera, name)
    if len(zones) > 1:
        raise InputError(f"several sources have a zone named {name!r}. Specify `camera`.")
    return zones[0]


def _find_camera_zones(snapshot: GallerySnapshot, camera: CameraPipeline, name: str) -> dict[str, Zone]:
    """Return the zones called `name` by source id: first that of `camera`, then a format 1 zone that fits it."""
    stored_zones = {stored.source_id: stored.zone for stored in snapshot.stored_zones if stored.zone.name == name}
    zones: dict[str, Zone] = {}
    if camera.source_id is not None and camera.source_id in stored_zones:
        zones[camera.source_id] = stored_zones[camera.source_id]
    if LEGACY_SOURCE_ID in stored_zones and _fits_camera(stored_zones[LEGACY_SOURCE_ID], camera):
        zones[LEGACY_SOURCE_ID] = stored_zones[LEGACY_SOURCE_ID]
    return zones


def _fits_camera(zone: Zone, camera: CameraPipeline) -> bool:
    """Return whether `zone` has the aspect ratio of `camera`. True if the camera has not sent a frame yet."""
    return camera.size is None or zone.matches_aspect_ratio(camera.size)


def _make_no_zone_error(camera: CameraPipeline, name: str) -> HTTPException:
    return HTTPException(404, f"{camera.name} has no zone named {name!r}. /api/status lists each camera's zones.")
