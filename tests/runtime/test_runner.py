"""The C++ runner, compared with `edgefsl recognize --json`. ctest runs this file and sets EDGEFSL_RUNNER."""

import json
import os
import shutil
import subprocess

import cv2
import onnx
import pytest
from engines.networks import build_network
from imaging.noisy_images import write_noisy_image
from PIL import ExifTags, Image

from edgefsl.export import agreement
from edgefsl.imaging.geometry import Zone
from edgefsl.imaging.source_spec import get_source_id

RUNNER = os.environ.get("EDGEFSL_RUNNER")
pytestmark = pytest.mark.skipif(not RUNNER, reason="needs the C++ runner: build it with cmake, and run ctest")

PIPELINE = "videotestsrc num-buffers=4 ! video/x-raw,width=320,height=240"


def run_runner(*arguments):
    process = subprocess.run([RUNNER, *map(str, arguments)], capture_output=True, text=True, timeout=120, check=False)
    process.records = [json.loads(line) for line in process.stdout.splitlines()]
    return process


@pytest.fixture
def freeze_gallery(cli, enrolled_recognizer, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "IMAGE_COUNT", 20)

    def run_export(*options):
        result = cli(
            "export", "--gallery", enrolled_recognizer.gallery.path, "--out", tmp_path / "frozen.onnx", *options
        )
        assert result.exit_code == 0, result.stderr
        return tmp_path / "frozen.onnx"

    return run_export


@pytest.fixture
def fp32_options(cli, tmp_path):
    """The options with which `recognize` runs the same network as a default frozen file."""
    assert cli("export", "fast", "--out", tmp_path / "float").exit_code == 0
    return "--model", tmp_path / "float"


@pytest.fixture
def image_paths(tmp_path, synthetic_frames):
    paths = []
    for name, frames in synthetic_frames.items():
        for size, suffix in ((None, "png"), ((431, 1001), "png"), ((300, 200), "jpg")):
            paths.append(tmp_path / f'{name} "{len(paths)}" é.{suffix}')
            cv2.imwrite(str(paths[-1]), cv2.resize(frames[1], size) if size else frames[1])
    return paths


def assert_same_records(actual_records, expected_records, tolerance):
    assert len(actual_records) == len(expected_records) > 0
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert list(actual) == list(expected)
        assert actual["score"] == pytest.approx(expected["score"], abs=tolerance)
        if abs(expected["score"] - expected["threshold"]) > tolerance:
            # With a score near 0, all classes are about equally distant.
            ignored = {"score": 0} | ({"nearest": None} if expected["score"] < 0.05 else {})
            assert actual | ignored == expected | ignored


def replace_zones(path, zones):
    """Replace the zones in the frozen file's metadata with `zones`: (name, x, extra keys), on a 640x480 frame."""
    model = onnx.load(path)
    (entry,) = (entry for entry in model.metadata_props if entry.key == "zones")
    box = {"y": 0, "width": 200, "height": 200, "frame": [640, 480]}
    entry.value = json.dumps([{"name": name, "x": x, **box, **extra_keys} for name, x, extra_keys in zones])
    onnx.save(model, path)


def get_zone_names(process):
    assert process.returncode == 0, process.stderr
    return {record["zone"] for record in process.records}


def test_image_records_match_python(cli, freeze_gallery, image_paths, enrolled_recognizer, fp32_options):
    enrolled_recognizer.rename("gear", 'Zahnrad "groß"')
    enrolled_recognizer.rename("board", "unknown")
    path = freeze_gallery()
    expected = cli("recognize", *image_paths, "--json", *fp32_options).records
    assert {record["label"] for record in expected} == {'Zahnrad "groß"', "unknown", None}
    assert_same_records(run_runner(path, *image_paths).records, expected, 0.01)


@pytest.mark.parametrize("zone_options", [[], ["--zone", "middle"]], ids=["whole", "zone"])
def test_int8_scores_match_python_at_every_resolution(
    cli, freeze_gallery, synthetic_frames, enrolled_recognizer, tmp_path, zone_options
):
    paths = [
        write_noisy_image(tmp_path / f"{name}-{size[0]}{suffix}", synthetic_frames[name][1], size)
        for name, size, suffix in [
            ("board", (1001, 431), ".png"),
            ("gear", (4032, 3024), ".jpg"),
            ("gear", (150, 113), ".jpg"),
            ("mug", (640, 480), ".jpg"),
            ("mug", (2049, 1537), ".png"),
            ("mug", (4032, 3024), ".jpg"),
            ("board", (8064, 6048), ".jpg"),
        ]
    ]
    enrolled_recognizer.enroll("gear", paths[1], zone=Zone("middle", 301, 203, 3333, 2501))
    arguments = [*paths[1:], *zone_options] if zone_options else paths  # the first has another aspect ratio
    expected = cli("recognize", *arguments, "--json").records
    assert {record["zone"] for record in expected} == {"middle" if zone_options else None}
    assert_same_records(run_runner(freeze_gallery("--cpu"), *arguments).records, expected, 0.001)


