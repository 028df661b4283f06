import io
import re
import subprocess
import sys

import cv2
import numpy as np
import pytest
from media import read_frames, write_images, write_video
from PIL import Image


def test_the_demo_labels_only_the_enrolled_objects(cli, tmp_path):
    demo = cli("demo")
    assert demo.exit_code == 0
    for expected_text in ("synthetic", "gear in 30 of 30", "circuit board in 30 of 30", "enroll mug --camera 0"):
        assert expected_text in demo.stdout
    assert demo.stdout.count("unknown in 30 of 30") == 2
    expected_counts = [("5", "5", "gear"), ("3", "3", "circuit"), ("2", "2", "unknown")]
    assert re.findall(r"(\d+) +(\d+) as (\w+)", demo.stdout) == expected_counts
    assert re.findall(r"Verdict: (\w+)", demo.stdout) == ["unverified", "good"]  # a lone class cannot be verified
    assert not (tmp_path / "gallery.db").exists()


@pytest.mark.parametrize(
    ("command", "blocked_modules"),
    [
        ("", "cv2 numpy onnxruntime torch"),
        ("doctor", "cv2 onnxruntime torch"),
        ("enroll", "cv2 torch"),
        ("train", "torch"),
    ],
)
def test_help_works_without_large_libraries(command, blocked_modules):
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules.split()})); import edgefsl.__main__"
    result = subprocess.run([sys.executable, "-c", script, *command.split(), "--help"], capture_output=True, text=True)
    assert (result.returncode, "Usage" in result.stdout) == (0, True), result.stderr


def test_enroll_from_directories_then_recognize(cli, synthetic_frames, tmp_path):
    names = {"gear": "[red]Zahnrad ä", "board": "基板 :mug:"}
    for key, name in names.items():
        write_images(tmp_path / "parts" / name, synthetic_frames[key][::2])
    (tmp_path / "parts/.DS_Store").write_bytes(b"\0")
    assert cli("enroll", "--folder", tmp_path / "parts").stdout.count("5 shots added") == 2
    assert (
        cli("enroll", "--background", *write_images(tmp_path / "empty", synthetic_frames["table"][:2])).exit_code == 0
    )
    assert cli("gallery", "list", "--json").records == [{"name": name, "shots": 5} for name in names.values()]
    image_paths = write_images(tmp_path / "new", [frames[1] for frames in synthetic_frames.values()])
    records = cli("recognize", tmp_path / "new", "--json").records
    assert [(record["source"], record["label"]) for record in records] == list(
        zip(map(str, image_paths), [*names.values(), None, None], strict=True)
    )
    for table in (cli("recognize", tmp_path / "new"), cli("gallery", "list"), cli("gallery", "check")):
        assert all(name in table.stdout for name in names.values())


def test_enroll_from_a_video_asks_for_the_name(cli, synthetic_clips, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("gear\n"))
    (report,) = cli("enroll", "--source", synthetic_clips["gear"], "--shots", 7, "--json").records
    assert (report["name"], report["shots"], report["verdict"]) == ("gear", 7, "unverified")
    records = cli("recognize", synthetic_clips["gear"], "--json").records
    assert [(record["frame"], record["label"]) for record in records] == [(frame, "gear") for frame in range(45)]
    assert cli("enroll", "--source", synthetic_clips["gear"]).exit_code == 2


def test_corrupt_files_are_reported_and_the_rest_are_recognized(cli, enrolled_recognizer, synthetic_frames, tmp_path):
    image_paths = write_images(tmp_path / "new", synthetic_frames["gear"][:3])
    image_paths[1].write_bytes(image_paths[1].read_bytes()[:3000])
    (tmp_path / "new/clip.mp4").write_text("not a video")
    result = cli("recognize", tmp_path / "new", tmp_path / "missing.jpg", "--json")
    assert (result.exit_code, [record["label"] for record in result.records]) == (1, ["gear", "gear"])
    assert all(name in result.stderr for name in ("1.jpg", "clip.mp4", "missing.jpg"))
    enroll_result = cli("enroll", "cog", tmp_path / "new")
    assert (enroll_result.exit_code, "1.jpg" in enroll_result.stderr, "cog" in enrolled_recognizer.classes()) == (
        1,
        True,
        False,
    )


