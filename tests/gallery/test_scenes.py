import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from gallery.helpers import copy_format_1_gallery, make_shot, run_sql

from edgefsl import Box, InputError
from edgefsl.gallery.archive import export_gallery, import_gallery
from edgefsl.gallery.shots import NewScene, encode_scene
from edgefsl.gallery.store import Gallery

LEFT, RIGHT = Box(0.1, 0.2, 0.3, 0.4), Box(0.6, 0.2, 0.3, 0.4)


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "scenes.db") as gallery:
        yield gallery


def make_scene_shots(scene_seed=0, is_complete=True):
    image = np.random.default_rng(scene_seed).integers(0, 256, (90, 120, 3), np.uint8)
    scene = NewScene(encode_scene(image), is_complete)
    return [replace(make_shot("mug", 1), box=LEFT, scene=scene), replace(make_shot("cup", 2), box=RIGHT, scene=scene)]


def describe_shots(gallery):
    return {
        (
            shot.name,
            shot.digest,
            shot.box,
            shot.scene and (gallery.read_scene_image(shot.scene.id), shot.scene.is_complete),
        )
        for shot in gallery.read_snapshot().shots
    }


def list_completeness(gallery):
    return [shot.scene.is_complete for shot in gallery.read_snapshot().shots if shot.scene]


def import_shots(gallery, shots, directory):
    with Gallery(directory / "source.db") as source:
        source.add_shots(shots)
        export_gallery(source, directory / "source.zip")
    return import_gallery(gallery, directory / "source.zip", ())


def test_a_scene_is_stored_once_and_a_complete_copy_completes_it(gallery):
    gallery.add_shots(make_scene_shots(is_complete=False)[:1])
    assert list_completeness(gallery) == [False]
    gallery.add_shots(make_scene_shots())
    gallery.add_shots(make_scene_shots(is_complete=False)[1:])
    assert list_completeness(gallery) == [True] * 4
    assert run_sql(gallery.path, "SELECT count(*) FROM scenes") == [(1,)]


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize("deletes_class", [False, True])
def test_a_deletion_makes_the_scene_incomplete_and_the_last_one_erases_it(tmp_path, deletes_class, is_migrated):
    with Gallery(copy_format_1_gallery(tmp_path) if is_migrated else tmp_path / "new.db") as gallery:
        shots = make_scene_shots()
        mug_id, _ = gallery.add_shots(shots)
        gallery.rename_class("cup", "bowl")
        assert list_completeness(gallery) == [True, True]
        if deletes_class:
            gallery.delete_class("mug")
        else:
            gallery.delete_shots([mug_id])
        (remaining,) = gallery.list_shots("bowl")
        assert (remaining.box, remaining.scene.is_complete) == (RIGHT, False)
        fragments = [
            shots[0].scene.jpeg[start : start + 32] for start in range(700, len(shots[0].scene.jpeg) - 32, 999)
        ]
        assert any(fragment in gallery.path.read_bytes() for fragment in fragments)
        gallery.delete_class("bowl")
        assert gallery.read_scene_image(remaining.scene.id) is None
        assert not any(fragment in gallery.path.read_bytes() for fragment in fragments)


def test_a_change_of_completeness_alone_counts_as_a_change_of_shots(gallery):
    gallery.add_shots(make_scene_shots(is_complete=False))
    before = gallery.read_snapshot()
    run_sql(gallery.path, "UPDATE scenes SET is_complete = 1")
    assert not gallery.read_snapshot().has_same_shots(before)


def test_the_object_cache_has_one_row_for_each_existing_shot(gallery):
    first_id, second_id = gallery.add_shots(make_scene_shots())
    gallery.store_object_cache("old", {first_id: b"1", second_id: b"2", 999: b"3"})
    gallery.store_object_cache("new", {first_id: b"4"})
    assert gallery.read_object_cache([first_id, second_id, 999], "old") == {second_id: b"2"}
    gallery.delete_shots([second_id])
    assert run_sql(gallery.path, "SELECT * FROM object_cache") == [(first_id, "new", b"4")]


def test_the_object_cache_does_not_migrate_format_1(tmp_path):
    with Gallery(copy_format_1_gallery(tmp_path)) as gallery:
        assert gallery.read_object_cache([1], "key") == {}
        gallery.store_object_cache("key", {1: b"data"})
        assert run_sql(gallery.path, "PRAGMA user_version") == [(1,)]
        gallery.update_settings({})
        assert gallery.read_object_cache([1], "key") == {1: b"data"}


def test_one_fit_of_each_kind_is_cached(gallery):
    keys = "classifier/old", "detector/old", "classifier/new", "detector/new"
    for key in keys:
        gallery.store_fit(key, 0, key.encode())
    assert [gallery.read_cached_fit(key, 0) for key in keys] == [None, None, b"classifier/new", b"detector/new"]


def test_an_import_adds_the_boxes_and_scenes_that_are_missing(gallery, tmp_path):
    # Every scene has the same crops, as a fixed camera gives for objects that have not moved.
    shots = [
        *make_scene_shots(0),
        *make_scene_shots(1),
        *make_scene_shots(2, False),
        replace(make_shot("pen"), box=LEFT),
    ]
    gallery.add_shots(make_scene_shots(1))
    gallery.delete_class("cup")
    assert import_shots(gallery, shots, tmp_path).added_count == len(shots) - 1
    with Gallery(tmp_path / "source.db") as source:
        assert describe_shots(gallery) == describe_shots(source)
    assert import_gallery(gallery, tmp_path / "source.zip", ()).added_count == 0


def test_a_scene_is_incomplete_if_the_import_omits_one_of_its_shots(gallery, tmp_path):
    gallery.add_shots([make_shot("bowl", 2)])
    import_shots(gallery, [make_shot("bowl", 2), *make_scene_shots()], tmp_path)
    assert list_completeness(gallery) == [False]


def test_a_scene_is_exported_as_incomplete_if_a_shot_is_deleted_meanwhile(gallery, tmp_path, monkeypatch):
    gallery.add_shots(make_scene_shots())
    snapshot = gallery.read_snapshot()
    gallery.delete_class("mug")
    monkeypatch.setattr(gallery, "read_snapshot", iter([snapshot, gallery.read_snapshot()]).__next__)
    export_gallery(gallery, tmp_path / "export.zip")
    with Gallery(tmp_path / "copy.db") as copy:
        import_gallery(copy, tmp_path / "export.zip", ())
        assert list_completeness(copy) == [False]


@pytest.mark.parametrize(
    "change", [{"scene": 1}, {"scene": -1}, {"box": None}, {"box": [0, 0, 0, 1]}, {"box": [10, 10, 40, 40]}]
)
def test_an_export_with_an_invalid_box_or_scene_is_refused(gallery, tmp_path, change):
    gallery.add_shots(make_scene_shots())
    export_gallery(gallery, tmp_path / "valid.zip")
    with zipfile.ZipFile(tmp_path / "valid.zip") as valid, zipfile.ZipFile(tmp_path / "invalid.zip", "w") as invalid:
        index = json.loads(valid.read("gallery.json"))
        index["shots"][1] |= change
        for name in valid.namelist():
            invalid.writestr(name, json.dumps(index) if name == "gallery.json" else valid.read(name))
    with Gallery(tmp_path / "copy.db") as copy:
        with pytest.raises(InputError, match=r"box|scene"):
            import_gallery(copy, tmp_path / "invalid.zip", ())
        assert not copy.read_snapshot().shots
