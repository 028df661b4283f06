import shutil

import cv2
import numpy as np
import pytest
from media import write_images, write_video
from toy_model import write_toy_model

from edgefsl import InputError, Recognizer, Zone
from edgefsl.gallery.schema import LEGACY_SOURCE_ID
from edgefsl.gallery.shots import decode_shot
from edgefsl.recognizer.file_inference import recognize_files

LEFT, RIGHT = Zone("zone-1", 0, 0, 48, 48), Zone("zone-1", 48, 0, 48, 48)
FRAME = np.hstack([np.full((48, 48, 3), color, np.uint8) for color in ((0, 0, 255), (255, 0, 0))])  # red, blue


@pytest.fixture
def toy_recognizer(tmp_path):
    with Recognizer.open(tmp_path / "gallery.db", write_toy_model(tmp_path / "toy")) as recognizer:
        yield recognizer


@pytest.mark.parametrize("source_id", [None, 0])
def test_a_stored_zone_applies_to_an_image_only_when_named(toy_recognizer, source_id):
    toy_recognizer.enroll("red", FRAME, zone=LEFT, source_id=source_id)
    toy_recognizer.enroll("both", FRAME)
    (shot,) = toy_recognizer.gallery.list_shots("both")
    assert decode_shot(toy_recognizer.gallery.read_shot_image(shot.id)).shape == FRAME.shape
    match = toy_recognizer.match(FRAME)
    assert (match.nearest, match.zone) == ("both", None)
    assert toy_recognizer.match(FRAME, whole_frame=True) == match
    for image in (FRAME, cv2.resize(FRAME, (48, 24)), cv2.resize(FRAME, (960, 480))):
        match = toy_recognizer.match(image, zone="zone-1")
        assert (match.label, match.zone) == ("red", "zone-1")


def test_two_cameras_keep_zones_of_the_same_name(toy_recognizer):
    url = "rtsp://admin:hunter2@camera/hunter2"
    toy_recognizer.enroll("red", FRAME, zone=LEFT, source_id="/dev/video0")
    toy_recognizer.enroll("blue", FRAME, zone=RIGHT, source_id=url)
    assert toy_recognizer.match(FRAME, zone="zone-1", source_id=0).label == "red"
    assert toy_recognizer.match_many([(FRAME, "zone-1")], source_id=url)[0].label == "blue"
    assert b"hunter2" not in toy_recognizer.gallery.path.read_bytes()


@pytest.mark.parametrize(
    ("zone", "image", "message"),
    [
        ("missing", FRAME, "no zone named"),
        ((0, 0, 9, 9), FRAME, "got tuple"),
        ("zone-1", FRAME[:, :48], "another shape"),
    ],
)
def test_a_zone_that_cannot_apply_is_an_error(toy_recognizer, zone, image, message):
    toy_recognizer.enroll("red", FRAME, zone=LEFT)
    with pytest.raises(InputError, match=message):
        toy_recognizer.match(image, zone=zone)
    with pytest.raises(InputError, match=message):
        toy_recognizer.enroll("red", image, zone=zone)


def test_a_video_file_gets_only_its_own_zones(toy_recognizer, tmp_path):
    video_path = write_video(tmp_path / "own.avi", [FRAME])
    paths = [video_path, shutil.copy(video_path, tmp_path / "other.avi"), *write_images(tmp_path / "images", [FRAME])]
    toy_recognizer.enroll("red", FRAME, zone=LEFT, source_id=video_path)
    toy_recognizer.gallery.store_zone(Zone("legacy", 48, 0, 48, 48, (96, 48)), LEGACY_SOURCE_ID)

    def list_zone_names(zones):
        return [[match.zone for _, match in result.matches] for result in recognize_files(toy_recognizer, paths, zones)]

    assert list_zone_names(None) == [["zone-1"], [None], [None]]
    assert list_zone_names([]) == [[None]] * 3
    assert list_zone_names(["legacy"]) == [["legacy"]] * 3
