"""Engine verification, on engines that are wrong in one output at a time."""

import numpy as np
import onnx
import pytest
from engines.networks import SIZE, WIDTH, build_network, write_model
from onnx import TensorProto, helper

from edgefsl import Recognizer
from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.engines.verification import compare_graph_outputs, generate_synthetic_inputs, verify_engine
from edgefsl.errors import ModelError
from edgefsl.graph.fp16 import convert_to_fp16
from edgefsl.imaging.synthetic import generate_synthetic_images

CLASS_COUNT = 3
FLOAT_FAULTS = {
    "zero": np.zeros_like,
    "scaled": lambda values: values * 0.8,
    "offset": lambda values: values + 0.2,
    "nan": lambda values: values * np.nan,
    "rows swapped": lambda values: np.roll(values, 1, axis=0),
    "extra axis": lambda values: values[..., None],
}
INDEX_FAULTS = {
    "zero": np.zeros_like,
    "minus one": lambda values: np.full_like(values, -1),
    "next class": lambda values: (values + 1) % CLASS_COUNT,
    "out of range": lambda values: values + CLASS_COUNT,
    "rows swapped": lambda values: np.roll(values, 1, axis=0),
}


class FaultyEngine:
    def __init__(self, model, output_name, fault):
        self.engine, self.output_name, self.fault = OnnxEngine(model.SerializeToString()), output_name, fault

    def run(self, inputs):
        outputs = self.engine.run(inputs)
        return outputs | {self.output_name: self.fault(outputs[self.output_name])}


def verify_with_fault(model, output_name, fault):
    return verify_engine(FaultyEngine(model, output_name, fault), model.SerializeToString(), EngineLimits())


def freeze_gallery(cli, directory, shots_by_class, *options):
    with Recognizer.open(directory / "frozen.db", write_model(directory / "model"), engine="onnxruntime") as recognizer:
        recognizer.enroll_many(shots_by_class)
    assert (
        cli("export", "--gallery", directory / "frozen.db", "--out", directory / "frozen.onnx", *options).exit_code == 0
    )
    return onnx.load(directory / "frozen.onnx")


@pytest.fixture
def frozen_model(cli, tmp_path):
    """Its classes are probe images, so that the probes get labels as well as "unknown"."""
    images = generate_synthetic_images(CLASS_COUNT, SIZE)
    return freeze_gallery(cli, tmp_path, {f"class{index}": [image] for index, image in enumerate(images)})


@pytest.fixture
def feature_model():
    """Outputs of rank 1 to 4, and an integer one."""
    model = build_network(attending=True)
    model.graph.node.extend(
        [
            helper.make_node("ReduceMean", ["features"], ["rows"], axes=[3], keepdims=0),
            helper.make_node("ReduceMax", ["embedding"], ["peak"], axes=[1], keepdims=0),
            helper.make_node("ArgMax", ["embedding"], ["channel"], axis=1, keepdims=0),
        ]
    )
    shapes = {"features": ["batch", WIDTH, 7, 7], "rows": ["batch", WIDTH, 7], "peak": ["batch"]}
    model.graph.output.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, shape in shapes.items())
    model.graph.output.append(helper.make_tensor_value_info("channel", TensorProto.INT64, ["batch"]))
    return model


def test_a_correct_engine_passes(frozen_model, feature_model):
    assert verify_with_fault(frozen_model, "score", np.copy) < 1e-3
    assert verify_with_fault(feature_model, "features", np.copy) < 1e-3


def test_each_wrong_output_of_a_frozen_recognizer_is_rejected(frozen_model):
    faults_by_output = {"scores": FLOAT_FAULTS, "score": FLOAT_FAULTS, "nearest": INDEX_FAULTS, "label": INDEX_FAULTS}
    assert set(faults_by_output) == {output.name for output in frozen_model.graph.output}
    for output_name, faults in faults_by_output.items():
        for fault in faults.values():
            with pytest.raises(ModelError, match=f"output '{output_name}'"):
                verify_with_fault(frozen_model, output_name, fault)


@pytest.mark.parametrize("fault", FLOAT_FAULTS)
@pytest.mark.parametrize("output_name", ["peak", "embedding", "means_1", "rows", "features"])
def test_a_wrong_float_output_of_any_rank_is_rejected(feature_model, output_name, fault):
    with pytest.raises(ModelError, match=f"output '{output_name}'"):
        verify_with_fault(feature_model, output_name, FLOAT_FAULTS[fault])


def test_a_transposed_feature_map_and_a_wrong_integer_output_are_rejected(feature_model):
    with pytest.raises(ModelError, match="output 'features'"):
        verify_with_fault(feature_model, "features", lambda maps: maps.swapaxes(2, 3))
    with pytest.raises(ModelError, match="output 'channel'"):
        verify_with_fault(feature_model, "channel", lambda values: values + 1)


def test_a_wrong_score_is_rejected_when_every_probe_is_unknown(cli, tmp_path, recognizer, synthetic_frames):
    recognizer.enroll_many({name: synthetic_frames[name][::4] for name in ("gear", "board")})
    assert cli("export", "--gallery", recognizer.gallery.path, "--out", tmp_path / "frozen.onnx").exit_code == 0
    model = onnx.load(tmp_path / "frozen.onnx")
    assert (OnnxEngine(model.SerializeToString()).run(generate_synthetic_inputs(model, 12))["label"] == -1).all()
    for fault in ("zero", "scaled", "offset"):
        with pytest.raises(ModelError, match="output 'score'"):
            verify_with_fault(model, "score", FLOAT_FAULTS[fault])


def test_either_class_of_a_tie_passes(cli, tmp_path):
    image, other = generate_synthetic_images(2, SIZE)
    model = freeze_gallery(cli, tmp_path, {"a": [image], "b": [image], "c": [other]})
    expected = OnnxEngine(model.SerializeToString()).run(generate_synthetic_inputs(model, 12))
    assert (expected["nearest"] == 0).any()
    swapped = {name: np.where(expected[name] == 0, 1, expected[name]) for name in ("nearest", "label")}
    assert compare_graph_outputs(model, expected | swapped, expected) == 0


def test_fp16_rounding_passes(cli, tmp_path):
    shots_by_class = {
        f"class{index}": [image] for index, image in enumerate(generate_synthetic_images(CLASS_COUNT, SIZE))
    }
    fp32_model = freeze_gallery(cli, tmp_path, shots_by_class)
    fp16_model = convert_to_fp16(fp32_model)
    assert verify_engine(OnnxEngine(fp32_model.SerializeToString()), fp16_model.SerializeToString(), EngineLimits()) > 0
