import json
from pathlib import Path

import numpy as np
import pytest
from media import write_images
from toy_model import write_toy_model

from edgefsl import Box
from edgefsl.gallery.store import Gallery


@pytest.fixture
def enroll(cli, tmp_path, monkeypatch):
    """Run `enroll` with a small model, in a directory that holds the 200x100 photos 0.jpg to 3.jpg."""
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path, np.random.default_rng(0).integers(0, 256, (4, 100, 200, 3), np.uint8))
    model_directory = write_toy_model(tmp_path / "toy")
    return lambda *arguments: cli("enroll", "--model", model_directory, "--json", *arguments)


def list_shots():
    with Gallery() as gallery:
        shots = gallery.read_snapshot().shots
    return [(shot.name, shot.origin, shot.box, shot.scene and shot.scene.is_complete) for shot in shots]


def write_coco(*annotations):
    dataset = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(4)],
        "categories": [{"id": 0, "name": "objects"}, {"id": 1, "name": "mug"}],
        "annotations": [{"category_id": 1, "bbox": [20, 10, 50, 50]} | annotation for annotation in annotations],
    }
    Path("coco.json").write_text(json.dumps(dataset))


def test_boxes_on_a_photo_leave_the_rest_of_it_unlabeled(enroll):
    (record,) = enroll("mug", "0.jpg", "--box", "20,10,50,50", "--box", "100, 50.0, 120, 50").records
    assert (record["name"], record["added"]) == ("mug", 2)
    boxes = Box(0.1, 0.1, 0.25, 0.5), Box(0.5, 0.5, 0.5, 0.5)
    assert list_shots() == [("mug", "0.jpg", box, False) for box in boxes]


def test_annotations_enroll_objects_and_background_but_no_crowd(enroll):
    write_coco({"image_id": 0}, {"image_id": 1}, {"image_id": 1, "iscrowd": 1}, {"image_id": 2, "iscrowd": 1})
    result = enroll("--annotations", "coco.json")
    assert [(record["name"], record["added"]) for record in result.records] == [("mug", 2), (None, 1)]
    assert "Skipped 2 objects" in result.stderr
    box = Box(0.1, 0.1, 0.25, 0.5)
    assert list_shots() == [("mug", "0.jpg", box, True), ("mug", "1.jpg", box, False), (None, "3.jpg", None, None)]


def test_one_invalid_scene_enrolls_nothing(enroll):
    write_coco({"image_id": 0}, {"image_id": 1, "bbox": [300, 10, 50, 50]}, {"image_id": 2})
    Path("2.jpg").write_bytes(Path("2.jpg").read_bytes()[:2000])
    result = enroll("--annotations", "coco.json")
    assert result.exit_code == 1
    assert all(text in result.stderr for text in ("1.jpg: the box", "2.jpg: the file is damaged"))
    assert list_shots() == []


@pytest.mark.parametrize(
    "arguments",
    [
        "mug 0.jpg --box 1,2,3",
        "mug 0.jpg --box 1,2,0,4",
        "mug 0.jpg --box 1,2,nan,4",
        "mug 0.jpg 1.jpg --box 1,2,3,4",
        "mug . --box 1,2,3,4",
        "mug --camera 0 --box 1,2,3,4",
        "--background 0.jpg --box 1,2,3,4",
        "mug 0.jpg --box 1,2,3,4 --zone left=0,0,9,9",
        "mug --annotations coco.json",
        "--annotations coco.json --folder .",
        "mug 0.jpg --split val",
    ],
)
def test_an_invalid_combination_is_a_usage_error(enroll, arguments):
    assert enroll(*arguments.split()).exit_code == 2
    assert list_shots() == []
