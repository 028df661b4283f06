import random
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from media import write_images
from PIL import Image
from toy_model import write_toy_model

from edgefsl import GalleryError, InputError, Recognizer
from edgefsl.matchers.classifier import MATCHERS, Classifier


def match_objects(recognizer, frames_by_object):
    return [recognizer.match(frames[1]) for frames in frames_by_object.values()]


def predict_labels(recognizer, frames_by_object):
    return [match.label for match in match_objects(recognizer, frames_by_object)]


@pytest.mark.parametrize("matcher", MATCHERS)
def test_enrolled_classes_get_labels_and_others_are_unknown(enrolled_recognizer, synthetic_frames, matcher):
    with Recognizer.open(enrolled_recognizer.gallery.path, matcher=matcher) as recognizer:
        assert predict_labels(recognizer, synthetic_frames) == ["gear", "board", None, None]
        assert recognizer.match(synthetic_frames["mug"][0]).nearest in ("gear", "board")


def test_one_shot_of_one_class_is_enough(recognizer, synthetic_frames):
    assert (recognizer.match(synthetic_frames["gear"][0]).nearest, recognizer.classes()) == (None, {})
    assert recognizer.enroll("gear", synthetic_frames["gear"][0]).verdict == "few-views"
    assert predict_labels(recognizer, synthetic_frames) == ["gear", None, None, None]


def test_paths_pil_images_and_arrays_get_the_same_match(enrolled_recognizer, synthetic_frames, tmp_path):
    frame = synthetic_frames["gear"][1]
    cv2.imwrite(str(tmp_path / "a.png"), frame)
    images = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.open(tmp_path / "a.png"), np.asfortranarray(frame)]
    assert [enrolled_recognizer.match(image) for image in images] == [enrolled_recognizer.match(frame)] * 4


@pytest.mark.parametrize(
    ("image", "advice"),
    [
        (np.zeros((9, 9, 3), np.float32), "astype"),
        (np.zeros((3, 99, 99), np.uint8), "transpose"),
        (np.zeros((99, 99, 4), np.uint8), "fourth channel"),
        (np.zeros((0, 0, 3), np.uint8), "shape"),
        (np.zeros(9, np.uint8), "shape"),
        (None, "imread"),
        (b"bytes", "not bytes"),
        ("no-such.jpg", "no-such.jpg: No such file"),
    ],
)
def test_an_invalid_image_gets_advice(recognizer, image, advice):
    with pytest.raises(InputError, match=advice):
        recognizer.match(image)
    with pytest.raises(InputError, match=advice):
        recognizer.enroll("mug", image)


def test_featureless_frames_are_unknown(enrolled_recognizer):
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    for frame in (noise * 0, noise | 255, noise, noise[:, :1], noise[:1, :1], noise[..., 0]):
        match = enrolled_recognizer.match(frame)
        assert match.label is None
        assert 0 <= match.score < 0.5


def test_every_corrupt_image_is_reported_and_nothing_is_enrolled(enrolled_recognizer, synthetic_frames, tmp_path):
    paths = write_images(tmp_path / "mug", synthetic_frames["mug"][:4])
    for path in paths[1::2]:
        path.write_bytes(path.read_bytes()[:2000])
    expected = enrolled_recognizer.gallery.read_snapshot()
    with pytest.raises(InputError, match=r"(?s)1\.jpg.*3\.jpg.*Nothing was enrolled"):
        enrolled_recognizer.enroll("mug", tmp_path / "mug")
    with pytest.raises(InputError, match="no shots"):
        enrolled_recognizer.enroll("mug", [])
    assert enrolled_recognizer.gallery.read_snapshot() == expected


def test_background_shots_never_become_a_label(recognizer, synthetic_frames):
    recognizer.enroll_background(synthetic_frames["mug"][::2])
    assert recognizer.match(synthetic_frames["mug"][0]).nearest is None
    recognizer.enroll("gear", synthetic_frames["gear"][::2])
    assert predict_labels(recognizer, synthetic_frames) == ["gear", None, None, None]
    assert recognizer.classes() == {"gear": 5}


