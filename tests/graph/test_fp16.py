import subprocess
import sys

import numpy as np
import onnx
import pytest
from engines.networks import build_inputs, build_network
from graph.random_networks import RandomNetwork, parse_model
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from edgefsl import ModelError
from edgefsl.engines.comparison import compare_outputs
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.graph.editing import replace_weights
from edgefsl.graph.fp16 import convert_to_fp16
from edgefsl.graph.inspection import get_precision, infer_value_infos
from edgefsl.graph.lint import find_tensorrt_incompatibilities
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.models.embedding_model import resolve_model


def get_output_types_by_operator(model):
    value_infos, types = infer_value_infos(model), {}
    for node in model.graph.node:
        types.setdefault(node.op_type, set()).add(value_infos[node.output[0]].type.tensor_type.elem_type)
    return types


def test_pretrained_model_convolves_in_fp16_and_normalizes_in_fp32():
    (_, fp32_graph, _), (_, fp16_graph, manifest) = resolve_model("fast"), resolve_model("fast", "tensorrt")
    assert manifest.precision == "fp16"
    fp16_model = convert_to_fp16(onnx.load_from_string(fp32_graph))
    types = get_output_types_by_operator(fp16_model)
    assert types["Conv"] == types["Relu"] == {TensorProto.FLOAT16}
    assert types["GlobalAveragePool"] == types["Pow"] == types["ReduceL2"] == types["Div"] == {TensorProto.FLOAT}
    kernel_types = {tensor.data_type for tensor in fp16_model.graph.initializer if len(tensor.dims) == 4}
    assert kernel_types == {TensorProto.FLOAT16}
    inputs = {"image": generate_synthetic_images(8, manifest.input_size)}
    expected = OnnxEngine(fp32_graph).run(inputs)
    for graph in (fp16_graph, fp16_model.SerializeToString()):
        assert 0 < compare_outputs(OnnxEngine(graph).run(inputs), expected, "fp16", "fast") < 0.03


def test_outputs_match_under_true_fp16_arithmetic():
    """ONNX Runtime's CPU kernels may widen to FP32. ONNX's reference evaluator rounds after every node."""
    model, inputs = build_network(attending=True), build_inputs(4, 3) | {"image": generate_synthetic_images(4, 32)}
    outputs = ReferenceEvaluator(convert_to_fp16(model)).run(None, inputs)
    actual = dict(zip(("embedding", "means_1"), outputs, strict=True))
    assert 0 < compare_outputs(actual, OnnxEngine(model.SerializeToString()).run(inputs), "fp16", "") < 0.01


@pytest.mark.parametrize("seed", range(8))
def test_random_feature_pyramid_passes_the_lint_and_matches_fp32(seed):
    network = RandomNetwork(seed)
    fp16_model, inputs = convert_to_fp16(network.model), {"image": network.generate_images(2)}
    assert get_precision(fp16_model) == "fp16" and not list(find_tensorrt_incompatibilities(fp16_model))
    actual = OnnxEngine(fp16_model.SerializeToString()).run(inputs)
    for name, expected in OnnxEngine(network.model.SerializeToString()).run(inputs).items():
        assert np.linalg.norm(actual[name] - expected) < 0.01 * np.linalg.norm(expected)


def test_fp32_nodes_read_neither_tensors_nor_shared_weights_through_fp16():
    model = parse_model(
        """squares (float[1, 2] image) => (float[1, 2] large, float[1, 2] small) {
            linear = MatMul(image, weight)
            shifted = Add(linear, epsilon)
            squares = Mul(shifted, shifted)
            large = Mul(squares, squares)
            small = Div(epsilon, squares)
        }""",
        weight=np.eye(2),
        epsilon=1e-12,
    )
    large, small = ReferenceEvaluator(convert_to_fp16(model)).run(None, {"image": np.full((1, 2), 1e3, np.float32)})
    np.testing.assert_allclose([large, small], np.full((2, 1, 2), [[[1e12]], [[1e-18]]]), rtol=1e-3)


def test_weights_can_be_replaced_by_name_after_conversion():
    fp32_graph, inputs = build_network().SerializeToString(), build_inputs(4)
    weights = {"second_weight": np.random.default_rng(1).normal(0, 0.15, (24, 16, 3, 3))}
    fp16_graph = convert_to_fp16(build_network()).SerializeToString()
    actual, expected = (OnnxEngine(replace_weights(graph, weights)).run(inputs) for graph in (fp16_graph, fp32_graph))
    np.testing.assert_allclose(actual["embedding"], expected["embedding"], atol=0.01)


def test_layer_with_weights_beyond_fp16_range_stays_in_fp32():
    graph = replace_weights(build_network().SerializeToString(), {"second_weight": np.full((24, 16, 3, 3), 1e5)})
    fp16_model = convert_to_fp16(onnx.load_from_string(graph))
    assert get_precision(fp16_model) == "fp16"
    assert get_output_types_by_operator(fp16_model)["Conv"] == {TensorProto.FLOAT, TensorProto.FLOAT16}
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in fp16_model.graph.initializer}
    assert (weights["second_weight"] == 1e5).all()


def test_graph_without_weighted_layers_is_rejected():
    with pytest.raises(ModelError, match="expected a convolution or linear layer"):
        convert_to_fp16(parse_model("relu (float[1, 2] image) => (float[1, 2] output) { output = Relu(image) }"))


def test_fp16_export_and_freezing_do_not_import_torch(tmp_path, small_model):
    script = f"""
import sys
from pathlib import Path
import edgefsl.quantization.calibration, edgefsl.export.freeze
from edgefsl.export.model_directory import export_model_directory
from edgefsl.export.profile import Profile
export_model_directory({str(small_model)!r}, Path({str(tmp_path / "fp16")!r}), Profile(precision="fp16"))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert resolve_model(tmp_path / "fp16")[2].precision == "fp16"
