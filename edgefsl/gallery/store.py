"""Reading and changing a gallery's classes, shots, scenes, zones, settings and caches."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np

from edgefsl.errors import GalleryError
from edgefsl.filesystem import get_default_gallery_path
from edgefsl.gallery import scenes as scene_table
from edgefsl.gallery import undo
from edgefsl.gallery import zones as zone_table
from edgefsl.gallery.classes import (
    ClassVersions,
    check_class_versions,
    ensure_class,
    find_class_id,
    get_class_id,
    list_shot_ids,
    move_shots,
    relabel_shot,
)
from edgefsl.gallery.database import Database, Transaction
from edgefsl.gallery.following import FOLLOW_KEYS, check_editable
from edgefsl.gallery.replacement_plan import ReplacementPlan
from edgefsl.gallery.schema import CREATE_OBJECT_CACHE
from edgefsl.gallery.scrubbing import scrub_origins
from edgefsl.gallery.shots import NewShot, Shot, normalize_name, redact_origin, sanitize_text
from edgefsl.gallery.snapshot import GallerySnapshot as GallerySnapshot
from edgefsl.gallery.snapshot import StoredZone
from edgefsl.imaging.geometry import Box, Zone

MAX_CLASSES, MAX_BACKGROUND_SHOTS, MAX_SHOTS = 5_000, 5_000, 100_000
EMBEDDING_DTYPE = np.dtype("<f2")
_SELECT_REVISION = "SELECT revision FROM state"
_FORMAT_2_SHOT_COLUMNS = "relabeled", "scene_id", "box_x", "box_y", "box_width", "box_height"
_DETECTOR_FIT_PATTERN = "detector/*"


class Gallery:
    """A gallery file. Threads and processes may share it, and every change is atomic."""

    def __init__(self, path: str | os.PathLike[str] | None = None, create: bool = True) -> None:
        self.path = Path(path if path is not None else get_default_gallery_path()).expanduser()
        self._database = Database(self.path.absolute(), create)
        self._is_blocking = True
        with suppress(GalleryError):  # a read-only or locked file is redacted by read_snapshot instead
            scrub_origins(self._database)

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> "Gallery":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def create_nonblocking_view(self) -> "Gallery":
        """Return a Gallery on the same connections that raises GalleryBusyError instead of waiting for a lock."""
        view = copy.copy(self)
        view._is_blocking = False
        return view

    def get_revision(self) -> int:
        """Return a counter that increases with every change to the classes, shots, zones or settings."""
        if not self._is_blocking:  # runs once per match
            return self._database.poll_value(_SELECT_REVISION)
        with self._open_read() as transaction:
            return _read_revision(transaction)

    def read_snapshot(self) -> GallerySnapshot:
        with self._open_read() as transaction:
            revision, settings = _read_revision(transaction), _read_settings(transaction)
            stored_zones, scenes = zone_table.read_zones(transaction), scene_table.read_scenes(transaction)
            columns = ", ".join(name if transaction.format_version >= 2 else "NULL" for name in _FORMAT_2_SHOT_COLUMNS)
            rows = transaction.execute_query(
                f"SELECT shots.id, name, digest, origin, added, {columns} "
                "FROM shots LEFT JOIN classes ON class_id = classes.id ORDER BY name, shots.id"
            )
        shots_by_class: dict[Any, list[Shot]] = {}
        for shot_id, name, digest, origin, added, relabeled, scene_id, *coordinates in rows:
            box = None if coordinates[0] is None else Box(*coordinates)
            shot = Shot(shot_id, name, digest, redact_origin(origin), added, relabeled, box, scenes.get(scene_id))
            shots_by_class.setdefault(name, []).append(shot)
        background = shots_by_class.pop(None, [])
        return GallerySnapshot(revision, shots_by_class, background, stored_zones, settings)

    def list_shots(self, name: str) -> list[Shot]:
        with self._open_read() as transaction:
            get_class_id(transaction, name)
        return self.read_snapshot().get_shots(normalize_name(name))

    def read_shot_image(self, shot_id: int) -> bytes | None:
        """Return a shot's JPEG, or None if the shot does not exist."""
        with self._open_read() as transaction:
            return transaction.query_value("SELECT jpeg FROM images WHERE shot_id = ?", shot_id)

    def read_scene_image(self, scene_id: int) -> bytes | None:
        """Return a scene's JPEG, or None if the scene does not exist."""
        with self._open_read() as transaction:
            return scene_table.read_scene_image(transaction, scene_id)

    def get_settings(self) -> dict[str, Any]:
        with self._open_read() as transaction:
            return _read_settings(transaction)

    def update_settings(self, settings: Mapping[str, object]) -> None:
        """Write `settings` without validating them. A value of None deletes its key."""
        with self._open_revision(changes_shots=False) as transaction:
            _write_settings(transaction, settings)

    def add_shots(
        self,
        shots: Iterable[NewShot],
        key: str = "",
        zones: Sequence[Zone] = (),
        settings: Mapping[str, object] | None = None,
        *,
        source_id: str | None = None,
    ) -> list[int]:
        """Store `shots`, their embeddings under the cache `key`, `zones` for `source_id`, and `settings`.

        Return the new shot ids.
        """
        with undo.collect_changes() as changes, self._open_revision() as transaction:
            shot_ids = _insert_shots(transaction, shots, key)
            if changes is not None and shot_ids:
                changes.append(undo.AddedShots.read_shots(transaction, shot_ids))
            for zone in zones:
                zone_table.set_zone(transaction, zone, source_id, always_inherit=False)
            _write_settings(transaction, settings or {})
            _check_stored_counts(transaction)
        return shot_ids

    def apply_import(
        self,
        expected_revision: int,
        shots: Iterable[NewShot],
        relabeled_shots: Iterable[Shot],
        stored_zones: Iterable[StoredZone],
        settings: Mapping[str, object],
    ) -> bool:
        """Add `shots`, write the `name` and `relabeled` of `relabeled_shots`, and store `stored_zones` and `settings`.

        If the revision is not `expected_revision`, write none of them and return False.
        """
        with self._open_revision() as transaction:
            if _read_revision(transaction) != expected_revision:
                return False
            for shot in relabeled_shots:
                relabel_shot(transaction, shot.id, ensure_class(transaction, shot.name), shot.relabeled)
            _insert_shots(transaction, shots, "")
            for stored in stored_zones:
                zone_table.write_zone(transaction, stored.zone, stored.source_id)
            _write_settings(transaction, settings)
            _check_stored_counts(transaction)
        return True

    def apply_replacement(
        self,
        plan: ReplacementPlan,
        new_shots: Iterable[NewShot],
        key: str,
        embeddings: Mapping[str, np.ndarray],
        followed_source: str | None = None,
    ) -> bool:
        """Carry out `plan`, whose new shots are `new_shots`. Return False if the gallery has changed since it was made.

        `embeddings`, by digest, are cached under `key`. `followed_source` is the source that the gallery follows.
        """
        with self._open_write() as transaction:
            check_editable(_read_settings(transaction), followed_source)
            if _read_revision(transaction) != plan.revision:
                return False
            with _increment_revision(transaction, plan.changes_shots):
                # Insert before deleting, so that a scene is kept if any shot still uses it.
                _insert_shots(transaction, new_shots, key)
                for shot in plan.updated_shots:
                    relabel_shot(transaction, shot.id, ensure_class(transaction, shot.name), shot.relabeled)
                for shot in plan.deleted_shots:
                    transaction.execute_query("DELETE FROM shots WHERE id = ?", shot.id)
                scene_table.set_completeness(transaction, plan.scenes)
                zone_table.replace_zones(transaction, plan.stored_zones)
                _write_settings(transaction, plan.settings)
                for shot_id, digest in transaction.execute_query("SELECT id, digest FROM shots"):
                    if digest in embeddings:
                        _write_embeddings(transaction, shot_id, key, embeddings[digest])
                _check_stored_counts(transaction)
        return True

    def set_follow_state(self, state: Mapping[str, object]) -> None:
        """Write the FOLLOW_KEYS of `state`, and delete those that it lacks, whatever source the gallery follows."""
        with self._open_write() as transaction, _increment_revision(transaction, changes_shots=False):
            _write_settings(transaction, {key: state.get(key) for key in FOLLOW_KEYS})

    def rename_class(
        self, old: str, new: str, merge: bool = False, *, expected_versions: ClassVersions | None = None
    ) -> None:
        """Here and in the deletions, nothing changes unless each class of `expected_versions` is at that version."""
        new = normalize_name(new)
        with undo.collect_changes() as changes, self._open_revision() as transaction:
            check_class_versions(transaction, expected_versions)
            old_id, existing_id = get_class_id(transaction, old), find_class_id(transaction, new)
            if existing_id == old_id:
                return
            if existing_id is not None and not merge:
                raise GalleryError(f"there is already a class named '{new}'. To join the two, add --merge.")
            shot_ids = list_shot_ids(transaction, old)
            move_shots(transaction, shot_ids, new)
            if changes is not None:
                changes.append(undo.MovedShots(shot_ids, normalize_name(old), new, existing_id is not None))

    def delete_class(self, name: str, *, expected_versions: ClassVersions | None = None) -> None:
        with self._open_deletion(expected_versions) as (transaction, shot_ids):
            get_class_id(transaction, name)
            shot_ids += list_shot_ids(transaction, name)

    def delete_shots(
        self, shot_ids: Iterable[int], name: str | None = None, *, expected_versions: ClassVersions | None = None
    ) -> None:
        """Delete shots, which must belong to the class `name` if it is given. A class without shots is deleted."""
        with self._open_deletion(expected_versions) as (transaction, deleted_ids):
            expected_class_id = None if name is None else get_class_id(transaction, name)
            for shot_id in dict.fromkeys(shot_ids):
                # As text, because sqlite3 cannot bind an integer above 64 bits.
                rows = transaction.execute_query("SELECT class_id FROM shots WHERE id = ?", str(shot_id))
                if not rows or expected_class_id not in (None, rows[0][0]):
                    scope = "the gallery" if name is None else f"'{name}'"
                    raise GalleryError(f"{scope} has no shot {shot_id}. `edgefsl gallery list NAME` shows the numbers.")
                deleted_ids.append(shot_id)

    def delete_background(self, *, expected_versions: ClassVersions | None = None) -> None:
        with self._open_deletion(expected_versions) as (transaction, shot_ids):
            shot_ids += list_shot_ids(transaction, None)

    def store_zone(self, zone: Zone, source_id: str | None = None) -> None:
        """Add or move one zone of `source_id`. Every other zone that applies to that source still does."""
        with self._open_zone_edit() as transaction:
            zone_table.set_zone(transaction, zone, source_id, always_inherit=True)

    def delete_zone(self, name: str, source_id: str | None = None) -> None:
        """Delete the zone `name` of `source_id`, or else the format 1 zone of that name.

        With `source_id=None` and neither of those, delete the zone of the only source that has one called `name`.
        """
        with self._open_zone_edit() as transaction:
            zone_table.delete_zone(transaction, name, source_id)

    def revert_changes(self, changes: Sequence[undo.Change]) -> None:
        """Revert the result of `record_changes`, last change first, in one transaction. Later edits are kept."""
        changes_shots = not all(isinstance(change, undo.ChangedZones) for change in changes)
        with self._open_revision(changes_shots) as transaction:
            for change in reversed(changes):
                change.revert_change(transaction)
            _check_stored_counts(transaction)

    def read_embeddings(self, shot_ids: Iterable[int], key: str) -> dict[int, np.ndarray]:
        """Return flattened embeddings by shot id, for those of `shot_ids` that are cached under `key`."""
        sql = "SELECT vectors FROM embeddings WHERE shot_id = ? AND key = ?"
        with self._open_read() as transaction:
            blobs = {shot_id: transaction.query_value(sql, shot_id, key) for shot_id in shot_ids}
        return {shot_id: np.frombuffer(blob, EMBEDDING_DTYPE) for shot_id, blob in blobs.items() if blob is not None}

    def store_embeddings(self, key: str, embeddings: Mapping[int, np.ndarray]) -> None:
        with self._open_write() as transaction:
            for shot_id, vectors in embeddings.items():
                _write_embeddings(transaction, shot_id, key, vectors)

    def read_object_cache(self, shot_ids: Iterable[int], key: str) -> dict[int, bytes]:
        """Return the data of `store_object_cache` by shot id, for those of `shot_ids` that have it under `key`."""
        sql = "SELECT data FROM object_cache WHERE shot_id = ? AND key = ?"
        with self._open_read() as transaction:
            if not transaction.query_value("SELECT 1 FROM sqlite_master WHERE name = 'object_cache'"):  # format 1
                return {}
            blobs = {shot_id: transaction.query_value(sql, shot_id, key) for shot_id in shot_ids}
        return {shot_id: blob for shot_id, blob in blobs.items() if blob is not None}

    def store_object_cache(self, key: str, data_by_shot_id: Mapping[int, bytes]) -> None:
        """Replace what detection has cached about each shot. Shots that no longer exist are skipped."""
        sql = "REPLACE INTO object_cache SELECT id, ?, ? FROM shots WHERE id = ?"
        with self._open_write() as transaction:
            transaction.execute_query(CREATE_OBJECT_CACHE)
            for shot_id, data in data_by_shot_id.items():
                transaction.execute_query(sql, key, data, shot_id)

    def read_cached_fit(self, key: str, revision: int) -> bytes | None:
        """Return the fit cached under `key`, if the gallery is still at `revision`."""
        with self._open_read() as transaction:
            return transaction.query_value("SELECT data FROM fits, state WHERE key = ? AND revision = ?", key, revision)

    def store_fit(self, key: str, revision: int, data: bytes) -> None:
        """Replace the cached fit of the same kind, if the gallery is still at `revision`.

        A `key` that starts with "detector/" is a detector's, and any other a classifier's.
        """
        with self._open_write() as transaction:
            if _read_revision(transaction) == revision:
                sql = "DELETE FROM fits WHERE (key GLOB ?) = (? GLOB ?)"
                transaction.execute_query(sql, _DETECTOR_FIT_PATTERN, key, _DETECTOR_FIT_PATTERN)
                transaction.execute_query("INSERT INTO fits VALUES (?, ?)", key, data)

    def _open_read(self) -> AbstractContextManager[Transaction]:
        return self._database.open_transaction(write=False, blocking=self._is_blocking)

    def _open_write(self) -> AbstractContextManager[Transaction]:
        return self._database.open_transaction(write=True, blocking=self._is_blocking)

    @contextmanager
    def _open_revision(self, changes_shots: bool = True) -> Iterator[Transaction]:
        """Open a write transaction for a local edit, which a gallery that follows a source refuses."""
        with self._open_write() as transaction, _increment_revision(transaction, changes_shots):
            check_editable(_read_settings(transaction))
            yield transaction

    @contextmanager
    def _open_deletion(self, expected_versions: ClassVersions | None) -> Iterator[tuple[Transaction, list[int]]]:
        """Open a local edit, and delete the shots whose ids the block appends to the list."""
        with undo.collect_changes() as changes, self._open_revision() as transaction:
            check_class_versions(transaction, expected_versions)
            shot_ids: list[int] = []
            yield transaction, shot_ids
            if changes is not None and shot_ids:
                changes.append(undo.DeletedShots(transaction, shot_ids, self._database.path.parent))
            for shot_id in shot_ids:
                transaction.execute_query("DELETE FROM shots WHERE id = ?", shot_id)

    @contextmanager
    def _open_zone_edit(self) -> Iterator[Transaction]:
        with undo.collect_changes() as changes, self._open_revision(changes_shots=False) as transaction:
            previous_zones = zone_table.read_zones(transaction)
            yield transaction
            change = undo.ChangedZones.compare_zones(previous_zones, zone_table.read_zones(transaction))
            if changes is not None and (change.before or change.after):
                changes.append(change)


