"""Queries on the `zones` table."""

from collections.abc import Sequence
from dataclasses import replace

from edgefsl.errors import GalleryError
from edgefsl.gallery.database import Transaction
from edgefsl.gallery.schema import LEGACY_SOURCE_ID
from edgefsl.gallery.shots import normalize_name
from edgefsl.gallery.snapshot import StoredZone, find_named_zones, select_source_zones
from edgefsl.imaging.geometry import Zone


def read_zones(transaction: Transaction) -> list[StoredZone]:
    """Return all zones, most recently set first."""
    source_column = "source" if transaction.format_version >= 2 else f"'{LEGACY_SOURCE_ID}'"
    rows = transaction.execute_query(
        f"SELECT {source_column}, name, x, y, width, height, frame_width, frame_height FROM zones ORDER BY id DESC"
    )
    return [
        StoredZone(Zone(name, x, y, width, height, (frame_width, frame_height)), source_id or None)
        for source_id, name, x, y, width, height, frame_width, frame_height in rows
    ]


def write_zone(transaction: Transaction, zone: Zone, source_id: str | None) -> None:
    """Insert `zone`, or replace the zone with the same name and `source_id`."""
    row = normalize_name(zone.name), zone.x, zone.y, zone.width, zone.height, *_get_frame_size(zone), source_id or ""
    transaction.execute_query("REPLACE INTO zones VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", *row)


def replace_zones(transaction: Transaction, stored_zones: Sequence[StoredZone]) -> None:
    """Make `stored_zones`, most recently set first, the only zones."""
    transaction.execute_query("DELETE FROM zones")
    for stored in reversed(stored_zones):
        write_zone(transaction, stored.zone, stored.source_id)


def set_zone(transaction: Transaction, zone: Zone, source_id: str | None, *, always_inherit: bool) -> None:
    """Write `zone`, preserving the format 1 zones that apply to `source_id`.

    A source's first zone ends its use of format 1 zones. They are therefore copied to the source if `zone` has the name
    of one of them, or with `always_inherit`.
    """
    stored_zones, frame_size = read_zones(transaction), _get_frame_size(zone)
    zone = replace(zone, name=normalize_name(zone.name))
    if source_id is None:
        # A copy of a stored zone that was applied to still images would shadow later changes to the original.
        for stored in stored_zones:
            if stored.zone.matches_aspect_ratio(frame_size) and stored.zone.scale_to_frame(frame_size) == zone:
                return
    elif not select_source_zones(stored_zones, source_id, frame_size):
        legacy_zones = select_source_zones(stored_zones, LEGACY_SOURCE_ID, frame_size)
        if always_inherit or any(legacy_zone.name == zone.name for legacy_zone in legacy_zones):
            for legacy_zone in legacy_zones:
                write_zone(transaction, legacy_zone, source_id)
    write_zone(transaction, zone, source_id)


def delete_zone(transaction: Transaction, name: str, source_id: str | None) -> None:
    """Delete one zone called `name`; see `Gallery.delete_zone`."""
    preferred_source_ids = (source_id, LEGACY_SOURCE_ID)
    candidates = find_named_zones(read_zones(transaction), name, preferred_source_ids)
    if source_id is not None:
        candidates = [stored for stored in candidates if stored.source_id in preferred_source_ids]
    if not candidates:
        scope = "" if source_id is None else f" for {source_id}"
        raise GalleryError(f"there is no zone named '{name}'{scope}. `edgefsl gallery list` shows the zones.")
    if len(candidates) > 1:
        sources = ", ".join(stored.describe_source() for stored in candidates)
        raise GalleryError(f"several sources have a zone named '{name}': {sources}. Name one with --source.")
    transaction.execute_query(
        "DELETE FROM zones WHERE name = ? AND source = ?", candidates[0].zone.name, candidates[0].source_id or ""
    )


def _get_frame_size(zone: Zone) -> tuple[int, int]:
    if zone.frame is None:
        raise GalleryError(f"cannot store zone {zone}: expected `frame` to be its frame's (width, height), got None.")
    return zone.frame
