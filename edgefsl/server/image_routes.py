"""Routes that enroll one uploaded image, match it, or detect in it."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request

from edgefsl.imaging.conversion import convert_to_bgr
from edgefsl.live.monitor import Monitor
from edgefsl.recognizer import EnrollReport, Match
from edgefsl.recognizer.shot_loader import CroppedImage
from edgefsl.server.schemas import Detections, Report, Target
from edgefsl.server.uploads import IMAGE_BODY_SCHEMA, UploadQueue
from edgefsl.server.zone_routes import find_zone

ZoneName = Annotated[str | None, Query(description="Crop the image to this zone. Default: the whole image.")]
FilterZoneName = Annotated[str | None, Query(description="Keep only the objects whose center is in this zone.")]
ZoneCameraName = Annotated[str | None, Query(description="The camera that `zone` belongs to.")]
TopK = Annotated[int | None, Query(ge=1, description="Fill `candidates` with this many of the nearest classes.")]


def create_image_router(monitor: Monitor) -> APIRouter:
    router, recognizer = APIRouter(prefix="/api", tags=["teaching"]), monitor.recognizer
    # Separate queues: an enrollment can wait for a database lock and a detection for a refit, and a match must not
    # wait behind them.
    enrollment_uploads, detection_uploads, match_uploads = UploadQueue(), UploadQueue(), UploadQueue()

    @router.post("/photos", name="add_photo", openapi_extra=IMAGE_BODY_SCHEMA)
    async def enroll_image(
        request: Request,
        name: str | None = None,
        background: bool = False,
        zone: ZoneName = None,
        camera: ZoneCameraName = None,
    ) -> Report:
        """Enroll the image in the request body, in the class `name` or in the background."""
        class_name = Target(name=name, background=background).get_class_name()

        def enroll_file(path: Path) -> EnrollReport:
            if zone is None:
                return recognizer.enroll_many({class_name: path})[0]
            # Cropped here, because enroll_many would store a copy of the zone.
            crop = find_zone(monitor, zone, camera).crop_image(convert_to_bgr(path))
            return recognizer.enroll_many({class_name: [CroppedImage(crop, path.name)]})[0]

        return Report.build_from_report(await enrollment_uploads.process_upload(request, enroll_file))

    @router.post("/match", name="match_photo", openapi_extra=IMAGE_BODY_SCHEMA)
    async def match_image(
        request: Request, zone: ZoneName = None, camera: ZoneCameraName = None, top_k: TopK = None
    ) -> Match:
        """Classify the image in the request body."""

        def match_file(path: Path) -> Match:
            return recognizer.match(path, zone=None if zone is None else find_zone(monitor, zone, camera), top_k=top_k)

        return await match_uploads.process_upload(request, match_file)

    @router.post("/detect", openapi_extra=IMAGE_BODY_SCHEMA)
    async def detect_objects(
        request: Request, zone: FilterZoneName = None, camera: ZoneCameraName = None
    ) -> Detections:
        """Find and label the objects in the image in the request body. Boxes are in the pixels of the upright image."""

        def detect_file(path: Path) -> Detections:
            detections = recognizer.detect(path, zone=None if zone is None else find_zone(monitor, zone, camera))
            return Detections.model_validate({"detections": detections}, from_attributes=True)

        return await detection_uploads.process_upload(request, detect_file)

    return router