@contextmanager
def _increment_revision(transaction: Transaction, changes_shots: bool) -> Iterator[None]:
    """Migrate the file if necessary. After the block, increment the revision, and delete what it made obsolete."""
    transaction.migrate_schema()
    yield
    if changes_shots:
        transaction.execute_query(
            "DELETE FROM classes WHERE NOT EXISTS (SELECT 1 FROM shots WHERE class_id = classes.id)"
        )
        transaction.execute_query("DELETE FROM fits")
    transaction.execute_query("UPDATE state SET revision = revision + 1")


def check_limits(class_count: int, background_shot_count: int, shot_count: int) -> None:
    """Raise GalleryError if a count exceeds its limit."""
    for noun, count, max_count in (
        ("classes", class_count, MAX_CLASSES),
        ("background shots", background_shot_count, MAX_BACKGROUND_SHOTS),
        ("shots", shot_count, MAX_SHOTS),
    ):
        if count > max_count:
            raise GalleryError(f"a gallery holds {max_count:,} {noun} at most, and this would make {count:,}.")


def _check_stored_counts(transaction: Transaction) -> None:
    sql = "SELECT count(DISTINCT class_id), count(*) - count(class_id), count(*) FROM shots"
    check_limits(*transaction.execute_query(sql)[0])


def _read_revision(transaction: Transaction) -> int:
    return transaction.query_value(_SELECT_REVISION)


