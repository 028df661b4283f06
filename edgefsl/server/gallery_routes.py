"""Routes that list, rename and delete classes and shots. Names go in the query, since they may contain `/` or `..`."""

from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Path, Query, Response

from edgefsl.api import Recognizer
from edgefsl.gallery.classes import ClassVersions
from edgefsl.gallery.shots import SHOT_SIZE, Shot, compute_class_version, decode_shot, normalize_name
from edgefsl.imaging.drawing import GREEN, draw_boxes
from edgefsl.recognizer.object_views import crop_fraction_box, get_frame_box
from edgefsl.server.camera_routes import JpegResponse
from edgefsl.server.gallery_warnings import WarningCache
from edgefsl.server.schemas import Classes, ClassWarnings, GalleryClass, Renaming
from edgefsl.server.streams import encode_preview

_THUMBNAIL_SIZE = 160  # pixels, on the longer side

ShotId = Annotated[int, Path(ge=0, lt=2**63)]
ClassVersion = Annotated[str | None, Query(description="From /api/classes. Fail if the class has changed since.")]
ShotView = Annotated[
    Literal["stored", "boxed", "thumbnail"],
    Query(description="`boxed` outlines the object of a frame, and `thumbnail` is a small crop of it."),
]


def create_gallery_router(recognizer: Recognizer, warning_cache: WarningCache) -> APIRouter:
    router, gallery = APIRouter(prefix="/api", tags=["gallery"]), recognizer.gallery

    def require_class(name: str) -> str:
        """Return the normalized `name`, or raise HTTP 404 if there is no such class."""
        if normalize_name(name) not in recognizer.get_current_snapshot().classes:
            raise HTTPException(404, f"there is no class named {name!r}. Nothing was changed.")
        return normalize_name(name)

    def read_shot(shot_id: int) -> tuple[Shot | None, bytes]:
        """The shot's record is None if a lock has kept it from the current snapshot."""
        if (jpeg := gallery.read_shot_image(shot_id)) is None:
            raise HTTPException(404, f"the gallery has no shot {shot_id}.")
        return recognizer.get_current_snapshot().shots_by_id.get(shot_id), jpeg

    @router.get("/classes")
    def list_classes() -> Classes:
        """List the shot ids of every class and of the background."""
        snapshot = recognizer.get_current_snapshot()
        ids_by_class = {name: [shot.id for shot in shots] for name, shots in snapshot.classes.items()}
        background_ids = [shot.id for shot in snapshot.background]
        return Classes(
            classes=[
                GalleryClass(name=name, shots=shot_ids, version=compute_class_version(shot_ids))
                for name, shot_ids in ids_by_class.items()
            ],
            background=background_ids,
            background_version=compute_class_version(background_ids),
        )

    @router.patch("/classes", status_code=204)
    def rename_class(name: str, renaming: Renaming, version: ClassVersion = None) -> None:
        old_name, new_name = require_class(name), normalize_name(renaming.name)
        if new_name != old_name and new_name in recognizer.get_current_snapshot().classes and not renaming.merge:
            raise HTTPException(409, f"there is already a class named {new_name!r}. To merge the two, set merge.")
        versions = {**_map_version(new_name, renaming.version), **_map_version(old_name, version)}
        gallery.rename_class(old_name, new_name, renaming.merge, expected_versions=versions)

    @router.delete("/classes", status_code=204)
    def delete_class(name: str, version: ClassVersion = None) -> None:
        name = require_class(name)
        gallery.delete_class(name, expected_versions=_map_version(name, version))

    @router.delete("/background", status_code=204)
    def delete_background(version: ClassVersion = None) -> None:
        gallery.delete_background(expected_versions=_map_version(None, version))

    @router.get("/shots/{shot_id}", response_class=JpegResponse)
    def get_shot(shot_id: ShotId, view: ShotView = "stored") -> Response:
        shot, jpeg = read_shot(shot_id)
        box = shot and get_frame_box(shot)
        if view == "thumbnail":
            image = decode_shot(jpeg)
            jpeg = encode_preview(crop_fraction_box(image, box) if box else image, _THUMBNAIL_SIZE)
        elif view == "boxed" and box:
            image = decode_shot(jpeg)
            outline = box.scale_axes(image.shape[1], image.shape[0]), "object", GREEN
            jpeg = encode_preview(draw_boxes(image, [outline]), 2 * SHOT_SIZE)
        return JpegResponse(jpeg)

    @router.delete("/shots/{shot_id}", status_code=204)
    def delete_shot(shot_id: ShotId, version: ClassVersion = None) -> None:
        """Delete a shot. Deleting a class's last shot deletes the class."""
        shot, _ = read_shot(shot_id)
        gallery.delete_shots([shot_id], expected_versions=_map_version(shot.name if shot else None, version))

    @router.get("/warnings")
    def list_warnings(
        cached: Annotated[bool, Query(description="Return the last result, without checking the gallery.")] = False,
    ) -> list[ClassWarnings]:
        """List the classes that are confused with others, have too few distinct views, or have suspect shots."""
        return warning_cache.get_cached_warnings() if cached else warning_cache.get_warnings()

    return router


def _map_version(name: str | None, version: str | None) -> ClassVersions:
    return {} if version is None else {name: version}
