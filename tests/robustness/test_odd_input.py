import subprocess

import cv2
import pytest
from live.helpers import require_executable
from media import read_frames, write_video

from edgefsl.imaging.video_source import VideoSource


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", *arguments], check=True)


@pytest.mark.parametrize(
    ("degrees", "filters"), [(90, "transpose=clock"), (180, "hflip,vflip"), (270, "transpose=cclock")]
)
def test_a_video_is_rotated_according_to_its_metadata(synthetic_clips, tmp_path, degrees, filters):
    require_executable("ffmpeg")
    run_ffmpeg(
        "-i",
        synthetic_clips["gear"],
        "-frames:v",
        "3",
        "-vf",
        filters,
        "-c:v",
        "mpeg4",
        "-q:v",
        "2",
        tmp_path / "raw.mp4",
    )
    run_ffmpeg("-i", tmp_path / "raw.mp4", "-c", "copy", "-metadata:s:v", f"rotate={degrees}", tmp_path / "phone.mp4")
    with VideoSource(tmp_path / "phone.mp4") as source:
        first_frame = next(iter(source)).image
    assert cv2.absdiff(first_frame, read_frames(synthetic_clips["gear"])[0]).mean() < 4


def test_a_source_that_changes_resolution_is_recognized_throughout(
    cli, enrolled_recognizer, synthetic_frames, tmp_path
):
    frames = [
        cv2.resize(synthetic_frames["gear"][1], size)
        for size in [(400, 300)] * 5 + [(1280, 960)] * 5 + [(320, 240)] * 5
    ]
    (tmp_path / "camera.mjpeg").write_bytes(b"".join(cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames))
    assert [line["label"] for line in cli("recognize", tmp_path / "camera.mjpeg", "--json").records] == ["gear"] * 15


def test_names_that_differ_only_in_form_or_spaces_are_one_class(cli, synthetic_frames, tmp_path):
    video = write_video(tmp_path / "gear.avi", synthetic_frames["gear"])
    for name in ("Caf\u00e9", " Cafe\u0301 "):
        cli("enroll", name, video, "--shots", 2)
    assert cli("gallery", "list", "--json").records == [{"name": "Caf\u00e9", "shots": 4}]
    assert cli("gallery", "delete", "Cafe\u0301").exit_code == 0
