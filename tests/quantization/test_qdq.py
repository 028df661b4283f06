"""Range calibration, Q/DQ insertion and sensitivity analysis."""

import numpy as np
import onnx
import pytest
from engines.networks import build_network
from graph.random_networks import RandomNetwork, parse_model

from edgefsl import ModelError
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.graph.editing import replace_weights
from edgefsl.graph.lint import find_tensorrt_incompatibilities
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.progress import track_silently
from edgefsl.quantization.qdq import insert_qdq_nodes
from edgefsl.quantization.ranges import measure_ranges
from edgefsl.quantization.sensitivity import compute_drift, compute_embeddings, select_robust_layers

BATCHES = [{"image": images} for images in np.split(generate_synthetic_images(16, 32), 2)]


def measure_input_range(value_batches, method):
    text = "linear (float[batch, 1] image) => (float[batch, 1] output) { output = MatMul(image, weight) }"
    batches = [{"image": np.array(values, np.float32).reshape(-1, 1)} for values in value_batches]
    return measure_ranges(parse_model(text, weight=[[1]]), batches, method, 99.99)["output"]


def replace_second_weight(model, weight):
    return onnx.load_from_string(replace_weights(model.SerializeToString(), {"second_weight": weight}))


@pytest.mark.parametrize("sign", [1, -1])
def test_percentile_and_entropy_clip_an_outlier_and_min_max_does_not(sign):
    values = np.abs(np.random.default_rng(0).normal(size=1_000_000))
    batches = [sign * 1e-6 * values[:10], sign * values, [sign * 40]]
    assert measure_input_range(batches, "min-max") == 40
    assert measure_input_range(batches, "percentile") == pytest.approx(np.percentile(values, 99.99), abs=0.05)
    assert 3 < measure_input_range(batches, "entropy") < 8


@pytest.mark.parametrize("method", ["min-max", "percentile", "entropy"])
def test_all_zero_input_has_a_positive_range_and_non_finite_input_is_rejected(method, capsys):
    assert 0 < measure_input_range([np.zeros(100)], method) < 1e-6
    assert not capsys.readouterr().out
    with pytest.raises(ModelError, match="expected finite values in the tensor 'image'"):
        measure_input_range([[1, np.inf]], method)


def test_range_covers_the_layer_input_over_all_batches():
    dark, bright = ({"image": np.full((1, 32, 32, 3), value, np.uint8)} for value in (100, 228))
    assert measure_ranges(build_network(), [dark], "min-max", 100)["first"] == 28
    assert measure_ranges(build_network(), [bright, dark], "min-max", 100)["first"] == 100


def test_per_channel_scales_keep_small_channels_accurate():
    weight = onnx.numpy_helper.to_array(build_network().graph.initializer[2])
    fp32_model = replace_second_weight(build_network(), weight * np.logspace(-4, 0, 24)[:, None, None, None])
    int8_model = insert_qdq_nodes(fp32_model, measure_ranges(fp32_model, BATCHES, "min-max", 100))
    actual, expected = compute_embeddings(int8_model, BATCHES), compute_embeddings(fp32_model, BATCHES)
    assert 0 < np.median(np.abs(actual - expected).mean(axis=0)[:8] / np.abs(expected).mean(axis=0)[:8]) < 0.05


def test_weights_can_be_replaced_by_name_after_quantization():
    weight = onnx.numpy_helper.to_array(build_network().graph.initializer[2])
    int8_model = insert_qdq_nodes(build_network(), measure_ranges(build_network(), BATCHES, "min-max", 100))
    actual = compute_embeddings(replace_second_weight(int8_model, -weight), BATCHES)
    expected = compute_embeddings(replace_second_weight(build_network(), -weight), BATCHES)
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_float_layer_is_exact_when_it_shares_its_input_and_weight_with_int8_layers():
    rng = np.random.default_rng(0)
    model = parse_model(
        """shared (float[batch, 4] image)
            => (float[batch, 3] kept, float[batch, 3] scaled, float[2, batch, 3] stacked) {
            kept = MatMul(image, weight)
            scaled = Gemm <beta = 0.5> (image, weight, bias)
            stacked = MatMul(image, batched_weight)
        }""",
        weight=rng.normal(size=(4, 3)),
        bias=[5, 6, 7],
        batched_weight=rng.normal(size=(2, 4, 3)),
    )
    inputs = {"image": rng.uniform(-1, 1, (16, 4)).astype(np.float32)}
    int8_model = insert_qdq_nodes(model, {"scaled": 1, "stacked": 1})
    assert not list(find_tensorrt_incompatibilities(int8_model))
    actual, expected = (OnnxEngine(graph.SerializeToString()).run(inputs) for graph in (int8_model, model))
    np.testing.assert_array_equal(actual["kept"], expected["kept"])
    for name in ("scaled", "stacked"):
        assert 0 < np.abs(actual[name] - expected[name]).max() < 0.05


@pytest.mark.parametrize("seed", range(6))
def test_random_feature_pyramid_passes_the_lint_and_matches_fp32(seed):
    network = RandomNetwork(seed)
    inputs = {"image": network.generate_images(4)}
    int8_model = insert_qdq_nodes(network.model, measure_ranges(network.model, [inputs], "percentile", 99.99))
    assert not list(find_tensorrt_incompatibilities(int8_model))
    actual = OnnxEngine(int8_model.SerializeToString()).run(inputs)
    for name, expected in OnnxEngine(network.model.SerializeToString()).run(inputs).items():
        assert 0 < np.linalg.norm(actual[name] - expected) < 0.1 * np.linalg.norm(expected)


def test_sensitive_layer_stays_in_float():
    ranges = measure_ranges(build_network(), BATCHES, "min-max", 100)
    assert set(select_robust_layers(build_network(), ranges, BATCHES, 0.01, track_silently)) == {"first", "second"}
    for sensitive_layer, robust_layer in (("first", "second"), ("second", "first")):
        coarse_ranges = ranges | {sensitive_layer: 60 * ranges[sensitive_layer]}
        selected = select_robust_layers(build_network(), coarse_ranges, BATCHES, 0.01, track_silently)
        assert list(selected) == [robust_layer]


def test_drift_ignores_a_constant_offset():
    embeddings = np.random.default_rng(0).normal(size=(500, 8))
    assert compute_drift(embeddings + 3, embeddings) == pytest.approx(0)
    assert compute_drift(1.1 * embeddings, embeddings) == pytest.approx(0.01)
