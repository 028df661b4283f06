"""The DeepStream export, run on ONNX Runtime through a model of nvinfer that reads only the exported files."""

import configparser
import importlib.util

import cv2
import numpy as np
import onnx
import pytest
from export.tiny import generate_class_images

from edgefsl import Recognizer, Zone
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.export import agreement, deepstream
from export import tiny


class SimulatedNvinfer:
    """nvinfer's preprocessing, label file parser and default classifier parser."""

    def __init__(self, config_path):
        parser = configparser.ConfigParser(comment_prefixes=("#",))
        parser.read(config_path)
        self.config = parser["property"]
        assert (self.config["network-type"], self.config["process-mode"]) == ("1", "1")
        assert self.config["maintain-aspect-ratio"] == "0"
        self.engine = OnnxEngine((config_path.parent / self.config["onnx-file"]).read_bytes())
        label_text = (config_path.parent / self.config["labelfile-path"]).read_bytes().decode()
        self.labels = [line.split(";") for line in label_text.split("\n") if line]

    def preprocess_frame(self, bgr):
        _, height, width = map(int, self.config["infer-dims"].split(";"))
        interpolation = {1: cv2.INTER_LINEAR, 3: cv2.INTER_AREA}.get(self.config.getint("scaling-filter"))
        pixels = cv2.resize(bgr, (width, height), interpolation=interpolation or cv2.INTER_NEAREST)
        if self.config.getint("model-color-format", 0) == 0:
            pixels = pixels[..., ::-1]
        offsets = np.float32(self.config.get("offsets", "0;0;0").split(";"))
        tensor = np.float32(self.config["net-scale-factor"]) * (pixels - offsets)
        if self.config.getint("network-input-order", 0) == 0:
            tensor = tensor.transpose(2, 0, 1)
        return np.ascontiguousarray(tensor[None])

    def classify_frame(self, bgr):
        """Return a (label, confidence) pair for each output tensor that has a value above the threshold."""
        attributes = []
        for output_index, batch in enumerate(self.engine.run({"image": self.preprocess_frame(bgr)}).values()):
            assert batch.dtype == np.float32
            probabilities = batch[0].ravel()[: batch.shape[1]]
            if probabilities.max() > max(0, self.config.getfloat("classifier-threshold")):
                attributes.append((self.labels[output_index][probabilities.argmax()], probabilities.max()))
        return attributes


@pytest.fixture
def export(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "IMAGE_COUNT", 20)

    def run_export(*options):
        return cli("export", "--gallery", tmp_path / "gallery.db", "--deepstream", "--out", tmp_path / "ds", *options)

    return run_export


def enroll_classes(tmp_path, model, class_names, **options):
    with Recognizer.open(tmp_path / "gallery.db", model, engine="onnxruntime") as recognizer:
        for index, name in enumerate(class_names):
            recognizer.enroll(name, generate_class_images(index, 3), **options)


@pytest.mark.parametrize(("precision", "network_mode"), [("fp32", "0"), ("fp16", "2")])
def test_default_parser_reports_the_label_and_nothing_for_unknown(
    cli, export, tmp_path, synthetic_frames, precision, network_mode
):
    assert cli("export", "fast", "--out", tmp_path / "float").exit_code == 0
    expected_labels = {"gear": "M8\uff1b groß", "board": "#[board]=1", "mug": None, "table": None}
    with Recognizer.open(tmp_path / "gallery.db", tmp_path / "float", engine="onnxruntime") as recognizer:
        recognizer.enroll_many(
            {"M8; groß": synthetic_frames["gear"][::2], "#[board]=1": synthetic_frames["board"][::2]}
        )
        (record,) = export("--precision", precision, "--json").records
        nvinfer = SimulatedNvinfer(tmp_path / record["config"])
        assert nvinfer.config["network-mode"] == network_mode
        size = recognizer.model.input_size
        for name, label in expected_labels.items():
            frame = synthetic_frames[name][1]
            score = recognizer.match(cv2.resize(frame, (size, size), interpolation=cv2.INTER_AREA)).score
            assert nvinfer.classify_frame(frame) == ([(label, pytest.approx(score, abs=0.02))] if label else [])


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt_builds_the_exported_graph(cli, export, tmp_path, precision):
    enroll_classes(tmp_path, "fast", ["a", "b"])
    assert export("--precision", precision).exit_code == 0
    result = cli("build", tmp_path / "ds/recognizer.onnx", "--no-verify", "--out", tmp_path / "ds.engine")
    assert result.exit_code == 0, result.stderr
    assert b"class_scores" in (tmp_path / "ds.engine").read_bytes()


def test_a_single_class_keeps_the_class_axis_and_zones_are_reported(export, tmp_path, small_model):
    enroll_classes(tmp_path, small_model, ["a"], zone=Zone("left", 1, 2, 20, 24))
    assert "src-crop=1:2:20:24" in export().stdout
    (output,) = onnx.load(tmp_path / "ds/recognizer.onnx").graph.output
    assert [axis.dim_param or axis.dim_value for axis in output.type.tensor_type.shape.dim] == ["batch", 1]


def test_delimiters_in_class_names_do_not_shift_label_indices():
    assert deepstream.format_labels([";", "a\nb", "c"]) == "\uff1b;a\u240ab;c\n"


def test_colliding_labels_are_rejected(export, tmp_path, small_model):
    enroll_classes(tmp_path, small_model, ["a;b", "a\uff1bb"])
    assert "Rename one" in export().stderr and not (tmp_path / "ds").exists()


def test_a_graph_with_wrong_scores_is_not_written(export, tmp_path, small_model, monkeypatch):
    enroll_classes(tmp_path, small_model, ["a", "b"])
    swapped = deepstream._ONE_HOT_SCORES.replace("score_column, zero", "zero, score_column")
    monkeypatch.setattr(deepstream, "_ONE_HOT_SCORES", swapped)
    assert "Nothing was written" in export().stderr and not (tmp_path / "ds").exists()


@tiny.needs_torch
def test_an_int8_model_is_rejected(export, tmp_path):
    enroll_classes(tmp_path, tiny.get_model_directory("protonet", "int8"), ["a", "b"])
    assert "expects an fp32 or fp16 model" in export().stderr and not (tmp_path / "ds").exists()


def test_existing_files_and_conflicting_options_are_rejected(cli, export, tmp_path, small_model):
    enroll_classes(tmp_path, small_model, ["a", "b"])
    assert export("--cpu").exit_code == 2
    assert cli("export", "fast", "--deepstream", "--out", tmp_path / "ds").exit_code == 2
    (tmp_path / "ds").mkdir()
    (tmp_path / "ds/labels.txt").write_text("existing")
    assert export().exit_code == 1 and (tmp_path / "ds/labels.txt").read_text() == "existing"
