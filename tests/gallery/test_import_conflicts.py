"""Imports between two galleries that start with the same shots and then diverge."""

import pytest
from gallery.helpers import count_shots, make_shot
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefsl import InputError
from edgefsl.gallery import archive
from edgefsl.gallery.archive import export_gallery, import_gallery
from edgefsl.gallery.import_plan import Relabeling, plan_import
from edgefsl.gallery.shots import Shot
from edgefsl.gallery.store import Gallery

# In the future, as if enrolled on a machine whose clock is ahead.
FIRST_TIME, LATER_TIME = "2100-01-01T00:00:00+00:00", "2100-01-02T00:00:00+00:00"


@pytest.fixture
def galleries(tmp_path):
    shots = [make_shot(name, seed, added=FIRST_TIME) for seed, name in enumerate(["mug"] * 3 + ["cup"] * 2)]
    with Gallery(tmp_path / "local.db") as local, Gallery(tmp_path / "remote.db") as remote:
        local.add_shots(shots)
        remote.add_shots(shots)
        yield local, remote


def transfer_shots(source, target):
    path = source.path.with_suffix(".zip")
    export_gallery(source, path, overwrite=True)
    return import_gallery(target, path, ())


def move_shots(gallery, seeds, name):
    gallery.delete_shots([seed + 1 for seed in seeds])
    gallery.add_shots([make_shot(name, seed, added=LATER_TIME) for seed in seeds])


@pytest.mark.parametrize(("new_name", "expected"), [("jug", {"jug": 5, "cup": 2}), ("cup", {"cup": 7})])
@pytest.mark.parametrize("is_export_renamed", [True, False])
def test_a_rename_or_merge_on_either_side_applies_to_the_whole_class(galleries, new_name, expected, is_export_renamed):
    local, remote = galleries
    local.add_shots([make_shot("mug", 10)])
    remote.add_shots([make_shot("mug", 11)])
    (remote if is_export_renamed else local).rename_class("mug", new_name, merge=True)
    result = transfer_shots(remote, local)
    assert count_shots(local) == expected
    names = ("mug", new_name) if is_export_renamed else (new_name, "mug")
    assert (result.added_count, result.relabelings) == (1, [Relabeling(*names, 4, is_export_renamed)])
    assert transfer_shots(remote, local).added_count == 0
    transfer_shots(local, remote)
    assert count_shots(local) == count_shots(remote) == expected


def test_swapped_names_are_swapped(galleries):
    local, remote = galleries
    local.add_shots([make_shot("mug", 10)])
    for old, new in (("mug", "temporary"), ("cup", "mug"), ("temporary", "cup")):
        remote.rename_class(old, new)
    transfer_shots(remote, local)
    assert count_shots(local) == {"cup": 4, "mug": 2}


@pytest.mark.parametrize(
    ("seeds", "name", "expected"),
    [
        ([0], None, {"mug": 2, "cup": 2, None: 1}),
        ([0, 1, 2], None, {"cup": 2, None: 3}),
        ([0], "cup", {"mug": 2, "cup": 3}),
    ],
)
@pytest.mark.parametrize("is_moved_in_export", [True, False])
def test_a_moved_shot_keeps_its_later_label(galleries, seeds, name, expected, is_moved_in_export):
    local, remote = galleries
    move_shots(remote if is_moved_in_export else local, seeds, name)
    (relabeling,) = transfer_shots(remote, local).relabelings
    assert count_shots(local) == expected
    assert (relabeling.shot_count, relabeling.is_export_applied) == (len(seeds), is_moved_in_export)


def test_a_rename_in_a_format_1_export_is_applied(galleries):
    local, remote = galleries
    remote.delete_class("cup")
    remote.add_shots([make_shot("jug", seed, added=FIRST_TIME) for seed in (3, 4)])  # format 1 has no `relabeled`
    (relabeling,) = transfer_shots(remote, local).relabelings
    assert str(relabeling) == "Moved 2 shots from class 'cup' to class 'jug', as in the export."


@pytest.mark.parametrize("name", [None, "jug"])
def test_an_import_that_would_split_a_class_is_rejected(galleries, name):
    local, remote = galleries
    local.add_shots([make_shot("mug", 10)])
    move_shots(remote, [0, 1, 2], name)
    snapshot = local.read_snapshot()
    with pytest.raises(InputError, match=r"class 'mug'.*ambiguous\. Nothing was imported"):
        transfer_shots(remote, local)
    assert local.read_snapshot() == snapshot


def test_an_export_with_one_shot_in_two_classes_does_not_duplicate_it(galleries):
    local, remote = galleries
    remote.add_shots([make_shot("jug", 0)])
    assert transfer_shots(remote, local).relabelings == [Relabeling("mug", "jug", 1, False)]
    assert count_shots(local) == {"mug": 3, "cup": 2}
    local.rename_class("mug", "vase")
    with pytest.raises(InputError, match="class 'vase' here, and in class 'jug' and class 'mug' in the export"):
        transfer_shots(remote, local)


def test_a_concurrent_change_is_included_in_the_plan(galleries, monkeypatch):
    local, remote = galleries
    remote.add_shots([make_shot("jug", 10, added=FIRST_TIME)])
    concurrent_shots = [make_shot("vase", 10, added=LATER_TIME)]

    def plan_during_write(gallery_shots, export_shots):
        if concurrent_shots:
            local.add_shots([concurrent_shots.pop()])
        return plan_import(gallery_shots, export_shots)

    monkeypatch.setattr(archive, "plan_import", plan_during_write)
    transfer_shots(remote, local)
    assert count_shots(local) == {"mug": 3, "cup": 2, "vase": 1}


LABELS_BY_DIGEST = st.dictionaries(
    st.sampled_from("123456"),
    st.tuples(st.sampled_from(["a", "b", "c", None]), st.sampled_from([FIRST_TIME, LATER_TIME])),
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(LABELS_BY_DIGEST, LABELS_BY_DIGEST)
def test_a_plan_keeps_every_image_in_exactly_one_class(gallery_labels, export_labels):
    gallery_shots, export_shots = (
        [Shot(int(digest), name, digest, "a.jpg", added) for digest, (name, added) in labels.items()]
        for labels in (gallery_labels, export_labels)
    )
    try:
        plan = plan_import(gallery_shots, export_shots)
    except InputError:
        assert any(label[0] != gallery_labels.get(digest, label)[0] for digest, label in export_labels.items())
        return
    result = [*{shot.id: shot for shot in gallery_shots + plan.relabeled_shots}.values(), *plan.new_shots]
    assert sorted(shot.digest for shot in result) == sorted(gallery_labels | export_labels)
    assert plan_import(result, export_shots).new_shots == []
