"""Real footage, with default settings."""

import cv2
import pytest
from media import find_field_images, read_frames, write_video

from edgefsl import Zone

LEFT, MIDDLE, RIGHT = ZONES = [
    Zone(name, x, 90, 150, 240) for name, x in (("left", 20), ("middle", 240), ("right", 465))
]
# Frame indices at which the bottle is alternately removed and returned.
CHANGES = {"left": [208, 345, 527, 822], "middle": [527, 668], "right": [952, 1049]}
SHOTS_FROM_ALL_ZONES = {"bottle": [(0, zone) for zone in ZONES], "empty": [(280, LEFT), (600, MIDDLE), (1000, RIGHT)]}
SHOTS_FROM_ONE_ZONE = {
    "bottle": [(frame, LEFT) for frame in range(0, 50, 10)],
    "empty": [(frame, LEFT) for frame in range(260, 310, 10)],
}


@pytest.mark.parametrize("shots", [SHOTS_FROM_ALL_ZONES, SHOTS_FROM_ONE_ZONE], ids=["each zone", "one zone"])
def test_three_zones_give_exactly_eight_changes_each_within_1500_ms(test_data, recognizer, cli, shots):
    video = test_data / "video" / "bottles.mp4"
    frames = read_frames(video)
    recognizer.enroll_many(
        {name: [zone.crop_image(frames[index]) for index, zone in regions] for name, regions in shots.items()}
    )
    events = cli("run", "--source", video, *(f"--zone={zone}" for zone in ZONES), "--json").records
    for zone, expected_frames in CHANGES.items():
        first, *changes = (event for event in events if event["event"] == "label" and event["zone"] == zone)
        assert [event["label"] for event in (first, *changes)] == [
            "bottle",
            *["empty", "bottle"] * (len(expected_frames) // 2),
        ]
        assert all(
            -5 <= event["frame"] - frame <= 1.5 * 29.83 for event, frame in zip(changes, expected_frames, strict=True)
        )
    assert all(event["score"] >= event["threshold"] for event in events if event["event"] == "label")
    assert events[-1]["frames"] == len(frames)


def test_handheld_objects_get_one_label_each_and_an_unknown_object_none(test_data, recognizer, cli, tmp_path):
    cup, box, bottles = (read_frames(test_data / "video" / f"{name}.mp4") for name in ("cup", "box", "bottles"))
    recognizer.enroll_many({"cup": cup[:100:10], "box": box[:200:20]})
    hand = [frame[:, 80:560].repeat(4, axis=0).repeat(4, axis=1)[::3, ::3] for frame in bottles[660:730]]
    video = write_video(tmp_path / "cut.avi", [*cup[100:], *box[200:320], *hand, *cup[140:200]])
    events = cli("run", "--source", video, "--json").records
    assert [event["label"] for event in events if event["event"] == "label"] == ["cup", "box", None, "cup"]


@pytest.mark.parametrize(("field_set", "class_index"), [("hands", 1), ("hands", 4), ("grocery", 0), ("toys", 0)])
def test_moving_objects_that_match_rejects_get_no_label(test_data, recognizer, cli, tmp_path, field_set, class_index):
    """Each object follows the sequence part, empty, so the part is the previous label and edge crops are tried."""

    def make_panning_frames(path, frame_count):
        image = cv2.resize(cv2.imread(str(path)), (320, 320))
        return [image[10:310, 2 * (index % 10) :][:, :300].copy() for index in range(frame_count)]

    class_name, part_paths = list(find_field_images(test_data, field_set, "teach").items())[class_index]
    empty_paths = find_field_images(test_data, "steel", "teach")["inclusion"]
    recognizer.enroll_many({"part": part_paths, "empty": empty_paths})
    other_paths = [
        paths[0] for name, paths in find_field_images(test_data, field_set, "test").items() if name != class_name
    ]
    matches = {path: recognizer.match(make_panning_frames(path, 1)[0]) for path in other_paths}
    near_paths = [path for path, match in matches.items() if match.nearest == "part" and match.score < 0.72]
    near_paths = sorted(near_paths, key=lambda path: matches[path].score)[-2:]
    assert near_paths
    frames = [
        frame
        for near_path in near_paths
        for path, frame_count in ((part_paths[0], 10), (empty_paths[0], 10), (near_path, 20))
        for frame in make_panning_frames(path, frame_count)
    ]
    events = cli("run", "--source", write_video(tmp_path / "belt.avi", frames, fps=10), "--json").records
    label_events = [event for event in events if event["event"] == "label"]
    assert [event["label"] for event in label_events] == ["part", "empty", None] * len(near_paths)
    assert all(event["frame"] % 40 <= 20 + 15 for event in label_events)
