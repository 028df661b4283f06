"""`Recognizer.detect` on real scenes, and how its fit follows the gallery."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from gallery.helpers import hold_lock, run_sql
from media import read_scenes

from edgefsl import GalleryError, ModelError, Recognizer, Zone
from edgefsl.detection.boxes import compute_ious
from edgefsl.detection.proposals import Proposals
from edgefsl.gallery import database
from edgefsl.models.proposal_network import ProposalNetwork
from edgefsl.recognizer.detector import fitting
from edgefsl.recognizer.detector.fitting import DetectorFitter
from edgefsl.recognizer.detector.localization import locate_object
from export import tiny

SCENE_COUNT = 6


def read_screws(directory):
    """Return SCENE_COUNT scenes, with all kinds of screw as one class."""
    scenes = read_scenes(directory, SCENE_COUNT)
    return [(image, [("screw", box) for _, box in objects]) for image, objects in scenes]


def measure_precision_and_recall(recognizer, scenes):
    found_count = labeled_count = 0
    for image, objects in scenes:
        boxes = np.array([[*item.box] for item in recognizer.detect(image) if item.label == "screw"]).reshape(-1, 4)
        found_count += (compute_ious(np.array([[*box] for _, box in objects]), boxes) >= 0.5).any(axis=1).sum()
        labeled_count += len(boxes)
    return found_count / labeled_count, found_count / sum(len(objects) for _, objects in scenes)


@pytest.fixture(scope="module")
def teach_scenes(test_data):
    return read_screws(test_data / "scenes" / "screws" / "teach")


@pytest.fixture(scope="module")
def query_scenes(test_data):
    return read_screws(test_data / "scenes" / "screws" / "test")


@pytest.fixture(scope="module")
def enrolled_path(tmp_path_factory, teach_scenes):
    path = tmp_path_factory.mktemp("screws") / "gallery.db"
    with Recognizer.open(path) as recognizer:
        recognizer.enroll_scenes(teach_scenes)
        recognizer.get_detector()
    return path


@pytest.fixture
def screws(enrolled_path, tmp_path):
    with Recognizer.open(shutil.copy(enrolled_path, tmp_path / "screws.db")) as recognizer:
        yield recognizer


@pytest.fixture
def forbid_fitting(monkeypatch):
    return lambda: monkeypatch.setattr(DetectorFitter, "fit_detector", lambda *_: pytest.fail("fitted again"))


def test_labeled_scenes_teach_it_to_find_the_objects_in_other_scenes(screws, query_scenes):
    assert min(measure_precision_and_recall(screws, query_scenes)) >= 0.7


def test_close_up_photos_teach_it_too(recognizer, teach_scenes, query_scenes):
    recognizer.enroll(
        "screw",
        [
            image[
                max(0, round(box.y) - 25) : round(box.y + box.height) + 25,
                max(0, round(box.x) - 25) : round(box.x + box.width) + 25,
            ]
            for image, objects in teach_scenes
            for _, box in objects
        ],
    )
    assert min(measure_precision_and_recall(recognizer, query_scenes)) >= 0.5


def test_an_unrelated_object_gets_no_label_and_a_plain_image_no_detection(screws, test_data):
    detections = [
        item for path in sorted(test_data.glob("scenes/cards/test/*.jpg"))[:4] for item in screws.detect(path)
    ]
    assert detections and {item.label for item in detections} == {None}
    assert screws.detect(np.full((240, 320, 3), 120, np.uint8)) == []


def test_boxes_are_in_the_pixels_of_the_image_and_sorted_by_score(screws, query_scenes):
    image = query_scenes[1][0]
    detections, enlarged = screws.detect(image), screws.detect(cv2.resize(image, None, fx=3, fy=3))
    assert len(detections) > 1 and [item.score for item in detections] == sorted(
        (item.score for item in detections), reverse=True
    )
    assert compute_ious(3 * np.array([[*detections[0].box]]), np.array([[*item.box] for item in enlarged])).max() > 0.8


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (3000, 2), (33, 47)])
def test_an_image_of_any_shape_gives_boxes_inside_it(screws, shape):
    for detection in screws.detect(np.random.default_rng(0).integers(0, 256, shape, np.uint8)):
        x, y, width, height = detection.box
        assert min(x, y) >= 0 and x + width <= shape[1] + 0.01 and y + height <= shape[0] + 0.01


def test_a_zone_keeps_the_detections_whose_center_it_contains(screws, query_scenes):
    image = query_scenes[1][0]
    best, *others = screws.detect(image)
    x, y = map(round, best.box.center)
    assert others and screws.detect(image, zone=Zone("small", x - 2, y - 2, 4, 4)) == [best]


@pytest.mark.parametrize(("objectness", "expected_count"), [(0.2, 1), (0.5, 2)])
def test_a_box_that_lies_mostly_on_a_better_one_is_dropped_only_if_it_is_weak(
    screws, teach_scenes, monkeypatch, objectness, expected_count
):
    image, objects = teach_scenes[0]
    box, detector = np.array([*objects[0][1]]), screws.get_detector()
    displaced_box = box + box[2] * np.array([0.58, 0, -0.4, 0])  # 70% of it is inside `box`, at an IoU of 0.36
    proposals = Proposals(np.array([box, displaced_box]), np.array([0.9, objectness]))
    embeddings = detector.embed_boxes(image, np.array([box, box]))  # both crops match the class
    monkeypatch.setattr(type(detector), "propose_boxes", lambda *_: proposals)
    monkeypatch.setattr(type(detector), "embed_boxes", lambda *_: embeddings)
    assert [detection.label for detection in screws.detect(image)] == ["screw"] * expected_count


def test_an_empty_gallery_finds_objects_without_naming_them(recognizer, query_scenes):
    detections = recognizer.detect(query_scenes[1][0])
    assert detections and {(item.label, item.nearest, item.score) for item in detections} == {(None, None, 0.0)}


def test_the_order_of_enrollment_does_not_change_a_detection(screws, recognizer, teach_scenes, query_scenes):
    for index, scene in enumerate(reversed(teach_scenes)):
        recognizer.enroll_scene(*scene)
        if index == 0:
            recognizer.get_detector()
    assert recognizer.detect(query_scenes[1][0]) == screws.detect(query_scenes[1][0])


@pytest.mark.parametrize("is_complete", [True, False], ids=["scenes", "mosaics"])
def test_a_refit_decodes_only_the_new_image(recognizer, teach_scenes, monkeypatch, is_complete):
    recognizer.enroll_scene(*teach_scenes[0], complete=is_complete)
    recognizer.get_detector()
    jpegs, decode_image = [], fitting.decode_stored_image
    monkeypatch.setattr(fitting, "decode_stored_image", lambda jpeg: jpegs.append(jpeg) or decode_image(jpeg))
    recognizer.enroll_scene(np.full((240, 320, 3), 120, np.uint8), [])
    recognizer.get_detector()
    assert len(jpegs) == 1


def test_the_stored_fit_serves_a_new_recognizer_and_a_change_of_tolerance(screws, query_scenes, forbid_fitting):
    forbid_fitting()
    assert screws.detect(query_scenes[1][0])
    screws.gallery.update_settings({"tolerance": 0.01})
    assert screws.get_detector().threshold == 0.99


def test_it_follows_a_rename_and_a_deletion_by_another_recognizer(screws, query_scenes):
    image = query_scenes[1][0]
    assert screws.detect(image)[0].label == "screw"
    with Recognizer.open(screws.gallery.path) as other:
        other.rename("screw", "bolt")
        assert screws.detect(image)[0].label == "bolt"
        other.delete("bolt")
    assert screws.detect(image)[0].nearest is None


def test_it_does_not_wait_for_a_locked_gallery(screws, query_scenes, monkeypatch):
    expected = screws.detect(query_scenes[1][0])
    with hold_lock(screws.gallery.path, "BEGIN EXCLUSIVE"):
        monkeypatch.setattr(database.time, "sleep", lambda seconds: pytest.fail("waited for a lock"))
        assert screws.detect(query_scenes[1][0]) == expected


def test_a_missing_image_is_reported_as_damage(screws):
    run_sql(screws.gallery.path, "DELETE FROM fits")
    run_sql(screws.gallery.path, "DELETE FROM object_cache")
    run_sql(screws.gallery.path, "DELETE FROM images")
    with pytest.raises(GalleryError, match="is damaged"):
        screws.get_detector()


def test_a_gallery_of_format_1_detects_without_being_enrolled_again(tmp_path, monkeypatch, query_scenes):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures" / "v1", tmp_path / "stored"))
    with Recognizer.open("gallery.db", "fast") as recognizer:
        nearest_names = {item.nearest for item in recognizer.detect(query_scenes[1][0])}
        assert nearest_names and nearest_names <= set(recognizer.classes())


@tiny.needs_torch
def test_a_model_with_an_adapter_detects(tmp_path, teach_scenes):
    (image, objects), model = teach_scenes[0], tiny.get_model_directory("cavia")
    with Recognizer.open(tmp_path / "adapted.db", model) as recognizer:
        recognizer.enroll_scenes([(image, objects), (teach_scenes[1][0], [("other", teach_scenes[1][1][0][1])])])
        detections = recognizer.detect(image)
    assert detections and {item.nearest for item in detections} <= {"screw", "other"}


@pytest.mark.parametrize("zoom", [1.2, 3.5])
def test_the_only_object_of_a_shot_is_located_whether_it_is_small_or_fills_the_image(test_data, teach_scenes, zoom):
    network, ious = ProposalNetwork.load(), []
    for path in sorted((test_data / "cutouts").iterdir())[::200]:
        cutout = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        (height, width), opacity = cutout.shape[:2], cutout[..., 3:] / 255
        shot = cv2.resize(teach_scenes[0][0][300:330, 300:330], (round(zoom * width), round(zoom * height)))
        left, top = round((zoom - 1) / 2 * width), round((zoom - 1) / 2 * height)
        region = shot[top : top + height, left : left + width]
        region[:] = opacity * cutout[..., :3] + (1 - opacity) * region
        opaque_box = cv2.boundingRect((cutout[..., 3] > 127).astype(np.uint8))
        expected = np.add([opaque_box], [left, top, 0, 0]) / np.tile(shot.shape[1::-1], 2)
        ious.append(compute_ious(locate_object(network, shot)[None], expected)[0, 0])
    assert np.mean(np.array(ious) >= 0.6) >= 0.8


def test_a_directory_that_is_no_proposal_network_is_refused(small_model, monkeypatch):
    monkeypatch.setenv("EDGEFSL_DETECTOR", str(small_model))
    with pytest.raises(ModelError, match=r"EDGEFSL_DETECTOR=.*expected a proposal network"):
        ProposalNetwork.load()
