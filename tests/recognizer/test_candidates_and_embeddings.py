import numpy as np
import pytest
from PIL import Image
from toy_model import write_toy_model

from edgefsl import InputError, Recognizer, Zone
from edgefsl.matchers.classifier import MATCHERS, Classifier

CLASS_IMAGES = dict(zip("abcdef", np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8), strict=True))


def blend_classes(first, second, first_weight):
    return (first_weight * CLASS_IMAGES[first] + (1 - first_weight) * CLASS_IMAGES[second]).astype(np.uint8)


@pytest.fixture
def toy_recognizer(tmp_path):
    with Recognizer.open(tmp_path / "toy.db", write_toy_model(tmp_path / "toy")) as recognizer:
        recognizer.enroll_many(CLASS_IMAGES)
        yield recognizer


@pytest.mark.parametrize("matcher", MATCHERS)
def test_candidates_start_with_the_nearest_class_and_never_increase(toy_recognizer, matcher):
    queries = np.random.default_rng(1).integers(0, 256, (70, 8, 8, 3), np.uint8)  # more than one batch
    with Recognizer.open(toy_recognizer.gallery.path, matcher=matcher) as recognizer:
        matches, plain_matches = recognizer.match_many(queries, top_k=99), recognizer.match_many(queries)
        short_matches = recognizer.match_many(queries, top_k=2)
    assert len(matches) == len(queries)
    for match, plain_match, short_match in zip(matches, plain_matches, short_matches, strict=True):
        names, similarities = zip(*match.candidates, strict=True)
        assert names[0] == match.nearest == plain_match.nearest and sorted(names) == list(CLASS_IMAGES)
        assert list(similarities) == sorted(similarities, reverse=True) and max(map(abs, similarities)) <= 1
        assert match.score == plain_match.score and short_match.candidates == match.candidates[:2]


@pytest.mark.parametrize("matcher", MATCHERS)
def test_similarities_separate_a_related_class_from_unrelated_ones(toy_recognizer, matcher):
    with Recognizer.open(toy_recognizer.gallery.path, matcher=matcher) as recognizer:
        first, second, third = recognizer.match(blend_classes("c", "e", 0.6), top_k=3).candidates
    assert (first[0], second[0]) == ("c", "e")
    assert first[1] > second[1] > third[1] + 0.1


def test_candidates_are_computed_only_on_request(toy_recognizer, monkeypatch):
    monkeypatch.delattr(Classifier, "find_candidates")
    match = toy_recognizer.match(CLASS_IMAGES["a"])
    assert match.candidates == [] and match in {match}


def test_an_empty_gallery_has_embeddings_but_no_candidates(recognizer):
    assert recognizer.match(CLASS_IMAGES["a"], top_k=3).candidates == []
    assert recognizer.embed([CLASS_IMAGES["a"]]).shape == (1, len(recognizer.model.center))


def test_embeddings_are_centered_unit_vectors(toy_recognizer):
    images = [CLASS_IMAGES["a"], CLASS_IMAGES["b"]]
    expected = np.reshape(images, (2, -1)) / 255 - 0.5
    embeddings = toy_recognizer.embed(images)
    assert embeddings.dtype == np.float32
    assert np.allclose(embeddings, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-5)
    assert toy_recognizer.embed([]).shape == (0, 192)


def test_batches_take_images_pairs_and_stored_zones(toy_recognizer, tmp_path):
    frame, path = np.hstack([CLASS_IMAGES["a"], CLASS_IMAGES["b"]]), tmp_path / "c.png"
    Image.fromarray(CLASS_IMAGES["c"][..., ::-1]).save(path)
    toy_recognizer.enroll("b", frame, zone=Zone("right", *np.array([8, 0, 8, 8])))
    with Image.open(path) as pil_image:
        regions = [path, pil_image, CLASS_IMAGES["d"], (frame, "right"), [frame, Zone("left", 0, 0, 8, 8)]]
        matches = toy_recognizer.match_many(regions)
    assert [match.nearest for match in matches] == list("ccdba")
    assert [match.zone for match in matches] == [None, None, None, "right", "left"]
    assert [match.zone for match in toy_recognizer.match_many([frame, (frame, None)], zone="right")] == ["right", None]
    assert np.array_equal(toy_recognizer.embed([frame], zone="right"), toy_recognizer.embed([CLASS_IMAGES["b"]]))


def test_an_iterator_may_reuse_its_buffer(toy_recognizer):
    def generate_frames():
        buffer = np.empty((8, 8, 3), np.uint8)
        for image in CLASS_IMAGES.values():
            buffer[:] = image
            yield buffer

    assert [match.nearest for match in toy_recognizer.match_many(generate_frames())] == list(CLASS_IMAGES)


@pytest.mark.parametrize("method", ["match_many", "embed"])
def test_a_single_image_is_not_a_batch_of_its_rows(toy_recognizer, method):
    with pytest.raises(InputError, match="to be a list"):
        getattr(toy_recognizer, method)(CLASS_IMAGES["a"])
