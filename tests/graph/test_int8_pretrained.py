"""The INT8 CPU graph of the pretrained model `fast`."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy

from edgefsl import ModelError
from edgefsl.graph.inspection import get_attributes
from edgefsl.imaging.decoding import find_images, read_image
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.models.channel_ranges import measure_channel_ranges
from edgefsl.models.embedding_model import EmbeddingModel, resolve_model
from edgefsl.models.pretrained import PRETRAINED_MODELS, RANGES_SUFFIX
from edgefsl.quantization.activation_ranges import build_calibration_images


@pytest.fixture(scope="module")
def int8_model():
    return EmbeddingModel.load("fast", "onnxruntime")


@pytest.fixture(scope="module")
def fp32_model():
    return EmbeddingModel(*resolve_model("fast"))


def compute_cosines(int8_model, fp32_model, images):
    actual, expected = (model.normalize_embeddings(model.embed_images(images)) for model in (int8_model, fp32_model))
    return (actual * expected).sum(axis=1)


def test_default_model_runs_in_int8_on_a_cpu_and_matches_fp32(int8_model, fp32_model):
    assert (int8_model.manifest.precision, fp32_model.manifest.precision) == ("int8", "fp32")
    assert int8_model.cache_key != fp32_model.cache_key
    images = generate_synthetic_images(8, fp32_model.input_size)
    assert compute_cosines(int8_model, fp32_model, images).min() > 0.96
    norms = [np.linalg.norm(model.embed_images(images), axis=1) for model in (int8_model, fp32_model)]
    np.testing.assert_allclose(*norms, rtol=0.05)


def test_no_feature_map_is_dequantized(int8_model):
    operators = {node.op_type for node in onnx.load_from_string(int8_model.graph).graph.node}
    assert operators.isdisjoint({"Conv", "DequantizeLinear", "Transpose"})


@pytest.mark.parametrize("gain", [0.25, 1, 2])
def test_int8_matches_fp32_on_real_images_at_any_brightness(int8_model, fp32_model, test_data, gain):
    images = [read_image(path) for path in find_images(test_data / "field/grocery/test")[::10]]
    images = [(gain * image.astype(float)).clip(0, 255).astype(np.uint8) for image in images]
    assert compute_cosines(int8_model, fp32_model, images).mean() > 0.97


def test_embedding_is_independent_of_the_other_images_in_its_batch(int8_model):
    images = generate_synthetic_images(3, int8_model.input_size)
    images = np.concatenate([images, np.zeros_like(images[:1])])
    unbatched = [int8_model.engine.run({"image": image[None]})["embedding"][0] for image in images]
    np.testing.assert_allclose(int8_model.engine.run({"image": images})["embedding"], unbatched, atol=2e-4)


def test_no_pair_of_products_can_overflow_on_a_cpu_without_vnni(int8_model):
    graph = onnx.load_from_string(int8_model.graph).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    dense_weights = [
        constants[node.input[3 if node.op_type == "QLinearConv" else 1]]
        for node in graph.node
        if node.op_type in ("QLinearConv", "MatMulInteger") and get_attributes(node).get("group", 1) == 1
    ]
    assert len(dense_weights) > 25
    assert 2 * 255 * max(int(np.abs(weight).max()) for weight in dense_weights) < 2**15


def test_no_residual_sum_is_near_a_rounding_tie(int8_model):
    """The x86 and Arm kernels of QLinearAdd round such a sum differently."""
    graph = onnx.load_from_string(int8_model.graph).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    additions = [node for node in graph.node if node.op_type == "QLinearAdd"]
    assert len(additions) == 10
    values = np.arange(256.0)
    for node in additions:
        a_scale, a_zero, b_scale, b_zero, output_scale = (float(constants[node.input[i]]) for i in (1, 2, 4, 5, 6))
        sums = (a_scale * (values[:, None] - a_zero) + b_scale * (values - b_zero)) / output_scale
        assert np.abs(sums % 1 - 0.5).min() > 2e-4


def test_packaged_ranges_are_reproducible_from_the_training_images(fp32_model, test_data):
    images = build_calibration_images(find_images(test_data / "mini-imagenet/train"), fp32_model.input_size)
    packaged = sorted(safetensors.numpy.load_file(PRETRAINED_MODELS["fast"].get_asset_path(RANGES_SUFFIX)).items())
    for actual, (_, expected) in zip(measure_channel_ranges(fp32_model.graph, images), packaged, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.03 * expected.max())


def test_downloaded_directory_has_the_same_graphs_as_the_pretrained_model(cli, tmp_path, int8_model, fp32_model):
    directory = tmp_path / "downloaded"
    assert cli("download", "--out", directory).exit_code == 0
    assert EmbeddingModel.load(directory, "onnxruntime").cache_key == int8_model.cache_key
    assert resolve_model(directory, "tensorrt")[1] == fp32_model.graph
    (directory / "model.cpu.onnx").write_bytes(int8_model.graph[:-1])
    with pytest.raises(ModelError, match=r"model\.cpu\.onnx is (corrupt|damaged)"):
        EmbeddingModel.load(directory, "onnxruntime")


def test_export_writes_only_the_fp32_graph(cli, tmp_path):
    assert cli("export", "fast", "--out", tmp_path / "fp32").exit_code == 0
    assert EmbeddingModel.load(tmp_path / "fp32", "onnxruntime").manifest.precision == "fp32"
    assert not json.loads((tmp_path / "fp32/model.json").read_text()).get("cpu_sha256")
    assert not (tmp_path / "fp32/model.cpu.onnx").exists()
