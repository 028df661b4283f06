"""`--save` and `--log`: timestamps, a full disk and SIGKILL."""

import json
import random
import shutil
import subprocess

import cv2
import numpy as np
import pytest
from live.helpers import require_executable, wait_until
from media import read_frames, write_images

from edgefsl import EdgeFSLError, Match
from edgefsl.imaging.video_source import VideoSource
from edgefsl.imaging.video_writer import VideoWriter
from edgefsl.recognizer.annotation_writer import annotate_image


@pytest.fixture
def mount_disk(tmp_path, stack):
    def mount_tmpfs(byte_count):
        (directory := tmp_path / "disk").mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={byte_count}", "none", directory]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        stack.callback(subprocess.run, ["umount", "--lazy", directory], check=True)
        return directory

    return mount_tmpfs


def read_frame_times(path):
    with VideoSource(path) as source:
        return [frame.time for frame in source]


def assert_decodes_without_errors(path):
    command = [require_executable("ffmpeg"), "-v", "error", "-i", path, "-vsync", "passthrough", "-f", "null", "-"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def assert_reports_full_disk(result):
    assert result.exit_code == 1
    assert "cannot write" in result.stderr
    assert "No space left" in " ".join(result.stderr.split())


@pytest.mark.parametrize(("seed", "size"), [(0, (320, 240)), (1, (161, 91)), (2, (1, 1)), (3, (9000, 16))])
def test_frames_keep_their_content_and_timestamps(tmp_path, seed, size):
    rng, writer = random.Random(seed), VideoWriter(path := tmp_path / "out.mp4", size, 29.97)
    times = np.cumsum([rng.choice([0.02, 1 / 30, 0.5, 7]) for _ in range(30)])
    for index, time in enumerate(times):
        writer.write_frame(np.full((size[1], size[0], 3), 8 * index, np.uint8), 1000 + time)
    writer.close()
    assert read_frame_times(path) == pytest.approx(times - times[0], abs=0.002)
    assert [frame.mean() for frame in read_frames(path)] == pytest.approx(range(0, 240, 8), abs=4)


def test_an_existing_file_is_not_replaced(tmp_path):
    (path := tmp_path / "out.mp4").write_text("data")
    with pytest.raises(EdgeFSLError, match="File exists"):
        VideoWriter(path, (64, 48), 30)
    assert path.read_text() == "data"


@pytest.mark.parametrize("command", [["run", "--source"], ["recognize"]], ids=["run", "recognize"])
def test_a_variable_rate_video_keeps_its_timestamps(cli, enrolled_recognizer, synthetic_frames, tmp_path, command):
    times, images = [0, 0.04, 0.08, 0.12, 2, 2.5, 2.54, 6, 6.04], synthetic_frames["gear"]
    writer = VideoWriter(source := tmp_path / "camera.mp4", images[0].shape[1::-1], 25)
    for image, time in zip(images, times, strict=True):
        writer.write_frame(image, time)
    writer.close()
    assert cli(*command, source, "--save", tmp_path / "out").exit_code == 0
    assert read_frame_times(tmp_path / "out" / "camera.annotated.mp4") == pytest.approx(times, abs=0.002)


@pytest.mark.parametrize("command", [["run", "--source"], ["recognize"]], ids=["run", "recognize"])
def test_a_full_disk_is_an_error_and_the_video_plays(cli, enrolled_recognizer, synthetic_clips, mount_disk, command):
    directory = mount_disk(40_000)
    assert_reports_full_disk(cli(*command, synthetic_clips["gear"], "--save", directory))
    (path,) = directory.iterdir()
    assert 0 < len(read_frames(path)) < len(read_frames(synthetic_clips["gear"]))
    assert_decodes_without_errors(path)
    (directory / "filler").write_bytes(bytes(shutil.disk_usage(directory).free))
    assert_reports_full_disk(cli(*command, synthetic_clips["gear"], "--save", directory))
    assert list(directory.glob("*.mp4")) == [path]


def test_a_full_disk_leaves_only_complete_images(cli, enrolled_recognizer, synthetic_frames, mount_disk, tmp_path):
    paths, directory = write_images(tmp_path / "images", synthetic_frames["gear"]), mount_disk(60_000)
    assert_reports_full_disk(cli("recognize", *paths, "--save", directory))
    assert 0 < len(copies := list(directory.iterdir())) < len(paths)
    assert all(path.read_bytes().endswith(b"\xff\xd9") for path in copies)


def test_a_full_disk_leaves_only_complete_log_lines(cli, enrolled_recognizer, synthetic_clips, mount_disk):
    path = mount_disk(4096) / "events.jsonl"
    path.write_text(json.dumps({"padding": "x" * 3800}) + "\n")
    result = cli("run", "--source", synthetic_clips["gear"], "--log", path, "--json")
    assert_reports_full_disk(result)
    assert result.records[-1]["event"] == "stopped"
    assert [json.loads(line) for line in path.read_text().splitlines()][1] == result.records[0]


def test_the_video_plays_after_sigkill(enrolled_recognizer, launch_process, camera, synthetic_frames, tmp_path):
    camera.set_frames(*synthetic_frames["gear"])
    process, path = launch_process("run", "--source", camera.url, "--save", tmp_path), tmp_path / "camera.annotated.mp4"
    wait_until(lambda: path.exists() and path.read_bytes().count(b"moof") > 10)
    process.stop(kill=True)
    assert len(read_frames(path)) >= 10


def test_a_caption_distinguishes_a_class_named_unknown_by_its_text():
    def draw_text_mask(label):
        image = annotate_image(np.zeros((480, 640, 3), np.uint8), [(None, Match(label, "unknown", 0.9, 0.85))])
        return cv2.inRange(image, (255, 255, 255), (255, 255, 255))

    assert not np.array_equal(draw_text_mask("unknown"), draw_text_mask(None))