def _read_settings(transaction: Transaction) -> dict[str, Any]:
    return dict(transaction.execute_query("SELECT key, value FROM settings"))


def _write_settings(transaction: Transaction, settings: Mapping[str, object]) -> None:
    for key, value in settings.items():
        if value is None:
            transaction.execute_query("DELETE FROM settings WHERE key = ?", key)
        else:
            transaction.execute_query("REPLACE INTO settings VALUES (?, ?)", key, value)


def _insert_shots(transaction: Transaction, shots: Iterable[NewShot], key: str) -> list[int]:
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    shot_ids = []
    for shot in shots:
        class_id, origin = ensure_class(transaction, shot.name), sanitize_text(redact_origin(shot.origin))
        scene_id = scene_table.ensure_scene(transaction, shot.scene) if shot.scene else None
        coordinates = [float(value) for value in shot.box] if shot.box else [None] * 4
        row = class_id, shot.digest, origin, shot.added or now, shot.relabeled, scene_id, *coordinates
        transaction.execute_query("INSERT INTO shots VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
        shot_id = transaction.query_value("SELECT last_insert_rowid()")
        transaction.execute_query("INSERT INTO images VALUES (?, ?)", shot_id, shot.jpeg)
        if shot.embeddings is not None:
            _write_embeddings(transaction, shot_id, key, shot.embeddings)
        shot_ids.append(shot_id)
    return shot_ids


def _write_embeddings(transaction: Transaction, shot_id: int, key: str, vectors: np.ndarray) -> None:
    blob = vectors.astype(EMBEDDING_DTYPE).tobytes()
    transaction.execute_query("REPLACE INTO embeddings SELECT id, ?, ? FROM shots WHERE id = ?", key, blob, shot_id)
