"""Recording a gallery's edits, so that they can be reverted.

A record belongs to the process, and never to the gallery file. A deletion therefore erases its bytes from the file at
once, and the record's copy ends with the record or the process.
"""

import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from edgefsl.errors import GalleryError
from edgefsl.gallery import classes as class_table
from edgefsl.gallery import zones as zone_table
from edgefsl.gallery.database import Transaction
from edgefsl.gallery.shots import describe_shot_count
from edgefsl.gallery.snapshot import StoredZone

_MAX_MEMORY_BYTES = 16 << 20  # of one deletion; the rest goes to a private, unlinked file
_SHOT_TABLES = ("images", "embeddings", "object_cache")  # each has at most one row for a shot
_SELECT_CLASS_NAME = "SELECT name FROM shots LEFT JOIN classes ON class_id = classes.id WHERE shots.id = ?"


class Change(Protocol):
    def describe_change(self) -> str:
        """Return a sentence, without a full stop, for a list of changes."""

    def revert_change(self, transaction: Transaction) -> None: ...


_active_record: ContextVar[list[Change] | None] = ContextVar("active_record", default=None)


@contextmanager
def record_changes() -> Iterator[list[Change]]:
    """Yield a list that receives each edit that is committed in this context, for `Gallery.revert_changes`."""
    changes: list[Change] = []
    token = _active_record.set(changes)
    try:
        yield changes
    finally:
        _active_record.reset(token)


@contextmanager
def collect_changes() -> Iterator[list[Change] | None]:
    """Yield a list for one transaction's changes, or None outside `record_changes`. An exception discards them."""
    record = _active_record.get()
    changes: list[Change] = []
    yield None if record is None else changes
    if record is not None:
        record += changes


@dataclass(frozen=True)
class AddedShots:
    shot_ids: Sequence[int]
    counts: Counter[str | None]  # by class name

    @classmethod
    def read_shots(cls, transaction: Transaction, shot_ids: Sequence[int]) -> "AddedShots":
        return cls(shot_ids, Counter(transaction.query_value(_SELECT_CLASS_NAME, shot_id) for shot_id in shot_ids))

    def describe_change(self) -> str:
        return f"Added {_describe_shots(self.counts, 'to')}"

    def revert_change(self, transaction: Transaction) -> None:
        for shot_id in self.shot_ids:
            transaction.execute_query("DELETE FROM shots WHERE id = ?", shot_id)


@dataclass(frozen=True)
class MovedShots:
    shot_ids: Sequence[int]
    old_name: str
    new_name: str
    is_merge: bool

    def describe_change(self) -> str:
        verb, preposition = ("Merged", "into") if self.is_merge else ("Renamed", "to")
        return f"{verb} “{self.old_name}” {preposition} “{self.new_name}”"

    def revert_change(self, transaction: Transaction) -> None:
        if not class_table.move_shots(transaction, self.shot_ids, self.old_name):
            raise GalleryError(f"the shots of '{self.old_name}' have been deleted since. Undo that first.")


@dataclass(frozen=True)
class ChangedZones:
    before: Sequence[StoredZone]  # those that the edit moved or deleted
    after: Sequence[StoredZone]  # those that it moved or added

    @classmethod
    def compare_zones(cls, before: Sequence[StoredZone], after: Sequence[StoredZone]) -> "ChangedZones":
        return cls([zone for zone in before if zone not in after], [zone for zone in after if zone not in before])

    def describe_change(self) -> str:
        verb = "Set" if self.after else "Removed"
        return f"{verb} the zone “{(self.after or self.before)[0].zone.name}”"

    def revert_change(self, transaction: Transaction) -> None:
        keys, zones = {stored.key for stored in (*self.before, *self.after)}, zone_table.read_zones(transaction)
        if {stored for stored in zones if stored.key in keys} != set(self.after):
            raise GalleryError("the zone has been changed again since. Undo that first.")
        zone_table.replace_zones(transaction, [*self.before, *(stored for stored in zones if stored.key not in keys)])