def test_the_verdict_names_a_confusable_class(enrolled_recognizer, synthetic_frames):
    assert enrolled_recognizer.enroll("gear", synthetic_frames["gear"][1::2]).verdict == "good"
    report = enrolled_recognizer.enroll("cog", synthetic_frames["gear"][1::2])
    assert (report.verdict, report.looks_like) == ("looks-like", "gear")
    enrolled_recognizer.enroll_background(synthetic_frames["table"])
    assert enrolled_recognizer.enroll("nothing", synthetic_frames["table"][:3]).verdict == "looks-like-background"


def test_defective_shots_are_kept_with_a_warning(recognizer, synthetic_frames):
    clean = synthetic_frames["board"][:6]
    defective = [cv2.GaussianBlur(clean[0], (0, 0), 6), clean[0] // 20, ~synthetic_frames["mug"][0], clean[0][:9, :9]]
    report = recognizer.enroll("board", clean + defective)
    assert report.shots == 10
    assert [(doubt.shot, doubt.reason.split()[1]) for doubt in report.doubts] == [
        (7, "blurred"),
        (8, "almost"),
        (9, "unlike"),
        (10, "tiny"),
    ]


def test_enrolling_the_same_images_again_changes_no_match(enrolled_recognizer, synthetic_frames):
    expected = match_objects(enrolled_recognizer, synthetic_frames)
    assert enrolled_recognizer.enroll("gear", synthetic_frames["gear"][::2]).shots == 10
    assert match_objects(enrolled_recognizer, synthetic_frames) == expected


@settings(derandomize=True, deadline=None, max_examples=10, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 999))
def test_matches_ignore_enrollment_order_and_deleted_classes(tmp_path_factory, synthetic_frames, seed):
    directory, rng = tmp_path_factory.mktemp("order"), random.Random(seed)
    shots = rng.sample([(name, frame) for name in ("gear", "board", "table") for frame in synthetic_frames[name]], 7)
    model = write_toy_model(directory / "toy")
    with Recognizer.open(directory / "a.db", model) as first, Recognizer.open(directory / "b.db", model) as second:
        second.enroll("mug", synthetic_frames["mug"][:2])
        for recognizer in (first, second):
            for name, frame in rng.sample(shots, len(shots)):
                recognizer.enroll(name, [frame])
        assert match_objects(second, synthetic_frames) != match_objects(first, synthetic_frames)
        second.delete("mug")
        assert match_objects(second, synthetic_frames) == match_objects(first, synthetic_frames)


def test_enrolling_an_image_in_a_second_class_names_both_classes(enrolled_recognizer, synthetic_frames, caplog):
    enrolled_recognizer.enroll("gear", synthetic_frames["gear"][0])
    assert "identical" not in caplog.text
    enrolled_recognizer.enroll_background(synthetic_frames["gear"][:3])
    assert "2 of the new shots of the background are identical to shots of class 'gear'" in caplog.text


def test_a_large_gallery_caches_its_classifier_until_it_changes(tmp_path, monkeypatch):
    shots = np.random.default_rng(0).integers(0, 256, (20, 10, 8, 8, 3), np.uint8)
    with Recognizer.open(tmp_path / "large.db", write_toy_model(tmp_path / "toy")) as recognizer:
        recognizer.enroll_many({f"part {index}": images for index, images in enumerate(shots)})
        expected = recognizer.match(shots[0, 0])
    with Recognizer.open(tmp_path / "large.db") as recognizer:
        with monkeypatch.context() as patch:
            patch.delattr(Classifier, "fit")
            assert recognizer.match(shots[0, 0]) == expected
        recognizer.delete(expected.nearest)
        assert recognizer.match(shots[0, 0]).nearest != expected.nearest


def test_threads_match_while_others_enroll(enrolled_recognizer, synthetic_frames):
    def run_task(task):
        if task % 10 == 0:
            return enrolled_recognizer.enroll("mug", [synthetic_frames["mug"][task // 10]]).name
        return enrolled_recognizer.match(synthetic_frames["gear"][1]).label

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run_task, range(60))) == (["mug"] + ["gear"] * 9) * 6
    assert enrolled_recognizer.classes()["mug"] == 6


def test_a_closed_recognizer_raises_an_error(enrolled_recognizer, synthetic_frames):
    enrolled_recognizer.close()
    with pytest.raises(GalleryError, match="closed"):
        enrolled_recognizer.match(synthetic_frames["gear"][0])
