"""Queries on the `classes` table, and on the class of a shot."""

import difflib
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta, timezone

from edgefsl.errors import GalleryError, InputError
from edgefsl.gallery.database import Transaction
from edgefsl.gallery.shots import compute_class_version, describe_class, describe_shot_count, normalize_name

ClassVersions = Mapping[str | None, str]  # `compute_class_version` by class name; None is the background


class MissingClassError(GalleryError, InputError):
    """A class name that the gallery does not have."""


def find_class_id(transaction: Transaction, name: str) -> int | None:
    return transaction.query_value("SELECT id FROM classes WHERE name = ?", normalize_name(name))


def get_class_id(transaction: Transaction, name: str) -> int:
    name = normalize_name(name)
    if (class_id := find_class_id(transaction, name)) is not None:
        return class_id
    class_names = [row[0] for row in transaction.execute_query("SELECT name FROM classes")]
    suggestions = difflib.get_close_matches(name, class_names, n=1)
    advice = f"Did you mean '{suggestions[0]}'?" if suggestions else "`edgefsl gallery list` shows the classes."
    raise MissingClassError(f"there is no class named '{name}'. {advice}")


def ensure_class(transaction: Transaction, name: str | None) -> int | None:
    if name is None:
        return None
    transaction.execute_query("INSERT OR IGNORE INTO classes VALUES (NULL, ?)", normalize_name(name))
    return get_class_id(transaction, name)


def list_shot_ids(transaction: Transaction, name: str | None) -> list[int]:
    """Return the ascending shot ids of the class `name`, which need not exist, or of the background for None."""
    class_id = None if name is None else find_class_id(transaction, name)
    if name is not None and class_id is None:
        return []
    rows = transaction.execute_query("SELECT id FROM shots WHERE class_id IS ? ORDER BY id", class_id)
    return [row[0] for row in rows]


def check_class_versions(transaction: Transaction, expected_versions: ClassVersions | None) -> None:
    """Raise GalleryError unless each class of `expected_versions` still has the shots of that version."""
    for name, version in (expected_versions or {}).items():
        shot_ids = list_shot_ids(transaction, name)
        if compute_class_version(shot_ids) != version:
            state = f"now has {describe_shot_count(len(shot_ids))}" if shot_ids else "is gone"
            raise GalleryError(
                f"{describe_class(name)} has changed since it was shown, and {state}. Nothing was changed. "
                "Check it, and try again."
            )


def relabel_shot(transaction: Transaction, shot_id: int, class_id: int | None, relabeled: str | None) -> None:
    transaction.execute_query("UPDATE shots SET class_id = ?, relabeled = ? WHERE id = ?", class_id, relabeled, shot_id)


def move_shots(transaction: Transaction, shot_ids: Iterable[int], name: str) -> int:
    """Move those of `shot_ids` that exist to the class `name`, and return their number."""
    class_id, now, moved_count = ensure_class(transaction, name), datetime.now(timezone.utc), 0
    for shot_id in shot_ids:
        if labeled := transaction.query_value("SELECT ifnull(relabeled, added) FROM shots WHERE id = ?", shot_id):
            # The time must increase even if this device's clock is behind the one that enrolled the shot.
            relabeled = max(now, datetime.fromisoformat(labeled) + timedelta(microseconds=1))
            relabel_shot(transaction, shot_id, class_id, relabeled.isoformat())
            moved_count += 1
    return moved_count
