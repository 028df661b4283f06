"""Planning an import so that it never puts one image in two classes.

Shots are identified by digest. Where the gallery and the export label an image differently, the later label wins.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from edgefsl.errors import InputError
from edgefsl.gallery.shots import Shot, describe_class


@dataclass(frozen=True)
class Relabeling:
    """Shots that the gallery and the export assign to different classes. None is the background."""

    gallery_name: str | None
    export_name: str | None
    shot_count: int
    is_export_applied: bool  # whether the shots end up in `export_name` rather than `gallery_name`

    def __str__(self) -> str:
        shots = "1 shot" if self.shot_count == 1 else f"{self.shot_count} shots"
        gallery_class, export_class = describe_class(self.gallery_name), describe_class(self.export_name)
        if self.is_export_applied:
            return f"Moved {shots} from {gallery_class} to {export_class}, as in the export."
        return (
            f"Kept {shots} of the export's {export_class.removeprefix('the ')} in {gallery_class}, as in the gallery."
        )


@dataclass
class ImportPlan:
    new_shots: list[Shot] = field(default_factory=list)  # export shots to add, with their final names
    relabeled_shots: list[Shot] = field(default_factory=list)  # gallery shots, with their new names
    relabelings: list[Relabeling] = field(default_factory=list)


def plan_import(gallery_shots: Sequence[Shot], export_shots: Sequence[Shot]) -> ImportPlan:
    """Decide which shots to add and to relabel. Raise InputError if the class of a shot is ambiguous."""
    gallery_by_digest, export_by_digest = _group_by_digest(gallery_shots), _group_by_digest(export_shots)
    winners = {
        digest: winner
        for digest, copies in export_by_digest.items()
        if digest in gallery_by_digest and (winner := _select_label(gallery_by_digest[digest], copies))
    }
    shared_digests = gallery_by_digest.keys() & export_by_digest.keys()
    gallery_result = _apply_labels(gallery_shots, winners, shared_digests, export_shots)
    export_result = _apply_labels(export_shots, winners, shared_digests, gallery_shots)

    plan, counts = ImportPlan(), Counter[tuple[str | None, str | None, bool]]()
    for original, shot in zip(gallery_shots, gallery_result, strict=True):
        if shot.name != original.name:
            plan.relabeled_shots.append(shot)
            counts[original.name, shot.name, True] += 1
    present_by_digest = _group_by_digest(gallery_result)
    unmatched_counts = Counter(map(_get_identity, gallery_shots))
    incomplete_scenes = set()
    for original, shot in zip(export_shots, export_result, strict=True):
        copies = present_by_digest.get(shot.digest, [])
        if copies and all(copy.name != shot.name for copy in copies):  # the export has it in two classes
            counts[copies[0].name, original.name, False] += 1
            if shot.scene:
                incomplete_scenes.add(shot.scene)
            continue
        if shot.name != original.name:
            counts[shot.name, original.name, False] += 1
        unmatched_counts[_get_identity(shot)] -= 1
        if unmatched_counts[_get_identity(shot)] < 0:
            plan.new_shots.append(shot)
    for index, shot in enumerate(plan.new_shots):
        if shot.scene and shot.scene in incomplete_scenes:  # the omitted shot's object must not become background
            plan.new_shots[index] = replace(shot, scene=replace(shot.scene, is_complete=False))
    plan.relabelings = [Relabeling(old, new, count, is_applied) for (old, new, is_applied), count in counts.items()]
    return plan


def _get_identity(shot: Shot) -> tuple[object, ...]:
    """Return what makes `shot` a copy of another. Identical crops of different scenes or boxes are different shots."""
    return (shot.digest, shot.scene.digest, shot.box) if shot.scene else (shot.digest,)


def _group_by_digest(shots: Sequence[Shot]) -> dict[str, list[Shot]]:
    groups: dict[str, list[Shot]] = {}
    for shot in shots:
        groups.setdefault(shot.digest, []).append(shot)
    return groups


def _get_label_time(shot: Shot) -> datetime:
    return datetime.fromisoformat(shot.relabeled or shot.added)


def _select_label(gallery_copies: Sequence[Shot], export_copies: Sequence[Shot]) -> Shot | None:
    """Return the copy of one image whose label wins, or None if both sides share a label. The export wins a tie."""
    gallery_names, export_names = {shot.name for shot in gallery_copies}, {shot.name for shot in export_copies}
    if gallery_names & export_names:
        return None
    if len(gallery_names) > 1 or len(export_names) > 1:
        raise InputError(
            f"the shot '{gallery_copies[0].origin}' is in {_describe_classes(gallery_names)} here, and in "
            f"{_describe_classes(export_names)} in the export. Nothing was imported. Delete one of its copies, or "
            "import into a new gallery."
        )
    return max([*export_copies, *gallery_copies], key=_get_label_time)


def _apply_labels(
    shots: Sequence[Shot], winners: dict[str, Shot], shared_digests: set[str], other_shots: Sequence[Shot]
) -> list[Shot]:
    """Return `shots` with the labels of `winners`, by digest. A renamed class takes its unshared shots too."""
    shared_by_class: dict[str | None, list[Shot]] = defaultdict(list)
    for shot in shots:
        if shot.digest in shared_digests:
            shared_by_class[shot.name].append(shot)
    other_names = {shot.name for shot in other_shots}
    renames = {
        name: _find_rename(name, shared_by_class[name], winners, name in other_names)
        for name in dict.fromkeys(shot.name for shot in shots if shot.digest not in shared_digests)
        if name is not None
    }
    result = []
    for shot in shots:
        winner = winners.get(shot.digest) if shot.digest in shared_digests else renames.get(shot.name or "")
        if winner and winner.name != shot.name:
            relabeled = max(_get_label_time(winner), _get_label_time(shot)).isoformat()
            result.append(replace(shot, name=winner.name, relabeled=relabeled))
        else:
            result.append(shot)
    return result


def _find_rename(
    name: str, shared_shots: Sequence[Shot], winners: dict[str, Shot], is_name_shared: bool
) -> Shot | None:
    """Return a shot with the new label of class `name`, if the other side renamed or merged that class."""
    targets = [winners.get(shot.digest, shot) for shot in shared_shots]
    target_names = {target.name for target in targets}
    if not targets or name in target_names:
        return None
    # A rename keeps `added`, whereas deleting an image and enrolling it again does not.
    is_rename = any(shot.added == target.added for shot, target in zip(shared_shots, targets, strict=True))
    if is_rename and len(target_names) == 1 and None not in target_names:
        return targets[0]
    if is_name_shared:
        return None
    raise InputError(
        f"the gallery and the export disagree: {len(shared_shots)} of the shots of class '{name}' in one are in "
        f"{_describe_classes(target_names)} in the other, so the class of its remaining shots is ambiguous. Nothing "
        "was imported. Rename or delete the class on either side, or import into a new gallery."
    )


def _describe_classes(names: set[str | None]) -> str:
    return " and ".join(sorted(map(describe_class, names)))
