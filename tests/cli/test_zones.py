"""A stored zone belongs to its source, and applies to an image only when --zone names it."""

import numpy as np
import pytest
from media import write_images, write_video

from edgefsl.gallery.shots import decode_shot

LEFT_BOX, RIGHT_BOX = "0,0,400,300", "400,0,400,300"


@pytest.fixture
def frames(synthetic_frames):
    """800x300 frames, with the gear in the left half and the mug in the right half."""
    return [np.hstack(pair) for pair in zip(synthetic_frames["gear"], synthetic_frames["mug"], strict=True)]


@pytest.fixture
def video_paths(cli, frames, tmp_path):
    """Two videos, each with a zone called `bin`: around the gear in the first, and around the mug in the second."""
    paths = [write_video(tmp_path / name, frames, fps=5) for name in ("first.avi", "second.avi")]
    for name, path, box in zip(("gear", "mug"), paths, (LEFT_BOX, RIGHT_BOX), strict=True):
        assert cli("enroll", name, "--source", path, "--zone", f"bin={box}", "--shots", 5).exit_code == 0
    return paths


def recognize_zones(cli, *arguments):
    return {(record["zone"], record["label"]) for record in cli("recognize", *arguments, "--json").records}


def get_aspect_ratio(recognizer, name):
    shot = recognizer.gallery.list_shots(name)[0]
    height, width = decode_shot(recognizer.gallery.read_shot_image(shot.id)).shape[:2]
    return round(width / height, 1)


def test_a_zone_set_on_images_applies_only_when_named(cli, frames, tmp_path):
    image_paths = write_images(tmp_path / "images", frames)
    cli("enroll", "gear", *image_paths[::2], "--zone", f"left={LEFT_BOX}")
    cli("enroll", "mug", *image_paths[::2], "--zone", f"right={RIGHT_BOX}")
    for options in ([], ["--whole-frame"]):
        assert [zone for zone, _ in recognize_zones(cli, image_paths[1], *options)] == [None]
    expected = {("left", "gear"), ("right", "mug")}
    assert recognize_zones(cli, image_paths[1], "--zone", "left", "--zone", "right") == expected
    assert cli("gallery", "delete", "--zone", "right").exit_code == 0
    assert cli("recognize", image_paths[1], "--zone", "right").exit_code == 2


def test_each_source_uses_its_own_zone(cli, video_paths):
    for path, label in zip(video_paths, ("gear", "mug"), strict=True):
        assert recognize_zones(cli, path) == recognize_zones(cli, path, "--zone", "bin") == {("bin", label)}
    assert {zone for zone, _ in recognize_zones(cli, video_paths[0], "--whole-frame")} == {None}
    sources = "--source", f"a={video_paths[0]}", "--source", f"b={video_paths[1]}"
    for options in ([], ["--zone", "bin"]):
        events = cli("run", *sources, *options, "--json").records
        labels = {(event["camera"], event["zone"], event["label"]) for event in events if event.get("label")}
        assert labels == {("a", "bin", "gear"), ("b", "bin", "mug")}


def test_enroll_crops_only_the_source_of_a_zone(cli, video_paths, frames, recognizer, tmp_path):
    cli("enroll", "same source", "--source", video_paths[0], "--shots", 1)
    cli("enroll", "whole frame", "--source", video_paths[0], "--shots", 1, "--whole-frame")
    cli("enroll", "other source", "--source", write_video(tmp_path / "third.avi", frames), "--shots", 1)
    cli("enroll", "image", *write_images(tmp_path / "images", frames[:1]))
    assert get_aspect_ratio(recognizer, "same source") == 1.3
    assert [get_aspect_ratio(recognizer, name) for name in ("whole frame", "other source", "image")] == [2.7] * 3


def test_list_and_delete_distinguish_the_sources(cli, video_paths):
    def list_zones():
        return {line for line in cli("gallery", "list").stdout.splitlines() if line.startswith("zone: ")}

    first_zone, second_zone = f"bin={LEFT_BOX} ({video_paths[0]})", f"bin={RIGHT_BOX} ({video_paths[1]})"
    result = cli("gallery", "delete", "--zone", "bin")
    assert (result.exit_code, "--source" in result.stderr) == (1, True)
    assert cli("gallery", "delete", "--zone", "bin", "--camera", 0).exit_code == 1
    assert list_zones() == {f"zone: {first_zone}", f"zone: {second_zone}"}
    result = cli("gallery", "delete", "--zone", "bin", "--source", video_paths[1])
    assert result.stdout == f"Deleted the zone {second_zone}.\n"
    assert list_zones() == {f"zone: {first_zone}"}
