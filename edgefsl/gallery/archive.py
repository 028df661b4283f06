"""Export and import: a gallery as a zip of JPEG files and a gallery.json, independent of any model."""

import logging
import zipfile
from collections.abc import Collection
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from edgefsl.errors import GalleryError, InputError
from edgefsl.filesystem import write_atomically
from edgefsl.gallery.export_delta import OMITTED_PREFIX, DeltaBase
from edgefsl.gallery.export_index import FORMAT_VERSION, INDEX_FILE, ExportSettings, Index
from edgefsl.gallery.export_reader import ExportReader
from edgefsl.gallery.following import check_editable
from edgefsl.gallery.import_plan import Relabeling, plan_import
from edgefsl.gallery.snapshot import GallerySnapshot
from edgefsl.gallery.store import Gallery
from edgefsl.matchers.classifier import MATCHERS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportResult:
    added_count: int
    ignored_settings: dict[str, object]  # the export's settings that differ from the gallery's
    relabelings: list[Relabeling]


def export_gallery(gallery: Gallery, path: Path, overwrite: bool = False) -> int:
    """Write `gallery` to the zip file `path`, and return the shot count."""
    if path.is_dir() or (path.exists() and path.samefile(gallery.path)):
        raise InputError(f"{path} is a directory, or the gallery itself. Name a new file, such as gallery.zip.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Name another file, or add --force to replace it.")
    with write_atomically(path) as temporary_path:
        temporary_path.touch(0o600)
        with temporary_path.open("wb") as file:
            return len(write_export(gallery, file).shots)


def write_export(gallery: Gallery, file: IO[bytes], base: DeltaBase | None = None) -> GallerySnapshot:
    """Write exactly one revision of `gallery` to the seekable `file`, and return it. With `base`, write a delta."""
    while True:  # repeats if another writer deletes a shot meanwhile
        snapshot = gallery.read_snapshot()
        file.seek(0)
        file.truncate()
        with zipfile.ZipFile(file, "w") as archive:
            if _write_members(gallery, snapshot, archive, base.find_known_shots(snapshot) if base else set()):
                return snapshot
        if gallery.get_revision() == snapshot.revision:
            raise GalleryError(f"{gallery.path} is damaged: a shot has no image. Restore it from a copy.")


def _write_members(
    gallery: Gallery, snapshot: GallerySnapshot, archive: zipfile.ZipFile, omitted_ids: set[int]
) -> bool:
    """Write the index of `snapshot`, and its images except those of `omitted_ids`. Return False if one is deleted."""
    scenes = dict.fromkeys(shot.scene for shot in snapshot.shots if shot.scene)
    scene_indices = {scene: index for index, scene in enumerate(scenes)}
    included_scenes = {shot.scene for shot in snapshot.shots if shot.id not in omitted_ids}
    scene_entries: list[dict] = []
    shot_entries: list[dict] = []
    for scene in scenes:
        member_name = OMITTED_PREFIX + scene.digest
        if scene in included_scenes:
            if (jpeg := gallery.read_scene_image(scene.id)) is None:
                return False
            member_name = f"scenes/{len(scene_entries) + 1}.jpg"
            archive.writestr(member_name, jpeg)
        scene_entries.append({"file": member_name, "is_complete": scene.is_complete})
    for shot in snapshot.shots:
        member_name = OMITTED_PREFIX + shot.digest
        if shot.id not in omitted_ids:
            if (jpeg := gallery.read_shot_image(shot.id)) is None:
                return False
            member_name = f"shots/{len(shot_entries) + 1}.jpg"  # a class name may not be a valid path
            archive.writestr(member_name, jpeg)
        box, scene_index = tuple(shot.box) if shot.box else None, scene_indices[shot.scene] if shot.scene else None
        shot_entries.append(vars(shot) | {"file": member_name, "box": box, "scene": scene_index})
    zone_entries = [asdict(stored.zone) | {"source": stored.source_id} for stored in snapshot.stored_zones]
    fields = {"settings": snapshot.settings, "zones": zone_entries, "shots": shot_entries, "scenes": scene_entries}
    index = Index.model_validate({"format_version": FORMAT_VERSION, **fields})
    archive.writestr(INDEX_FILE, index.model_dump_json(indent=1), zipfile.ZIP_DEFLATED)
    return True


def import_gallery(gallery: Gallery, path: Path, models: Collection[str]) -> ImportResult:
    """Atomically add the shots and zones of the export `path` that `gallery` lacks; see `plan_import` for conflicts.

    An empty gallery also takes the export's settings. The model must be among `models`, so that an export cannot
    select a local directory.
    """
    with closing(ExportReader(path, str(path))) as export:
        result = _import_export(gallery, export, models)
    for relabeling in result.relabelings:
        log.info("%s", relabeling)
    return result


def _import_export(gallery: Gallery, export: ExportReader, models: Collection[str]) -> ImportResult:
    while True:  # repeats if another writer changes the gallery between the plan and the transaction
        snapshot = gallery.read_snapshot()
        check_editable(snapshot.settings)
        with export.translate_errors():
            plan = plan_import(snapshot.shots, export.shots)
        export.validate_images(plan.new_shots)  # before the transaction, which locks the gallery
        zone_keys = {stored.key for stored in snapshot.stored_zones}
        new_zones = [stored for stored in reversed(export.stored_zones) if stored.key not in zone_keys]
        settings = {} if snapshot.shots else _select_settings(export.settings, models)
        has_changes = plan.new_shots or plan.relabeled_shots or new_zones or settings
        if not has_changes or gallery.apply_import(
            snapshot.revision, map(export.load_new_shot, plan.new_shots), plan.relabeled_shots, new_zones, settings
        ):
            break
    stored_settings = snapshot.settings | settings
    export_settings = export.settings.model_dump(exclude_none=True, exclude={"model_version"})
    ignored_settings = {key: value for key, value in export_settings.items() if stored_settings.get(key) != value}
    return ImportResult(len(plan.new_shots), ignored_settings, plan.relabelings)


def _select_settings(settings: ExportSettings, models: Collection[str]) -> dict[str, object]:
    selected: dict[str, object] = {}
    if settings.model in models:
        selected |= {"model": settings.model, "model_version": settings.model_version}
    if settings.matcher in MATCHERS:
        selected["matcher"] = settings.matcher
    if settings.tolerance is not None:
        selected["tolerance"] = settings.tolerance
    return selected
