"""Damage, timestamps and start times, on files that FFmpeg writes."""

import subprocess

import numpy as np
import pytest
from live.helpers import require_executable

from edgefsl import InputError, SourceError
from edgefsl.imaging.video_source import VideoSource

FRAME_COUNT = 60
H264 = "-c:v libx264 -preset veryfast -threads 1 -g 10 -movflags +faststart"
VARIABLE_RATE = "-vf setpts=if(lt(N\\,15)\\,N\\,N*5-60)/15/TB -vsync vfr"
VARIABLE_TIMES = [(index if index < 15 else index * 5 - 60) / 15 for index in range(FRAME_COUNT)]


def encode_video(path, options=H264):
    arguments = f"-v error -f lavfi -i testsrc2=s=320x240:r=15:d=4 {options}".split()
    subprocess.run([require_executable("ffmpeg"), *arguments, path], check=True)
    return path


def corrupt_file(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 4 : len(data) // 4 + 8192] = bytes(8192)
    path.write_bytes(data)
    return path


def read_video(path, **options):
    with VideoSource(path, **options) as source:
        frames = list(source)
    return frames, source.damaged_frame_count


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv", "avi"])
def test_damage_is_skipped_and_counted(tmp_path, caplog, suffix):
    path = encode_video(tmp_path / f"clip.{suffix}", "-c:v mjpeg" if suffix == "avi" else H264)
    frames, damaged_count = read_video(path)
    assert (len(frames), damaged_count, caplog.text) == (FRAME_COUNT, 0, "")
    frames, damaged_count = read_video(corrupt_file(path))
    assert 45 < len(frames) < FRAME_COUNT
    assert damaged_count == FRAME_COUNT - len(frames)
    assert f"skipped {damaged_count} damaged or missing frame" in caplog.text


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_truncated_file_reports_its_missing_frames(tmp_path, suffix):
    path = encode_video(tmp_path / f"clip.{suffix}", "-c:v mpeg4 -movflags +faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    frames, damaged_count = read_video(path)
    assert damaged_count == FRAME_COUNT - len(frames) > 0


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv"])
def test_damage_that_reaches_the_end_of_a_file_is_counted(tmp_path, suffix):
    path = encode_video(tmp_path / f"clip.{suffix}")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 3 // 4].ljust(len(data), b"\0"))
    frames, damaged_count = read_video(path)
    assert damaged_count == FRAME_COUNT - len(frames) > 0


@pytest.mark.parametrize("start_time", [0.3, 1.03, 2.5])
def test_frames_that_an_edit_list_hides_are_not_damage(tmp_path, start_time):
    path = encode_video(tmp_path / "clip.mp4", f"-f lavfi -i sine=d=6 {H264}")
    arguments = ["-v", "error", "-ss", str(start_time), "-i", path, "-c", "copy", tmp_path / "cut.mp4"]
    subprocess.run([require_executable("ffmpeg"), *arguments], check=True)
    frames, damaged_count = read_video(tmp_path / "cut.mp4")
    assert len(frames) < FRAME_COUNT
    assert damaged_count == 0


def test_longer_audio_and_dropped_avi_frames_are_not_damage(tmp_path, test_data):
    assert read_video(encode_video(tmp_path / "clip.mkv", f"-f lavfi -i sine=d=6 {H264}"))[1] == 0
    assert read_video(test_data / "video/tree.avi")[1] == 0


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_rate_file_is_timed_by_its_timestamps(tmp_path, suffix):
    frames, damaged_count = read_video(encode_video(tmp_path / f"clip.{suffix}", f"{VARIABLE_RATE} {H264}"))
    assert [frame.time for frame in frames] == pytest.approx(VARIABLE_TIMES, abs=0.003)
    assert damaged_count == 0


def test_timestamps_in_decoding_order_do_not_stretch_a_file(test_data):
    with VideoSource(test_data / "video/box.mp4") as source:
        times = np.array([frame.time for frame in source])
    assert (np.diff(times) > 0).all()
    np.testing.assert_allclose(times[5:], np.arange(5, len(times)) / source.fps, atol=0.002)
    with VideoSource(test_data / "video/box.mp4", start_time=8) as source:
        assert next(iter(source)).index == 240


def test_time_continues_across_concatenated_transport_streams(tmp_path):
    path = encode_video(tmp_path / "clip.ts")
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame in read_video(path)[0]] == pytest.approx(np.arange(2 * FRAME_COUNT) / 15)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.ts"])
@pytest.mark.parametrize("timing", [VARIABLE_RATE, "-vf setpts=N/4/TB -r 4"], ids=["variable", "constant"])
def test_a_start_time_gives_the_same_frames_as_reading_from_the_beginning(tmp_path, name, timing):
    path = encode_video(tmp_path / name, f"{timing} {H264}")
    all_frames = read_video(path)[0]
    for start_time in (0.5, 12.1):
        expected = [frame for frame in all_frames if frame.time >= start_time]
        frames, damaged_count = read_video(path, start_time=start_time)
        assert [frame.time for frame in frames] == pytest.approx([frame.time for frame in expected])
        assert np.array_equal(frames[0].image, expected[0].image)
        assert damaged_count == 0


def test_an_invalid_start_time_is_an_error(synthetic_clips):
    with pytest.raises(SourceError, match=r"start time is 60 s.*last frame.*2\.93 s"):
        read_video(synthetic_clips["gear"], start_time=60)
    with pytest.raises(InputError, match="got nan"):
        VideoSource(synthetic_clips["gear"], start_time=float("nan"))


@pytest.mark.parametrize("target", ["gear", "--background"])
def test_enroll_uses_only_the_frames_from_start(cli, synthetic_clips, target):
    assert cli("enroll", target, "--source", synthetic_clips["gear"], "--start", 2, "--seconds", 0.6).exit_code == 0
    origins = [line["origin"] for line in cli("gallery", "list", target, "--json").records]
    assert origins
    assert {int(origin.split()[-1]) for origin in origins} <= set(range(30, 40))


def test_recognize_and_run_report_damage_and_a_directory_includes_ts_files(cli, enrolled_recognizer, tmp_path):
    (tmp_path / "clips").mkdir()
    path = corrupt_file(encode_video(tmp_path / "clips/clip.ts"))
    result = cli("recognize", path.parent, "--json")
    damaged_count = FRAME_COUNT - len(result.records)
    assert f"skipped {damaged_count} damaged" in result.stderr
    events = {event["event"]: event for event in cli("run", "--source", path, "--json").records}
    assert events["damaged"]["total"] == events["stopped"]["damaged"] == damaged_count