def test_exif_orientation_and_transparency_match_python(cli, freeze_gallery, synthetic_frames, tmp_path):
    image, exif = Image.fromarray(synthetic_frames["gear"][1][..., ::-1]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    paths = [tmp_path / "rotated.jpg", tmp_path / "transparent.png"]
    image.save(paths[0], exif=exif)
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(paths[1])
    expected = cli("recognize", *paths, "--json").records
    assert_same_records(run_runner(freeze_gallery("--cpu"), *paths).records, expected, 0.001)


def test_a_deepstream_model_is_rejected(freeze_gallery):
    process = run_runner(freeze_gallery("--deepstream") / "recognizer.onnx", "image.jpg")
    assert process.returncode == 1 and "without --deepstream" in process.stderr


def test_a_zone_applies_to_its_own_video_and_to_others_only_by_name(
    cli, freeze_gallery, synthetic_clips, synthetic_frames, enrolled_recognizer, fp32_options, tmp_path
):
    height, width = synthetic_frames["mug"][0].shape[:2]
    clip, zone = synthetic_clips["mug"], Zone("middle", 20, 10, width - 50, height - 30)
    other_clip = shutil.copy(clip, tmp_path)
    enrolled_recognizer.enroll("mug", synthetic_frames["mug"][::2], zone=zone, source_id=get_source_id(clip))
    path = freeze_gallery()
    for arguments, zone_name in [
        ([clip], "middle"),
        ([clip, "--whole-frame"], None),
        ([other_clip], None),
        ([other_clip, "--zone", "middle"], "middle"),
        ([other_clip, "--zone", f"inner=10,10,{width - 20},{height - 20}"], "inner"),
    ]:
        expected = cli("recognize", *arguments, "--json", *fp32_options).records
        assert {record["zone"] for record in expected} == {zone_name}
        # The runner and Python decode with different builds of FFmpeg.
        assert_same_records(run_runner(path, *arguments).records, expected, 0.05)


def test_a_format_1_zone_applies_to_live_sources_and_to_images_only_by_name(freeze_gallery, synthetic_frames, tmp_path):
    path, image_path = freeze_gallery("--cpu"), tmp_path / "image.png"
    cv2.imwrite(str(image_path), cv2.resize(synthetic_frames["mug"][0], (640, 480)))
    replace_zones(path, [("old", 0, {}), ("still", 0, {"source": None}), ("usb", 0, {"source": "camera 7"})])
    assert get_zone_names(run_runner(path, PIPELINE)) == {"old"}
    assert get_zone_names(run_runner(path, image_path)) == {None}
    assert get_zone_names(run_runner(path, image_path, "--zone", "old", "--zone", "usb")) == {"old", "usb"}


def test_an_ambiguous_or_invalid_zone_is_an_error(freeze_gallery, image_paths):
    path = freeze_gallery("--cpu")
    replace_zones(path, [("left", 0, {"source": get_source_id(PIPELINE)}), ("left", 10, {"source": "camera 7"})])
    for options, message in [
        ([], "Pass --zone NAME, or --whole-frame"),
        (["--zone", "left"], "several sources"),
        (["--zone", "right"], "no zone named 'right'"),
        (["--zone", "right=300,0,21,10"], "inside the 320x240 frame"),
    ]:
        process = run_runner(path, PIPELINE, *options)
        assert (process.returncode, process.stdout) == (1, "") and message in process.stderr
    replace_zones(path, [("left", 0, {"source": None})])
    assert "another aspect ratio" in run_runner(path, image_paths[1], "--zone", "left").stderr


def test_a_gstreamer_pipeline_is_read_to_its_end(freeze_gallery):
    path = freeze_gallery()
    process = run_runner(path, "videotestsrc num-buffers=4")
    assert process.returncode == 1 and "no such file" in process.stderr
    process = run_runner(path, PIPELINE)
    assert process.returncode == 0
    assert [(record["frame"], record["label"]) for record in process.records] == [(index, None) for index in range(4)]


def test_a_missing_tensorrt_provider_fails_with_build_instructions(freeze_gallery, image_paths):
    path = freeze_gallery()
    if "Engine: TensorRT" in run_runner(path, image_paths[0]).stderr:
        pytest.skip("this ONNX Runtime has the TensorRT provider")
    process = run_runner(path, image_paths[0], "--engine", "tensorrt")
    assert (process.returncode, process.stdout) == (1, "") and "--use_tensorrt" in process.stderr


def test_an_unreadable_source_is_reported_and_the_others_are_processed(freeze_gallery, image_paths, tmp_path):
    (tmp_path / "corrupt.jpg").write_text("not an image")
    process = run_runner(freeze_gallery(), tmp_path / "corrupt.jpg", tmp_path / "missing.png", tmp_path, image_paths[0])
    assert (process.returncode, len(process.records), process.stderr.count("error: ")) == (1, 1, 3)


def test_an_invalid_file_and_invalid_arguments_are_rejected(tmp_path):
    onnx.save(build_network(), tmp_path / "plain.onnx")
    (tmp_path / "text.onnx").write_text("text")
    for name, message in (("plain", "not a frozen recognizer"), ("text", "damaged"), ("missing", "not a file")):
        process = run_runner(tmp_path / f"{name}.onnx", "image.jpg")
        assert process.returncode == 1 and message in process.stderr
    assert run_runner().returncode == 2
    for options in (["--engine"], ["--fast"], ["--zone"], ["--zone", "left", "--whole-frame"]):
        assert run_runner("a", "b", *options).returncode == 2
