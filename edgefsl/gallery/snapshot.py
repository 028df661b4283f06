"""An immutable view of a gallery, and the rules that select its zones."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from edgefsl.errors import InputError
from edgefsl.gallery.schema import LEGACY_SOURCE_ID
from edgefsl.gallery.shots import Shot, normalize_name
from edgefsl.imaging.geometry import Zone

_CONTENT_ID_LENGTH = 16  # hexadecimal digits


@dataclass(frozen=True)
class StoredZone:
    """A zone and its owner: a `get_source_id` result, LEGACY_SOURCE_ID, or None for a zone set on still images."""

    zone: Zone
    source_id: str | None

    @property
    def key(self) -> tuple[str | None, str]:
        """What is unique among a gallery's zones."""
        return self.source_id, self.zone.name

    def __str__(self) -> str:
        return f"{self.zone} ({self.describe_source()})"

    def describe_source(self) -> str:
        return {None: "no source", LEGACY_SOURCE_ID: "any camera"}.get(self.source_id, str(self.source_id))


@dataclass(frozen=True)
class GallerySnapshot:
    """A gallery at one revision. `classes` is sorted by name, and shots by id."""

    revision: int
    classes: dict[str, list[Shot]]
    background: list[Shot]
    stored_zones: list[StoredZone]  # most recently set first
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def shots(self) -> list[Shot]:
        return [shot for shots in (*self.classes.values(), self.background) for shot in shots]

    @cached_property
    def shots_by_id(self) -> dict[int, Shot]:
        return {shot.id: shot for shot in self.shots}

    @property
    def zones(self) -> list[Zone]:
        """The zones of all sources, for listing. `select_zones` and `get_zone` give those to apply."""
        return [stored.zone for stored in self.stored_zones]

    @cached_property
    def content_id(self) -> str:
        """A hash of the shots, scenes, zones and settings. It ignores order, ids, times and origins."""
        records: list[object] = [
            (
                shot.name,
                shot.digest,
                shot.box and list(shot.box),
                shot.scene and (shot.scene.digest, shot.scene.is_complete),
            )
            for shot in self.shots
        ]
        records += [(stored.source_id, vars(stored.zone)) for stored in self.stored_zones]
        settings = self.settings
        records.append([get_portable_name(settings.get("model")), settings.get("matcher"), settings.get("tolerance")])
        text = "\n".join(sorted(map(json.dumps, records)))
        return hashlib.sha256(text.encode()).hexdigest()[:_CONTENT_ID_LENGTH]

    def get_shots(self, name: str | None) -> list[Shot]:
        return self.background if name is None else self.classes.get(name, [])

    def has_same_shots(self, other: "GallerySnapshot") -> bool:
        return self.classes == other.classes and self.background == other.background

    def select_zones(
        self, source_id: str | None, frame_size: tuple[int, int], *, include_legacy: bool = True
    ) -> list[Zone]:
        """Return the zones of `source_id`, scaled to `frame_size` (width, height) and sorted by name.

        Zones of another aspect ratio are omitted. With `include_legacy`, a source without zones gets those of format 1.
        """
        if source_id is None:
            return []
        zones = select_source_zones(self.stored_zones, source_id, frame_size)
        if not zones and include_legacy:
            zones = select_source_zones(self.stored_zones, LEGACY_SOURCE_ID, frame_size)
        return zones

    def get_zone(self, name: str, source_id: str | None = None) -> Zone:
        """Return the zone called `name`, unscaled. Raise InputError if there is none, or if `name` is ambiguous.

        The order of preference is the zone of `source_id`, a zone without a source, a format 1 zone, any other.
        """
        candidates = find_named_zones(self.stored_zones, name, (source_id, None, LEGACY_SOURCE_ID))
        if not candidates:
            raise InputError(
                f"there is no zone named '{name}'. `edgefsl gallery list` shows the zones, "
                "and NAME=x,y,width,height defines one."
            )
        if len({stored.zone for stored in candidates}) > 1:
            raise InputError(
                f"several sources have a zone named '{name}': {'; '.join(map(str, candidates))}. "
                "Give the box too, as NAME=x,y,width,height."
            )
        return candidates[0].zone


def get_portable_name(model: str | None) -> str | None:
    """Return what identifies a stored `model` on any machine: a pretrained model's name, or `NAME/` for a directory."""
    return f"{model.rpartition('/')[2]}/" if model and "/" in model else model


def select_source_zones(stored_zones: Sequence[StoredZone], source_id: str, frame_size: tuple[int, int]) -> list[Zone]:
    """Return the zones stored under `source_id` that have the aspect ratio of `frame_size`, scaled to it."""
    zones = [
        stored.zone.scale_to_frame(frame_size)
        for stored in stored_zones
        if stored.source_id == source_id and stored.zone.matches_aspect_ratio(frame_size)
    ]
    return sorted(zones, key=lambda zone: zone.name)


def find_named_zones(
    stored_zones: Sequence[StoredZone], name: str, preferred_source_ids: Sequence[str | None]
) -> list[StoredZone]:
    """Return the zone called `name` of the first of `preferred_source_ids` that has one, or else those of all."""
    name = normalize_name(name) if name.strip() else name
    by_source_id = {stored.source_id: stored for stored in stored_zones if stored.zone.name == name}
    for source_id in preferred_source_ids:
        if source_id in by_source_id:
            return [by_source_id[source_id]]
    return list(by_source_id.values())
