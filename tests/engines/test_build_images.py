"""`edgefsl build --images`, on the fake TensorRT."""

import shutil

import cv2
import numpy as np
import pytest

from edgefsl import Recognizer
from edgefsl.cli.app import main

NO_LABEL_MESSAGE = "No probe got a label"


@pytest.fixture(scope="module")
def exports(tmp_path_factory, synthetic_frames):
    """A directory with `frozen.onnx`, `deepstream/` and `images/`. Every synthetic probe is unknown to its gallery."""
    directory = tmp_path_factory.mktemp("exports")
    with Recognizer.open(directory / "gallery.db", "fast", engine="onnxruntime") as recognizer:
        recognizer.enroll_many({name: synthetic_frames[name][::4] for name in ("gear", "board")})
    for options in (["--out", directory / "frozen.onnx"], ["--out", directory / "deepstream", "--deepstream"]):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as system_exit:
            patch.setattr(
                "sys.argv", [*map(str, ["edgefsl", "export", "--gallery", directory / "gallery.db", *options])]
            )
            main()
        assert not system_exit.value.code
    for name in ("gear", "board"):
        (directory / "images" / name).mkdir(parents=True)
        cv2.imwrite(str(directory / "images" / name / "0.png"), synthetic_frames[name][4])
    return directory


def replace_labels_with_unknown(trt):
    trt.seen.distort_by_name["label"] = lambda labels: np.full_like(labels, -1)


@pytest.mark.parametrize("file_name", ["frozen.onnx", "deepstream/recognizer.onnx"])
def test_build_reports_whether_any_probe_got_a_label(trt, cli, exports, file_name):
    assert NO_LABEL_MESSAGE in cli("build", exports / file_name).stdout
    result = cli("build", exports / file_name, "--images", exports / "images")
    assert "2 of your images" in result.stdout and NO_LABEL_MESSAGE not in result.stdout
    (record,) = cli("build", exports / file_name, "--images", exports / "images", "--json").records
    assert (record["images"], record["labeled"], len(trt.seen.builds)) == (2, 2, 1)


def test_images_expose_a_constant_unknown_label_even_in_a_cached_engine(trt, cli, exports, tmp_path):
    replace_labels_with_unknown(trt)
    (record,) = cli("build", exports / "frozen.onnx", "--json").records
    assert (record["verified"], record["labeled"]) == (True, 0)

    result = cli("build", exports / "frozen.onnx", "--images", exports / "images", "--out", tmp_path / "copy.engine")
    assert result.exit_code == 1 and "'label'" in result.stderr
    assert not list(tmp_path.rglob("*.engine"))


def test_one_image_passes_despite_rounding_errors(trt, cli, exports, small_model):
    trt.seen.distort = lambda output: output * np.float32(1.001)
    (record,) = cli("build", small_model, "--images", exports / "images" / "gear", "--json").records
    assert (record["verified"], record["images"], record["labeled"]) == (True, 1, None)


def test_unusable_images_are_rejected_before_the_build(trt, cli, exports, small_model, tmp_path):
    (tmp_path / "empty").mkdir()
    corrupt_directory = shutil.copytree(exports / "images", tmp_path / "corrupt")
    (corrupt_directory / "text.jpg").write_text("not an image")
    for options, message in [
        ([tmp_path / "empty"], "found none"),
        ([tmp_path / "missing"], "found none"),
        ([corrupt_directory], "text.jpg"),
        ([exports / "images", "--no-verify"], "only one"),
    ]:
        result = cli("build", small_model, "--images", *options)
        assert result.exit_code == 1 and message in result.stderr
    assert not trt.seen.builds
