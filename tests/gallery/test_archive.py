import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_model import write_toy_model

from edgefsl import InputError, Recognizer, Zone
from edgefsl.gallery.archive import ImportResult, export_gallery, import_gallery
from edgefsl.gallery.store import Gallery


@pytest.fixture
def archive_path(enrolled_recognizer, synthetic_frames, tmp_path):
    frames = [synthetic_frames["mug"][0][:200]] * 2
    enrolled_recognizer.enroll_background(synthetic_frames["table"][:2])
    enrolled_recognizer.enroll("../../a/b", frames, zone=Zone("left", 0, 0, 300, 200), source_id=0)
    enrolled_recognizer.gallery.store_zone(Zone("left", 1, 1, 9, 9, (400, 200)))
    export_gallery(enrolled_recognizer.gallery, tmp_path / "out.zip")
    return tmp_path / "out.zip"


@pytest.fixture
def target(tmp_path):
    with Gallery(tmp_path / "target.db") as gallery:
        yield gallery


def modify_archive(path, modify):
    """Call `modify(index, members)` on the parsed gallery.json and the members' bytes, and write both back."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members["gallery.json"])
    modify(index, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"gallery.json": json.dumps(index)}).items():
            archive.writestr(name, data)
    return path


def test_export_and_import_preserve_contents_and_matches(enrolled_recognizer, archive_path, target, synthetic_frames):
    assert archive_path.stat().st_mode & 0o777 == 0o600
    assert import_gallery(target, archive_path, ["fast"]) == ImportResult(14, {}, [])
    original = enrolled_recognizer.gallery.read_snapshot()
    assert target.read_snapshot().stored_zones == original.stored_zones
    assert target.get_settings() == original.settings
    assert target.get_settings()["model_version"] == enrolled_recognizer.model.version
    with Recognizer.open(target.path) as imported:
        assert imported.classes() == enrolled_recognizer.classes()
        for frames in synthetic_frames.values():
            assert imported.match(frames[1]) == enrolled_recognizer.match(frames[1])


NAMES = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=20)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.dictionaries(NAMES | st.none(), st.lists(st.integers(0, 7), min_size=1, max_size=4), min_size=1, max_size=4))
def test_any_gallery_gives_the_same_matches_after_export_and_import(tmp_path_factory, indices_by_class):
    directory = tmp_path_factory.mktemp("round_trip")
    images = np.random.default_rng(0).integers(0, 256, (9, 8, 8, 3), np.uint8)
    model = write_toy_model(directory / "toy")
    with Recognizer.open(directory / "a.db", model) as first, Recognizer.open(directory / "b.db", model) as second:
        first.enroll_many({name: images[indices] for name, indices in indices_by_class.items()})
        export_gallery(first.gallery, directory / "a.zip")
        import_gallery(second.gallery, directory / "a.zip", ())
        assert second.classes() == first.classes()
        assert [*map(second.match, images)] == [*map(first.match, images)]


def test_a_repeated_import_changes_nothing(archive_path, target):
    assert import_gallery(target, archive_path, ["fast"]).added_count == 14
    snapshot = target.read_snapshot()
    assert import_gallery(target, archive_path, ["fast"]).added_count == 0
    assert target.read_snapshot() == snapshot


def test_an_export_needs_overwrite_and_never_replaces_the_gallery(enrolled_recognizer, archive_path):
    with pytest.raises(InputError, match="--force"):
        export_gallery(enrolled_recognizer.gallery, archive_path)
    with pytest.raises(InputError, match="the gallery itself"):
        export_gallery(enrolled_recognizer.gallery, enrolled_recognizer.gallery.path, overwrite=True)


def test_an_archive_cannot_select_a_model_directory(archive_path, target):
    modify_archive(archive_path, lambda index, members: index["settings"].update(model="/somewhere/else"))
    assert import_gallery(target, archive_path, ["fast"]).ignored_settings == {"model": "/somewhere/else"}
    assert target.get_settings().keys() == {"matcher", "tolerance"}


def test_an_import_stores_times_in_utc_and_origins_without_secrets(archive_path, target):
    fields = {"added": "2027-01-05T23:05:16+05:30", "origin": "http://camera/hunter2, frame 1"}
    modify_archive(archive_path, lambda index, members: index["shots"][0].update(fields))
    import_gallery(target, archive_path, ["fast"])
    shot = target.read_snapshot().shots[0]
    assert (shot.added, shot.origin) == ("2027-01-05T17:35:16+00:00", "http://camera, frame 1")
    assert b"hunter2" not in target.path.read_bytes()


CORRUPTIONS_BY_MESSAGE = {
    "format version 9": lambda index, members: index.update(format_version=9),
    "shots/9.jpg is damaged": lambda index, members: members.update({"shots/9.jpg": members["shots/9.jpg"][:3000]}),
    "is damaged, or was not written": lambda index, members: index["shots"][-1].update(file="../gallery.db"),
    "shots.3.added": lambda index, members: index["shots"][3].pop("added"),
    "control character": lambda index, members: index["shots"][5].update(name="\x1b"),
    "reaches outside": lambda index, members: index["zones"][0].update(x=999),
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_a_corrupt_archive_is_reported_and_adds_nothing(archive_path, target, message):
    with pytest.raises(InputError, match=f"out.zip.*{message}"):
        import_gallery(target, modify_archive(archive_path, CORRUPTIONS_BY_MESSAGE[message]), ["fast"])
    assert target.read_snapshot().shots == []
