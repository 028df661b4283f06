import stat

import pytest
from gallery.helpers import count_shots, make_shot, run_sql

from edgefsl import GalleryError, InputError
from edgefsl.gallery import store
from edgefsl.gallery.shots import normalize_name
from edgefsl.gallery.store import Gallery

INITIAL_COUNTS = {"cup": 1, "mug": 2, None: 1}


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "new directory" / "what? #1.db") as gallery:
        gallery.add_shots([make_shot("mug", 1), make_shot("mug", 2), make_shot("cup", 3), make_shot(None, 4)])
        yield gallery


def test_a_gallery_is_one_private_file(gallery):
    assert list(gallery.path.parent.iterdir()) == [gallery.path]
    assert stat.S_IMODE(gallery.path.stat().st_mode) == 0o600


def test_an_interrupted_insert_adds_nothing(gallery):
    def generate_shots():
        yield make_shot("jar")
        raise KeyboardInterrupt

    snapshot = gallery.read_snapshot()
    with pytest.raises(KeyboardInterrupt):
        gallery.add_shots(generate_shots())
    assert gallery.read_snapshot() == snapshot


def test_an_insert_that_exceeds_a_limit_adds_nothing(gallery, monkeypatch):
    monkeypatch.setattr(store, "MAX_CLASSES", 3)
    with pytest.raises(GalleryError, match="3 classes at most"):
        gallery.add_shots([make_shot("a"), make_shot("b")])
    assert count_shots(gallery) == INITIAL_COUNTS


def test_rename_merges_classes_only_on_request(gallery):
    gallery.rename_class("cup", "'); DROP TABLE shots; --")
    with pytest.raises(GalleryError, match="--merge"):
        gallery.rename_class("'); DROP TABLE shots; --", "mug")
    gallery.rename_class("'); DROP TABLE shots; --", "mug", merge=True)
    gallery.rename_class("mug", "mug")
    assert count_shots(gallery) == {"mug": 3, None: 1}


def test_a_mistyped_class_gets_a_suggestion(gallery):
    with pytest.raises(GalleryError, match="Did you mean 'mug'"):
        gallery.delete_class("mugg")


def test_deleting_the_last_shot_deletes_the_class_and_ids_are_not_reused(gallery):
    gallery.delete_shots([3, 4])
    assert count_shots(gallery) == {"mug": 2}
    assert gallery.add_shots([make_shot("cup")]) == [5]


@pytest.mark.parametrize("shot_ids", [[1, 3], [1, 99], [1, 10**30]])
def test_an_invalid_shot_id_deletes_nothing(gallery, shot_ids):
    with pytest.raises(GalleryError, match="has no shot"):
        gallery.delete_shots(shot_ids, "mug")
    assert count_shots(gallery) == INITIAL_COUNTS


def test_a_deleted_class_leaves_no_bytes_in_the_file(gallery):
    jpeg_fragment = make_shot("cup", 3).jpeg[5000:5032]
    assert jpeg_fragment in gallery.path.read_bytes()
    gallery.delete_class("cup")
    assert jpeg_fragment not in gallery.path.read_bytes()
    assert b"cup" not in gallery.path.read_bytes()


def test_only_a_change_to_the_shots_evicts_the_cached_classifier(gallery):
    gallery.store_fit("key", gallery.get_revision(), b"fit")
    gallery.update_settings({"tolerance": 0.3})
    assert gallery.read_cached_fit("key", gallery.get_revision()) == b"fit"
    gallery.delete_background()
    assert gallery.read_cached_fit("key", gallery.get_revision()) is None


def test_equivalent_names_are_normalized_to_one():
    assert normalize_name(" Cafe\u0301\u00a0") == "Caf\u00e9"
    assert normalize_name("red\u00a0cross") == "red cross"


@pytest.mark.parametrize("name", ["", "  ", "a\nb", "\x1b[31m", "\udce9", "x" * 201, None, 3])
def test_an_invalid_name_is_rejected(name):
    with pytest.raises(InputError, match="name"):
        normalize_name(name)


CORRUPTIONS_BY_MESSAGE = {
    "not an edgefsl gallery": lambda path: path.write_text("my notes " * 99),
    "another program": lambda path: (path.unlink(), run_sql(path, "CREATE TABLE shots (x)")),
    "another program's": lambda path: (path.unlink(), run_sql(path, "PRAGMA user_version = 99")),
    "format version 99": lambda path: run_sql(path, "PRAGMA user_version = 99"),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:8192]),
    "damaged or cut short": lambda path: path.write_bytes(path.read_bytes()[:-100]),
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_a_foreign_or_corrupt_file_is_reported_and_not_modified(gallery, message):
    gallery.close()
    CORRUPTIONS_BY_MESSAGE[message](gallery.path)
    original_bytes = gallery.path.read_bytes()
    with pytest.raises(GalleryError, match=f"what.*{message}"):
        Gallery(gallery.path)
    assert gallery.path.read_bytes() == original_bytes
