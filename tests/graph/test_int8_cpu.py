"""The INT8 CPU quantizer on arbitrary graphs."""

import numpy as np
import pytest
from graph.random_networks import RandomNetwork, parse_model
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefsl import ModelError
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.graph.int8_cpu import quantize_for_cpu
from edgefsl.graph.int8_weights import round_kernels
from edgefsl.models.channel_ranges import measure_channel_ranges


def quantize_model(model, calibration_images):
    return quantize_for_cpu(model, measure_channel_ranges(model.SerializeToString(), calibration_images))


def count_nodes(model, operator):
    return sum(node.op_type == operator for node in model.graph.node)


def assert_outputs_close(int8_model, fp32_model, images, tolerance):
    """`tolerance` bounds each output's error norm, relative to the norm of the FP32 output."""
    actual = OnnxEngine(int8_model.SerializeToString()).run({"image": images})
    expected = OnnxEngine(fp32_model.SerializeToString()).run({"image": images})
    assert list(actual) == list(expected)
    for name, values in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (values.shape, values.dtype)
        assert np.linalg.norm(actual[name] - values) <= tolerance * np.linalg.norm(values), name


@pytest.mark.parametrize("seed", range(40))
def test_random_feature_pyramid_is_quantized_and_matches_fp32(seed):
    network = RandomNetwork(seed)
    int8_model = quantize_model(network.model, [network.generate_images(1)[0] for _ in range(32)])
    assert count_nodes(int8_model, "Conv") == 1  # the prediction layer
    assert count_nodes(int8_model, "QLinearConv") == count_nodes(network.model, "Conv") - 1
    assert_outputs_close(int8_model, network.model, network.generate_images(2), 0.1)


@pytest.mark.parametrize(("window_shape", "is_fused"), [((6, 4), True), ((1, 4), False), ((8, 1, 1), False)])
@pytest.mark.parametrize("activation", ["Relu", "Neg"])
def test_pooling_and_projection_are_fused_only_where_that_is_exact(window_shape, is_fused, activation):
    rng = np.random.default_rng(0)
    model = parse_model(
        f"""pooling (float[batch, 4, 6, 4] image) => (float[batch, 5] embedding) {{
            linear = Conv(image, weight)
            features = Relu(linear)
            weighted = Mul(features, window)
            pooled = GlobalAveragePool(weighted)
            flat = Flatten(pooled)
            activated = {activation}(flat)
            embedding = MatMul(activated, projection)
        }}""",
        weight=rng.normal(size=(8, 4, 1, 1)),
        window=rng.uniform(0.2, 1, window_shape),
        projection=rng.normal(size=(8, 5)) * [0, 1, 1, 1, 1],
    )
    images = rng.normal(size=(32, 4, 6, 4)).astype(np.float32)
    int8_model = quantize_model(model, images)
    assert count_nodes(int8_model, "GlobalAveragePool") == (0 if is_fused else 1)
    assert count_nodes(int8_model, "MatMulInteger") == (1 if activation == "Relu" else 0)
    assert_outputs_close(int8_model, model, images, 0.03)


@pytest.mark.parametrize("active_channel_count", [0, 1])
def test_inactive_channels_give_finite_scales(active_channel_count):
    model = parse_model(
        """inactive (float[batch, 4, 5, 5] image) => (float[batch, 4, 5, 5] output) {
            first = Conv(image, first_weight, first_bias)
            hidden = Relu(first)
            second = Conv(hidden, second_weight, second_bias)
            output = Relu(second)
        }""",
        first_weight=np.eye(4).reshape(4, 4, 1, 1),
        first_bias=np.where(np.arange(4) < active_channel_count, 0, -100),
        second_weight=np.ones((4, 4, 1, 1)),
        second_bias=np.ones(4),
    )
    images = np.random.default_rng(0).uniform(-1, 1, (16, 4, 5, 5)).astype(np.float32)
    assert_outputs_close(quantize_model(model, images), model, images, 0.02)


def test_ranges_from_another_graph_are_rejected():
    with pytest.raises(ModelError, match=r"expected activation ranges for \d+ tensors, got 1"):
        quantize_for_cpu(RandomNetwork(0).model, [np.ones((2, 16))])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 3, 5]))
def test_rounding_preserves_kernel_sums(seed, kernel_size):
    weight = np.random.default_rng(seed).normal(0, 20, (4, 3, kernel_size, kernel_size))
    quantized_weight = round_kernels(weight)
    assert np.array_equal(quantized_weight, quantized_weight.round())
    assert np.abs(quantized_weight - weight).max() < 1
    assert np.abs((quantized_weight - weight).sum(axis=(2, 3))).max() <= 0.5
