import shutil

import numpy as np
import pytest
from toy_model import write_toy_model

from edgefsl import InputError, ModelError, Recognizer
from edgefsl.matchers.classifier import Classifier
from edgefsl.models.embedding_model import EmbeddingModel

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 12, 8, 8, 3), np.uint8)


@pytest.fixture
def gallery_path(tmp_path):
    with Recognizer.open(tmp_path / "gallery.db", write_toy_model(tmp_path / "toy")) as recognizer:
        recognizer.enroll_many({"a": IMAGES[0], "b": IMAGES[1]})
        recognizer.match(IMAGES[0, 0])  # caches the classifier on close
    return tmp_path / "gallery.db"


@pytest.fixture
def other_model(tmp_path):
    return str(write_toy_model(tmp_path / "other", scale=1 / 200))


def get_settings(recognizer):
    return recognizer.model.reference, recognizer.matcher, recognizer.threshold


def store_settings(gallery_path, **overrides):
    with Recognizer.open(gallery_path, **overrides) as recognizer:
        recognizer.store_settings()


@pytest.mark.parametrize("key", ["model", "matcher", "tolerance"])
def test_an_override_changes_the_match_but_not_the_file(gallery_path, other_model, key):
    original_bytes = gallery_path.read_bytes()
    override = {key: {"model": other_model, "matcher": "siamese", "tolerance": 0.5}[key]}
    query = IMAGES[0, 0] // 2 + IMAGES[1, 0] // 3
    with Recognizer.open(gallery_path, **override) as overriding, Recognizer.open(gallery_path) as default:
        assert overriding.match(query) != default.match(query)
    assert gallery_path.read_bytes() == original_bytes


@pytest.mark.parametrize("write", [Recognizer.store_settings, lambda recognizer: recognizer.enroll("a", IMAGES[0, 0])])
def test_stored_settings_reach_running_recognizers(gallery_path, other_model, write, monkeypatch):
    with Recognizer.open(gallery_path) as running, Recognizer.open(gallery_path, tolerance=0.1) as overriding:
        previous_match = running.match(IMAGES[0, 0])
        with Recognizer.open(gallery_path, other_model, matcher="siamese", tolerance=0.3) as writer:
            write(writer)
            expected_match = writer.match(IMAGES[0, 0])
        monkeypatch.delattr(EmbeddingModel, "embed_augmentations")  # the writer cached the embeddings
        assert running.match(IMAGES[0, 0]) == expected_match != previous_match
        assert overriding.match(IMAGES[0, 0]).score == expected_match.score
    assert get_settings(running) == (other_model, "siamese", 0.7)
    assert get_settings(overriding) == (other_model, "siamese", 0.9)


def test_a_new_tolerance_needs_no_refit(gallery_path, monkeypatch):
    with Recognizer.open(gallery_path) as running:
        monkeypatch.delattr(Classifier, "fit")
        running.match(IMAGES[0, 0])
        store_settings(gallery_path, tolerance=0.4)
        assert running.threshold == running.match(IMAGES[0, 0]).threshold == 0.6


def test_an_enrollment_does_not_revert_a_concurrent_change(gallery_path):
    with Recognizer.open(gallery_path) as recognizer:
        recognizer.enroll_many({"a": IMAGES[0, 0]}, progress=lambda *_: store_settings(gallery_path, tolerance=0.4))
        assert recognizer.gallery.get_settings()["tolerance"] == 0.4


def test_a_stored_model_that_fails_to_load_does_not_stop_recognition(gallery_path, other_model, caplog):
    with Recognizer.open(gallery_path) as running:
        expected_match = running.match(IMAGES[0, 0])
        store_settings(gallery_path, model=other_model)
        shutil.rmtree(other_model)
        assert [running.match(IMAGES[0, 0]) for _ in range(2)] == [expected_match] * 2
        assert caplog.text.count("Cannot load the gallery's new model") == 1
        running.enroll("a", IMAGES[0, 0])
        assert running.gallery.get_settings()["model"] == other_model


@pytest.mark.parametrize("override", [{"model": "quick"}, {"matcher": "best"}, {"tolerance": 15}])
def test_an_invalid_setting_is_rejected(gallery_path, override):
    original_bytes = gallery_path.read_bytes()
    with pytest.raises((InputError, ModelError), match=str(*override.values())):
        store_settings(gallery_path, **override)
    assert gallery_path.read_bytes() == original_bytes


def test_a_failed_enrollment_stores_no_setting(gallery_path):
    with Recognizer.open(gallery_path, tolerance=0.4) as recognizer:
        with pytest.raises(InputError):
            recognizer.enroll("a", "missing.jpg")
        assert recognizer.gallery.get_settings()["tolerance"] == 0.15


def test_a_changed_model_version_is_reported_until_it_is_stored(recognizer, other_model, caplog):
    recognizer.enroll("a", IMAGES[0, 0])
    gallery, version = recognizer.gallery, recognizer.model.version
    assert gallery.get_settings()["model_version"] == version >= 1
    gallery.update_settings({"model_version": 99})
    for _ in range(2):
        store_settings(gallery.path)
    assert caplog.text.count(f"version 99 of the model fast, and this edgefsl has version {version}") == 1
    store_settings(gallery.path, model=other_model)
    assert "model_version" not in gallery.get_settings()
