"""`edgefsl evaluate --annotations`."""

import json

import cv2
import pytest

from edgefsl.imaging.sprites import draw_scene

CLASS_NAMES = ["gear", "circuit board", "mug"]
ENROLLED_SCENE = draw_scene(["gear", "circuit board"] * 3, seed=0)  # as in `scene_recognizer`


def write_coco(directory, scenes, crowd_ids=()):
    images, annotations = [], []
    for index, (image, objects) in enumerate(scenes):
        cv2.imwrite(str(directory / f"{index}.png"), image)
        images.append({"id": index, "file_name": f"{index}.png", "width": image.shape[1], "height": image.shape[0]})
        annotations += [
            {"image_id": index, "category_id": CLASS_NAMES.index(name), "bbox": list(box)} for name, box in objects
        ]
    annotations = [entry | {"id": index, "iscrowd": int(index in crowd_ids)} for index, entry in enumerate(annotations)]
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)]
    path = directory / "coco.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def test_the_report_finds_a_wrong_annotation_and_excludes_an_enrolled_scene(cli, scene_recognizer, tmp_path):
    correct = draw_scene(["gear", "gear", "circuit board", "mug"], seed=20)
    image, (board, (_, gear_box)) = draw_scene(["circuit board", "gear"], seed=21)
    path = write_coco(tmp_path, [correct, (image, [board, ("circuit board", gear_box)]), ENROLLED_SCENE])
    result = cli("evaluate", "--annotations", path, "--json")
    (report,) = result.records
    assert result.exit_code == 0 and "Left out 1 of the 3 scenes" in result.stderr
    expected = {"scenes": 2, "enrolled_scenes": 1, "boxes": 5, "precision": 80, "recall": 80, "exact_counts": 50}
    assert expected.items() <= report.items()
    assert [(row["name"], row["enrolled"], row["confused_with"]) for row in report["classes"]] == [
        ("circuit board", True, {"gear": 1}),
        ("gear", True, {}),
        ("mug", False, {}),
    ]
    counts = {"expected": {"circuit board": 2, "gear": 0}, "found": {"circuit board": 1, "gear": 1}}
    assert report["miscounts"] == [{"source": str(tmp_path / "1.png"), **counts}]
    text = cli("evaluate", "--annotations", path).stdout
    assert "mug (not enrolled)" in text and "precision is 80.0% and recall 80.0%" in text
    assert "1.png: circuit board 1 instead of 2, gear 1 instead of 0" in text


def test_objects_outside_the_zone_or_marked_as_a_crowd_do_not_count(cli, scene_recognizer, tmp_path):
    image, objects = draw_scene(["gear"] * 8, seed=22)
    path = write_coco(tmp_path, [(image, objects)], crowd_ids={0})
    left_count = sum(box.center[0] < 320 for _, box in objects[1:])
    for options, box_count in ([], 7), (["--zone", "left=0,0,320,480"], left_count):
        (report,) = cli("evaluate", "--annotations", path, *options, "--json").records
        assert (report["boxes"], report["precision"], report["recall"]) == (box_count, 100, 100)
    assert 0 < left_count < 7


def test_a_damaged_image_is_reported_and_the_rest_are_measured(cli, scene_recognizer, tmp_path):
    path = write_coco(tmp_path, [draw_scene(["gear"], seed) for seed in (23, 24)])
    (tmp_path / "0.png").write_bytes(cv2.imencode(".jpg", ENROLLED_SCENE[0])[1].tobytes()[:5000])  # a valid header
    result = cli("evaluate", "--annotations", path, "--json")
    assert result.exit_code == 1 and "0.png" in result.stderr
    assert (result.records[0]["scenes"], len(result.records[0]["unreadable"])) == (1, 1)


def test_only_enrolled_scenes_are_an_error(cli, scene_recognizer, tmp_path):
    background = draw_scene([], seed=0)
    scene_recognizer.enroll_scene(*background)
    result = cli("evaluate", "--annotations", write_coco(tmp_path, [ENROLLED_SCENE, background]))
    assert (result.exit_code, result.stdout) == (1, "") and "All are enrolled" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "--annotations a --data b",
        "fast --annotations a",
        "--annotations a --false-accept 0.1",
        "--data b --split val",
    ],
)
def test_a_conflicting_option_is_a_usage_error(cli, arguments):
    assert cli("evaluate", *arguments.split()).exit_code == 2