def test_annotated_copies_overwrite_no_file(cli, enrolled_recognizer, synthetic_frames, synthetic_clips, tmp_path):
    image_paths = [write_images(tmp_path / directory, synthetic_frames["gear"][:1])[0] for directory in "ab"]
    original_bytes = image_paths[0].read_bytes()
    assert cli("recognize", *image_paths, synthetic_clips["mug"], "--save", tmp_path / "a").exit_code == 0
    names = ["0-2.annotated.jpg", "0.annotated.jpg", "0.jpg", "mug.annotated.mp4"]
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == names
    assert image_paths[0].read_bytes() == original_bytes
    assert np.allclose(cv2.imread(str(tmp_path / "a/0.annotated.jpg"))[3, 2], (70, 140, 30), atol=25)
    assert len(read_frames(tmp_path / "a/mug.annotated.mp4")) == 45


def test_gallery_rename_delete_export_import_and_check(cli, enrolled_recognizer, tmp_path):
    assert cli("gallery", "rename", "gear", "cog").exit_code == 0
    shot_id = cli("gallery", "list", "cog", "--json").records[0]["shot"]
    assert cli("gallery", "delete", "--shot", shot_id).exit_code == 0
    assert cli("gallery", "export", tmp_path / "out.zip").exit_code == 0
    assert cli("gallery", "delete", "board").exit_code == 0
    assert enrolled_recognizer.classes() == {"cog": 4}
    assert cli("gallery", "import", tmp_path / "out.zip").stdout == "Added 5 shots.\n"
    assert [record["name"] for record in cli("gallery", "check", "--json").records] == ["board", "cog"]
    assert Image.open(tmp_path / "gallery-check.png").format == "PNG"


def test_an_empty_gallery_error_names_the_enroll_command(cli, tmp_path):
    for _ in ("no file yet", "a file without classes"):
        result = cli("recognize", "a.jpg")
        assert (result.exit_code, result.stdout, "edgefsl enroll" in result.stderr) == (1, "", True)
        assert cli("gallery", "list", "--json").records == []
        assert "camera 97 did not open" in cli("enroll", "--camera", 97).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "enroll mug",
        "enroll mug a.jpg --camera 0",
        "enroll mug --folder parts",
        "enroll mug a.jpg --zone nonsense",
        "enroll mug a.jpg --matcher best",
        "recognize a.jpg --tolerance 15",
        "gallery delete",
        "gallery delete mug --camera 0",
        "gallery delete --zone left --camera 0 --source a.mp4",
        "gallery set --tolerance 0.6",
        "gallery set --matcher best",
        "run --camera 97 --engine best",
        "gallery delete mug --background",
    ],
)
def test_a_usage_error_exits_with_2(cli, arguments):
    assert cli(*arguments.split()).exit_code == 2


def test_an_import_reports_shots_that_the_gallery_has_under_another_name(cli, enrolled_recognizer, tmp_path):
    cli("gallery", "export", tmp_path / "export.zip")
    cli("gallery", "rename", "gear", "cog")
    result = cli("gallery", "import", tmp_path / "export.zip")
    (line,) = [line for line in (result.stdout + result.stderr).splitlines() if "'gear'" in line]
    assert (result.exit_code, "5 shots" in line, "'cog'" in line) == (0, True, True)
    assert enrolled_recognizer.classes() == {"board": 5, "cog": 5}


@pytest.mark.parametrize(("command", "is_video"), [("recognize", False), ("recognize", True), ("run --source", True)])
def test_a_failed_save_exits_with_1(enrolled_recognizer, tmp_path, command, is_video):
    """A 200 kB limit on the size of a file simulates a full disk. Noise does not compress below it."""
    frames = list(np.random.default_rng(0).integers(0, 256, (8, 720, 1280, 3), np.uint8))
    path = write_video(tmp_path / "noise.avi", frames) if is_video else write_images(tmp_path, frames[:1])[0]
    arguments = [sys.executable, "-m", "edgefsl", *command.split(), path, "--save", tmp_path / "copies"]
    result = subprocess.run(["bash", "-c", 'ulimit -f 200; exec "$@"', "-", *arguments], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    assert f"{tmp_path}/copies/" in result.stderr.partition("error: ")[2]


@pytest.mark.parametrize("command", [["recognize"], ["enroll", "gear"], ["enroll", "--background"]])
def test_a_url_given_as_a_path_is_a_usage_error_that_omits_its_credentials(cli, command):
    result = cli(*command, "http://admin:hunter2@127.0.0.1/hunter3/image.jpg")
    assert result.exit_code == 2
    assert "--source" in result.stderr
    assert "hunter" not in result.stdout + result.stderr
