import random
from dataclasses import replace

import pytest
from gallery.helpers import copy_format_1_gallery, count_shots, make_shot, run_sql

from edgefsl import Box, GalleryError, Zone
from edgefsl.gallery import undo
from edgefsl.gallery.shots import NewScene, compute_class_version
from edgefsl.gallery.store import Gallery
from edgefsl.gallery.undo import record_changes


@pytest.fixture
def gallery(tmp_path):
    """The shots 1 to 3 (mug, mug, pen) share a complete scene, 4 is a pen, and 5 is background."""
    scene = NewScene(make_shot(None, 99).jpeg, is_complete=True)
    shots = [make_shot(name, seed) for seed, name in enumerate(["mug", "mug", "pen", "pen", None])]
    shots[:3] = [replace(shot, box=Box(0.25 * index, 0, 0.2, 0.5), scene=scene) for index, shot in enumerate(shots[:3])]
    with Gallery(tmp_path / "gallery.db") as gallery:
        gallery.add_shots(shots)
        gallery.store_object_cache("key", {1: b"cached"})
        yield gallery


def read_contents(gallery):
    snapshot = gallery.read_snapshot()
    tables = [
        run_sql(gallery.path, f"SELECT * FROM {table} ORDER BY 1") for table in ("images", "scenes", "object_cache")
    ]
    return [replace(shot, relabeled=None) for shot in snapshot.shots], set(snapshot.stored_zones), tables


def record_edit(edit):
    with record_changes() as changes:
        edit()
    return changes


@pytest.mark.parametrize("seed", range(10))
def test_reverting_random_edits_in_reverse_restores_every_state(gallery, seed, monkeypatch):
    monkeypatch.setattr(undo, "_MAX_MEMORY_BYTES", 30_000)  # some deletions spill to a file
    rng, history = random.Random(seed), []
    for step in range(8):
        snapshot = gallery.read_snapshot()
        name, other_name = rng.choice([*snapshot.classes, "mug"]), rng.choice(["mug", "pen", "cup"])
        edits = [
            (gallery.add_shots, [make_shot(other_name, 100 + step)]),
            (gallery.store_zone, Zone("left", step, 0, 9, 9, (99, 99)), "camera 0"),
            (gallery.delete_background,),
            (gallery.delete_shots, [shot.id for shot in snapshot.shots if rng.random() < 0.3]),
        ]
        if name in snapshot.classes:
            edits += [(gallery.delete_class, name), (gallery.rename_class, name, other_name, True)]
        function, *arguments = rng.choice(edits)
        contents = read_contents(gallery)
        with record_changes() as changes:
            function(*arguments)
        history.append((contents, changes))
    for contents, changes in reversed(history):
        gallery.revert_changes(changes)
        assert read_contents(gallery) == contents


def test_a_recorded_deletion_erases_its_bytes_at_once_and_leaves_no_file(gallery, tmp_path):
    fragments = [jpeg[700:740] for jpeg in (gallery.read_shot_image(1), gallery.read_scene_image(1))]
    changes = record_edit(lambda: gallery.delete_shots([1, 2, 3]))
    assert [path.name for path in tmp_path.iterdir()] == ["gallery.db"]
    assert not any(fragment in gallery.path.read_bytes() for fragment in [*fragments, b"mug"])
    gallery.revert_changes(changes)
    assert all(fragment in gallery.path.read_bytes() for fragment in fragments)


def test_a_restored_shot_follows_its_renamed_class_and_completes_no_scene_that_lacks_another(gallery):
    changes = record_edit(lambda: gallery.delete_shots([1]))
    gallery.rename_class("mug", "cup")
    gallery.delete_shots([3])
    gallery.revert_changes(changes)
    assert count_shots(gallery) == {"cup": 2, "pen": 1, None: 1}
    assert not gallery.list_shots("cup")[0].scene.is_complete


def test_a_revert_that_later_edits_prevent_changes_nothing(gallery):
    merge = record_edit(lambda: gallery.rename_class("mug", "pen", merge=True))
    zone_edit = record_edit(lambda: gallery.store_zone(Zone("left", 0, 0, 9, 9, (99, 99)), "camera 0"))
    gallery.delete_class("pen")
    gallery.store_zone(Zone("left", 5, 5, 9, 9, (99, 99)), "camera 0")
    contents = read_contents(gallery)
    for changes in merge, zone_edit:
        with pytest.raises(GalleryError, match="Undo that first"):
            gallery.revert_changes(changes)
    assert read_contents(gallery) == contents


def test_an_edit_of_another_version_of_a_class_fails_and_is_not_recorded(gallery):
    with record_changes() as changes:
        with pytest.raises(GalleryError, match="now has 2 shots"):
            gallery.delete_class("mug", expected_versions={"mug": compute_class_version([1])})
        with pytest.raises(GalleryError, match="is gone"):
            gallery.rename_class("mug", "cup", True, expected_versions={"cup": compute_class_version([5])})
        gallery.delete_class("mug", expected_versions={"mug": compute_class_version([1, 2])})
    assert [change.describe_change() for change in changes] == ["Deleted “mug” and its 2 shots"]


def test_a_deletion_from_a_format_1_gallery_is_reverted(tmp_path):
    with Gallery(copy_format_1_gallery(tmp_path)) as gallery:
        snapshot = gallery.read_snapshot()
        gallery.revert_changes(record_edit(lambda: gallery.delete_class(next(iter(snapshot.classes)))))
        assert gallery.read_snapshot().shots == snapshot.shots
