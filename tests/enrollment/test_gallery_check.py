import numpy as np

from edgefsl.enrollment import gallery_check
from edgefsl.enrollment.contact_sheet import render_contact_sheet
from edgefsl.enrollment.gallery_check import check_gallery
from edgefsl.gallery.shots import NewShot, encode_shot


def count_red_pixels(recognizer, checks):
    return (np.asarray(render_contact_sheet(recognizer.gallery, checks)) == (0xC6, 0x28, 0x28)).all(axis=2).sum()


def test_a_consistent_gallery_has_no_warnings(enrolled_recognizer):
    checks = check_gallery(enrolled_recognizer)
    assert [(check.name, check.tested, check.confused_with, check.doubts) for check in checks] == [
        ("board", 5, {}, []),
        ("gear", 5, {}, []),
    ]
    assert count_red_pixels(enrolled_recognizer, checks) == 0


def test_a_mislabeled_shot_is_found_and_marked(enrolled_recognizer, synthetic_frames):
    enrolled_recognizer.enroll("board", [synthetic_frames["gear"][1]])
    board, gear = check_gallery(enrolled_recognizer)
    assert [warning.shot for warning in board.doubts] == [11]
    assert "looks more like 'gear'" in board.doubts[0].reason
    assert count_red_pixels(enrolled_recognizer, [board, gear]) > 1000


def test_one_object_under_two_names_is_confused(enrolled_recognizer, synthetic_frames):
    enrolled_recognizer.enroll_many({"cog": synthetic_frames["gear"][1::2], "single": synthetic_frames["mug"][:1]})
    checks = {check.name: check for check in check_gallery(enrolled_recognizer)}
    assert list(checks["cog"].confused_with) == ["gear"]
    assert checks["board"].confused_with == {}
    assert (checks["single"].tested, checks["single"].few_views) == (0, True)


def test_a_repeated_check_fits_few_classes_and_finds_the_confusions_of_a_full_one(
    recognizer, synthetic_frames, monkeypatch
):
    def add_class(name, center):
        noises = rng.normal(0, template.std() / 4, (5, *template.shape))
        shots = [NewShot(name, jpeg + rng.bytes(8), "a.jpg", center + noise) for noise in noises]
        recognizer.gallery.add_shots(shots, recognizer.model.cache_key)

    def list_confusions(checks):
        return {check.name: set(check.confused_with) for check in checks if check.confused_with}

    monkeypatch.setattr(gallery_check, "_MIN_INCREMENTAL_CLASS_COUNT", 5)
    monkeypatch.setattr(gallery_check, "_NEIGHBOR_COUNT", 2)
    rng, jpeg = np.random.default_rng(0), encode_shot(synthetic_frames["gear"][0][::4, ::4])
    template = recognizer.model.embed_augmentations(synthetic_frames["gear"][0])
    centers = template + rng.normal(0, template.std(), (8, 1, template.shape[1]))
    for index, center in enumerate(centers):
        add_class(f"class {index}", center)
    checker, class_counts, classify_shots = (
        gallery_check.GalleryChecker(recognizer),
        [],
        gallery_check._classify_held_out_shots,
    )
    assert list_confusions(checker.check_classes()) == {}
    monkeypatch.setattr(
        gallery_check,
        "_classify_held_out_shots",
        lambda *arguments: class_counts.append(len(arguments[1].snapshot.classes)) or classify_shots(*arguments),
    )
    add_class("twin", centers[3])
    assert list_confusions(checker.check_classes()) == {"class 3": {"twin"}, "twin": {"class 3"}}
    recognizer.delete("twin")
    assert list_confusions(checker.check_classes()) == {}
    assert class_counts == [3, 3]
