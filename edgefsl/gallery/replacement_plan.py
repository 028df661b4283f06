"""Planning the changes that make a gallery equal to an export. A shot that both have keeps its id and caches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from edgefsl.gallery.shots import Scene, Shot
from edgefsl.gallery.snapshot import GallerySnapshot, StoredZone


@dataclass(frozen=True)
class ReplacementPlan:
    revision: int  # of the gallery that the plan applies to
    new_shots: list[Shot]  # of the export
    updated_shots: list[Shot]  # of the gallery, with their new `name` and `relabeled`
    deleted_shots: list[Shot]  # of the gallery
    lost_shots: list[Shot]  # those of `deleted_shots` whose image the export lacks
    scenes: set[Scene]  # all of the export's
    stored_zones: Sequence[StoredZone]  # all of the export's
    settings: Mapping[str, object]  # those to write; None deletes a key
    changes_shots: bool  # or the completeness of a scene
    changes_zones: bool

    @property
    def has_changes(self) -> bool:
        return self.changes_shots or self.changes_zones or bool(self.settings)

    def describe_changes(self) -> str:
        parts = [
            f"{verb} {len(shots)} {'shot' if len(shots) == 1 else 'shots'}"
            for verb, shots in (
                ("added", self.new_shots),
                ("relabeled", self.updated_shots),
                ("deleted", self.deleted_shots),
            )
            if shots
        ]
        if self.changes_shots and not parts:
            parts.append("changed scenes")
        if self.changes_zones:
            parts.append("changed zones")
        if self.settings:
            parts.append(f"set {', '.join(self.settings)}")
        return ", ".join(parts) or "no changes"


def plan_replacement(
    snapshot: GallerySnapshot, shots: Sequence[Shot], stored_zones: Sequence[StoredZone], settings: Mapping[str, object]
) -> ReplacementPlan:
    """Return the plan that gives `snapshot` exactly `shots` and `stored_zones`, and the values of `settings`."""
    unpaired: dict[tuple, list[Shot]] = defaultdict(list)  # the gallery's shots by identity
    for shot in snapshot.shots:
        unpaired[get_shot_identity(shot)].append(shot)
    unmatched_shots = []
    for shot in shots:  # first the copies that keep their class, since an image may be in several
        copies = unpaired[get_shot_identity(shot)]
        index = next((index for index, copy in enumerate(copies) if copy.name == shot.name), None)
        if index is None:
            unmatched_shots.append(shot)
        else:
            del copies[index]
    new_shots, updated_shots = [], []
    for shot in unmatched_shots:
        if copies := unpaired[get_shot_identity(shot)]:
            updated_shots.append(replace(copies.pop(), name=shot.name, relabeled=shot.relabeled))
        else:
            new_shots.append(shot)
    deleted_shots = [shot for copies in unpaired.values() for shot in copies]
    digests = {shot.digest for shot in shots}
    changes_scenes = _get_scene_states(snapshot.shots) != _get_scene_states(shots)
    return ReplacementPlan(
        revision=snapshot.revision,
        new_shots=new_shots,
        updated_shots=updated_shots,
        deleted_shots=deleted_shots,
        lost_shots=[shot for shot in deleted_shots if shot.digest not in digests],
        scenes={shot.scene for shot in shots if shot.scene},
        stored_zones=stored_zones,
        settings={key: value for key, value in settings.items() if snapshot.settings.get(key) != value},
        changes_shots=bool(new_shots or updated_shots or deleted_shots or changes_scenes),
        changes_zones=set(snapshot.stored_zones) != set(stored_zones),
    )


def get_shot_identity(shot: Shot) -> tuple:
    """Return everything that the caches of `shot` depend on."""
    return shot.digest, shot.box, shot.scene and shot.scene.digest


def _get_scene_states(shots: Sequence[Shot]) -> set[tuple[str, bool]]:
    return {(shot.scene.digest, shot.scene.is_complete) for shot in shots if shot.scene}
