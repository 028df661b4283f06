"""Recognition does not wait for database locks. A call that waits fails after the shortened timeout."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gallery.helpers import hold_lock, run_sql
from toy_model import write_toy_model

from edgefsl import GalleryError, Recognizer
from edgefsl.gallery import database
from edgefsl.gallery.store import Gallery

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 1, 1, 3), np.uint8).repeat(8, axis=1).repeat(8, axis=2)
OPEN_SELECT = "SELECT * FROM shots"


@pytest.fixture
def toy_recognizer(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT_SECONDS", 20)
    with Recognizer.open(tmp_path / "gallery.db", write_toy_model(tmp_path / "toy")) as recognizer:
        recognizer.enroll_many({"a": IMAGES[0], "b": IMAGES[1]})
        yield recognizer


@pytest.fixture
def forbid_waiting(monkeypatch):
    return lambda: monkeypatch.setattr(database.time, "sleep", lambda seconds: pytest.fail("waited for a lock"))


@pytest.mark.parametrize("shares_connection", [True, False])
def test_an_open_select_and_a_waiting_write_block_neither_matching_nor_opening(toy_recognizer, shares_connection):
    path = toy_recognizer.gallery.path
    with Gallery(path) as other_gallery, ThreadPoolExecutor(1) as pool:
        with hold_lock(path, OPEN_SELECT):
            if shares_connection:
                write = pool.submit(toy_recognizer.rename, "a", "renamed")
            else:
                write = pool.submit(other_gallery.rename_class, "a", "renamed")
            for _ in range(20):
                time.sleep(0.005)
                assert toy_recognizer.match(IMAGES[0]).nearest == "a"
                assert list(toy_recognizer.gallery.read_snapshot().classes) == ["a", "b"]
            with Recognizer.open(path) as started_later:
                assert started_later.match(IMAGES[0]).nearest == "a"
            assert not write.done()
        write.result()
    assert toy_recognizer.match(IMAGES[0]).nearest == "renamed"
    assert {entry.name for entry in path.parent.iterdir()} == {"gallery.db", "toy"}


def test_an_exclusive_lock_does_not_block_the_first_match(toy_recognizer, forbid_waiting):
    with Recognizer.open(toy_recognizer.gallery.path) as recognizer:
        forbid_waiting()
        with hold_lock(recognizer.gallery.path, "BEGIN EXCLUSIVE"):
            assert recognizer.match(IMAGES[1]).nearest == "b"
            assert list(recognizer.get_current_snapshot().classes) == ["a", "b"]
            assert recognizer.threshold == 0.85


def test_a_recognizer_sees_its_own_change_while_the_gallery_is_locked(toy_recognizer, forbid_waiting):
    assert toy_recognizer.match(IMAGES[2]).nearest in ("a", "b")
    toy_recognizer.enroll("c", IMAGES[2])
    forbid_waiting()
    with hold_lock(toy_recognizer.gallery.path, "BEGIN EXCLUSIVE"):
        assert toy_recognizer.match(IMAGES[2]).nearest == "c"


def test_a_change_that_cannot_be_read_yet_takes_effect_after_the_lock(toy_recognizer, forbid_waiting):
    previous_match = toy_recognizer.match(IMAGES[2])
    with Recognizer.open(toy_recognizer.gallery.path) as writer:
        writer.enroll("c", IMAGES[2])
    assert "c" in toy_recognizer.get_current_snapshot().classes
    forbid_waiting()
    with hold_lock(toy_recognizer.gallery.path, "BEGIN EXCLUSIVE"):
        assert toy_recognizer.match(IMAGES[2]) == previous_match
    assert toy_recognizer.match(IMAGES[2]).nearest == "c"


def test_cache_writes_are_skipped_during_an_open_select(toy_recognizer, forbid_waiting):
    path = toy_recognizer.gallery.path
    toy_recognizer.enroll("noise", np.random.default_rng(1).integers(0, 256, (20, 8, 8, 3), np.uint8))
    run_sql(path, "DELETE FROM embeddings")
    forbid_waiting()
    for statements, expected_counts in (([OPEN_SELECT], (0, 0)), ([], (22, 1))):
        with hold_lock(path, *statements), Recognizer.open(path) as recognizer:
            assert recognizer.match(IMAGES[0]).nearest == "a"
        assert run_sql(path, "SELECT count(*), (SELECT count(*) FROM fits) FROM embeddings") == [expected_counts]


def test_a_write_times_out_with_an_explanation(toy_recognizer, monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT_SECONDS", 0.05)
    with hold_lock(toy_recognizer.gallery.path, OPEN_SELECT), pytest.raises(GalleryError, match="open query"):
        toy_recognizer.delete("a")
    assert toy_recognizer.classes() == {"a": 1, "b": 1}
