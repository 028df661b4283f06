"""`edgefsl detect`."""

from collections import Counter

import cv2
import numpy as np
import pytest
from media import read_frames, write_images, write_video
from PIL import Image

from edgefsl import Zone
from edgefsl.detection.boxes import compute_ious
from edgefsl.imaging.drawing import get_label_color
from edgefsl.imaging.source_spec import get_source_id
from edgefsl.imaging.sprites import draw_scene

NAMES = ["gear", "gear", "gear", "circuit board", "circuit board"]


def convert_to_records(detections):
    return [vars(detection) | {"box": list(detection.box)} for detection in detections]


def test_a_record_holds_the_detections_of_the_python_api_with_or_without_save(cli, scene_recognizer, tmp_path):
    image, objects = draw_scene(NAMES, seed=10)
    (path,) = write_images(tmp_path / "new", [image])
    (record,) = cli("detect", path, "--json").records
    assert record == {"source": str(path), "detections": convert_to_records(scene_recognizer.detect(path))}
    assert cli("detect", path, "--json", "--save", tmp_path / "copies").records == [record]
    boxes = np.array([detection["box"] for detection in record["detections"]])
    ious = compute_ious(np.array([tuple(box) for _, box in objects]), boxes)
    assert len(boxes) == len(NAMES) and ious.max(axis=1).min() >= 0.5
    assert [record["detections"][index]["label"] for index in ious.argmax(axis=1)] == NAMES


def test_boxes_are_in_the_upright_image_and_are_scaled_with_a_large_copy(cli, scene_recognizer, tmp_path):
    image, ((_, true_box),) = draw_scene(["gear"], seed=11)
    exif = Image.Exif()
    exif[0x0112] = 6  # displayed rotated clockwise
    stored = np.rot90(cv2.resize(image, None, fx=5, fy=5))
    Image.fromarray(stored[..., ::-1]).save(tmp_path / "large.jpg", exif=exif)
    (detection,) = cli("detect", tmp_path / "large.jpg", "--json", "--save", tmp_path).records[0]["detections"]
    assert compute_ious(np.array([detection["box"]]), 5 * np.array([tuple(true_box)])).item() >= 0.5
    copy = cv2.imread(str(tmp_path / "large.annotated.jpg"))
    x, y, width, height = (round(value / 2) for value in detection["box"])
    assert copy.shape == (1200, 1600, 3)
    assert np.allclose(copy[y + height - 1, x + width // 2], get_label_color("gear"), atol=40)


def test_counts_are_printed_for_each_image_and_frame_and_totaled_over_images(cli, scene_recognizer, tmp_path):
    images = [draw_scene(names, seed=12)[0] for names in (NAMES, ["gear"], [])]
    first, second, third = write_images(tmp_path / "new", images)
    video = write_video(tmp_path / "new/clip.avi", images[1:])
    lines = cli("detect", tmp_path / "new", "--save", tmp_path / "copies").stdout.splitlines()
    assert [line for line in lines if line and not line.startswith("  ")] == [
        f"{first}: 5 objects: circuit board (2), gear (3)",
        f"{second}: 1 object: gear (1)",
        f"{third}: no objects",
        f"{video}, frame 0: 1 object: gear (1)",
        f"{video}, frame 1: no objects",
        "Total of 3 images: 6 objects: circuit board (2), gear (4)",
    ]
    assert Counter(line.split()[0] for line in lines if line.startswith("  ")) == {"label": 2, "gear": 4, "circuit": 2}
    assert len(read_frames(tmp_path / "copies/clip.annotated.mp4")) == 2
    assert [record["frame"] for record in cli("detect", video, "--json").records] == [0, 1]


def test_zones_filter_the_detections_without_changing_or_repeating_them(cli, scene_recognizer, tmp_path):
    (path,) = write_images(tmp_path / "new", [draw_scene(2 * NAMES, seed=13)[0]])
    zones = [Zone("left", 0, 0, 320, 480), Zone("top", 0, 0, 640, 192)]
    options = [f"--zone={zone}" for zone in zones]
    records = cli("detect", path, *options, "--json", "--save", tmp_path).records[0]["detections"]
    for zone in zones:
        selected = [
            {key: record[key] for key in record if key != "zones"} for record in records if zone.name in record["zones"]
        ]
        assert selected == convert_to_records(scene_recognizer.detect(path, zone=zone)) != []
    assert len({tuple(record["box"]) for record in records}) == len(records) < len(scene_recognizer.detect(path))
    assert f"{path}, zone top: " in cli("detect", path, *options).stdout


def test_a_video_uses_its_stored_zone_unless_whole_frame_is_given(cli, scene_recognizer, tmp_path):
    image, objects = draw_scene(NAMES, seed=14)
    video = write_video(tmp_path / "clip.avi", [image])
    scene_recognizer.gallery.store_zone(Zone("first", *objects[0][1], (640, 480)), get_source_id(video))
    assert [found["zones"] for found in cli("detect", video, "--json").records[0]["detections"]] == [["first"]]
    assert len(cli("detect", video, "--whole-frame", "--json").records[0]["detections"]) == len(NAMES)


def test_unreadable_files_are_reported_and_the_rest_are_searched(cli, scene_recognizer, tmp_path):
    paths = write_images(tmp_path / "new", [draw_scene(["gear"], seed=15)[0]] * 2 + [np.zeros((1, 1, 3), np.uint8)])
    paths[0].write_bytes(paths[0].read_bytes()[:3000])
    (tmp_path / "new/clip.mp4").write_text("not a video")
    result = cli("detect", tmp_path / "new", tmp_path / "missing.jpg", "--json")
    assert (result.exit_code, [record["source"] for record in result.records]) == (1, list(map(str, paths[1:])))
    assert all(name in result.stderr for name in ("0.jpg", "clip.mp4", "missing.jpg"))


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("a.jpg", 1, "edgefsl enroll"),
        ("rtsp://127.0.0.1/stream", 2, "--source"),
        ("a.jpg --tolerance 15", 2, "--tolerance"),
    ],
)
def test_an_empty_gallery_or_a_wrong_argument_is_an_error(cli, arguments, exit_code, message):
    result = cli("detect", *arguments.split())
    assert (result.exit_code, result.stdout) == (exit_code, "") and message in result.stderr