class DeletedShots:
    """A copy of the shots `shot_ids`, which are about to be deleted, with their scenes and caches."""

    def __init__(self, transaction: Transaction, shot_ids: Sequence[int], spool_directory: Path) -> None:
        names = {shot_id: transaction.query_value(_SELECT_CLASS_NAME, shot_id) for shot_id in shot_ids}
        self._counts = Counter(names.values())
        # A class may be renamed before the revert. Its remaining shots then tell the new name.
        self._remaining_ids = {
            name: [shot_id for shot_id in class_table.list_shot_ids(transaction, name) if shot_id not in names]
            for name in self._counts
        }
        self._complete_scenes: dict[str, set[int]] = {}  # the ids of all of its shots, by digest
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES, dir=str(spool_directory))  # noqa: SIM115
        weakref.finalize(self, _close_file, self._file)
        try:
            for record in self._read_records(transaction, names):
                pickle.dump(record, self._file)
            self._file.flush()
        except OSError as error:
            raise GalleryError(
                f"cannot keep a copy for undo in {spool_directory}: {error.strerror}. Nothing was deleted. "
                "Free some disk space, or use `edgefsl gallery delete`."
            ) from None

    def describe_change(self) -> str:
        (name, count), *_ = self._counts.items()
        if name is not None and len(self._counts) == 1 and not self._remaining_ids[name]:
            return f"Deleted “{name}” and its {describe_shot_count(count)}"
        return f"Deleted {_describe_shots(self._counts, 'of')}"

    def revert_change(self, transaction: Transaction) -> None:
        """Insert the shots under their old ids. Those are never reused, so the caches by shot id stay valid."""
        class_ids = {name: self._find_class_id(transaction, name) for name in self._counts}
        scene_ids: dict[int, int] = {}  # by old id; the same image may have been stored again since
        self._file.seek(0)
        for _ in range(self._counts.total()):
            name, shot, scene, rows_by_table = pickle.load(self._file)
            if scene:
                _insert_row(transaction, "scenes", scene | {"is_complete": False}, "OR IGNORE")
                scene_ids[scene["id"]] = transaction.query_value(
                    "SELECT id FROM scenes WHERE digest = ?", scene["digest"]
                )
            references = {"class_id": class_ids[name], "scene_id": scene_ids.get(shot["scene_id"])}
            _insert_row(transaction, "shots", shot | references)
            for table, row in rows_by_table.items():
                _insert_row(transaction, table, row)
        for digest, shot_ids in self._complete_scenes.items():
            scene_id = transaction.query_value("SELECT id FROM scenes WHERE digest = ?", digest)
            if shot_ids <= _list_scene_shot_ids(transaction, scene_id):
                transaction.execute_query("UPDATE scenes SET is_complete = 1 WHERE id = ?", scene_id)

    def _read_records(self, transaction: Transaction, names: dict[int, str | None]) -> Iterator[tuple]:
        """Yield each shot's class name, row, scene (only with the first shot in it) and rows in _SHOT_TABLES."""
        seen_scene_ids = {None}
        for shot_id, name in names.items():
            shot = _read_row(transaction, "shots", "id", shot_id)
            scene: dict[str, Any] = {}
            if shot["scene_id"] not in seen_scene_ids:
                seen_scene_ids.add(shot["scene_id"])
                scene = _read_row(transaction, "scenes", "id", shot["scene_id"])
                if scene["is_complete"]:
                    self._complete_scenes[scene["digest"]] = _list_scene_shot_ids(transaction, scene["id"])
            rows = {table: row for table in _SHOT_TABLES if (row := _read_row(transaction, table, "shot_id", shot_id))}
            yield name, shot, scene, rows

    def _find_class_id(self, transaction: Transaction, name: str | None) -> int | None:
        for shot_id in self._remaining_ids[name]:
            if class_id := transaction.query_value("SELECT class_id FROM shots WHERE id = ?", shot_id):
                return class_id
        return class_table.ensure_class(transaction, name)


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing repeats a write that failed
        file.close()


def _read_row(transaction: Transaction, table: str, key_column: str, key: int) -> dict[str, Any]:
    """Return the values by column name, or an empty dictionary if there is no such row."""
    cursor = transaction.connection.execute(f"SELECT * FROM {table} WHERE {key_column} = ?", (key,))
    return {column[0]: value for row in cursor for column, value in zip(cursor.description, row, strict=True)}


def _insert_row(transaction: Transaction, table: str, row: dict[str, Any], conflict_clause: str = "") -> None:
    """`row` holds every column, in the table's order."""
    placeholders = ", ".join("?" * len(row))
    transaction.execute_query(f"INSERT {conflict_clause} INTO {table} VALUES ({placeholders})", *row.values())


def _list_scene_shot_ids(transaction: Transaction, scene_id: int) -> set[int]:
    return {row[0] for row in transaction.execute_query("SELECT id FROM shots WHERE scene_id = ?", scene_id)}


def _describe_shots(counts: Counter[str | None], preposition: str) -> str:
    names = ["the background" if name is None else f"“{name}”" for name in counts]
    target = names[0] if len(names) == 1 else f"{len(names)} classes"
    return f"{describe_shot_count(counts.total())} {preposition} {target}"
