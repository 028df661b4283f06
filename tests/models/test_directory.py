import json

import numpy as np
import pytest
from engines.networks import SIZE, WIDTH, build_network, write_model
from onnx import TensorProto, helper
from toy_model import write_toy_model

from edgefsl import ModelError
from edgefsl.models.adapters import PrototypeAdapter
from edgefsl.models.directory import FORMAT_VERSION, read_model_directory, write_model_directory
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.models.manifest import ModelMetadata

WHITE_IMAGE = np.full((20, 30, 3), 255, np.uint8)


def read_manifest_json(directory):
    return json.loads((directory / "model.json").read_text())


def edit_manifest(directory, **fields):
    (directory / "model.json").write_text(json.dumps(read_manifest_json(directory) | fields))


CORRUPTIONS = {
    "model.onnx is damaged": lambda directory: (directory / "model.onnx").write_bytes(b"truncated"),
    "not a complete model directory": lambda directory: (directory / "model.onnx").unlink(),
    "not valid JSON": lambda directory: (directory / "model.json").write_text("{"),
    "format version 99": lambda directory: edit_manifest(directory, format_version=99, new_key=1),
    "input_size": lambda directory: edit_manifest(directory, input_size="large"),
    "cannot run the model": lambda directory: edit_manifest(directory, input_size=16),
    r"of shape \(1, 1\), got \(1, 192\)": lambda directory: edit_manifest(directory, centre=[0.0]),
    "expected an output 'stride_8'": lambda directory: edit_manifest(directory, outputs=["embedding", "stride_8"]),
    "prototypes, context, weights, got 'film'": lambda directory: edit_manifest(directory, adapter={"kind": "film"}),
    "adapter.inputs": lambda directory: edit_manifest(directory, adapter={"kind": "context", "inputs": [["c", 0]]}),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_a_corrupt_model_directory_fails_to_load(tmp_path, message):
    CORRUPTIONS[message](write_toy_model(tmp_path))
    with pytest.raises(ModelError, match=message):
        EmbeddingModel.load(tmp_path)


def test_a_non_finite_embedding_is_an_error(tmp_path):
    model = EmbeddingModel.load(write_toy_model(tmp_path, scale=np.nan))
    with pytest.raises(ModelError, match="not finite"):
        model.embed_images([WHITE_IMAGE])


def test_a_manifest_with_a_bom_and_crlf_loads(tmp_path):
    path = write_toy_model(tmp_path) / "model.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert np.allclose(EmbeddingModel.load(tmp_path).embed_images([WHITE_IMAGE]), 1)


def test_the_error_for_an_unknown_model_lists_the_pretrained_models():
    with pytest.raises(ModelError, match=r"pretrained model \(fast"):
        EmbeddingModel.load("quick")


def test_one_format_is_written_with_or_without_a_cpu_graph(tmp_path):
    graph, manifest = read_model_directory(write_toy_model(tmp_path / "fp32"))
    write_model_directory(tmp_path / "both", graph, manifest, cpu_graph=graph)
    fp32_only, both = read_manifest_json(tmp_path / "fp32"), read_manifest_json(tmp_path / "both")
    assert fp32_only["format_version"] == both["format_version"] == FORMAT_VERSION
    assert fp32_only.keys() == both.keys()


def test_a_feature_map_output_is_named_in_the_manifest_and_computed(tmp_path):
    network = build_network()
    network.graph.output.append(helper.make_tensor_value_info("features", TensorProto.FLOAT, ["batch", WIDTH, 7, 7]))
    metadata = ModelMetadata(name="features", input_size=SIZE, centre=[0.0] * WIDTH)
    write_model_directory(tmp_path, network.SerializeToString(), metadata)
    assert read_manifest_json(tmp_path)["outputs"] == ["embedding", "features"]

    model = EmbeddingModel.load(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(20, SIZE, SIZE, 3), dtype=np.uint8)  # more than one batch
    feature_maps = model.compute_outputs(images, model.inputs)["features"]
    assert feature_maps.shape == (20, WIDTH, 7, 7) and model.version is None
    np.testing.assert_allclose(feature_maps.mean(axis=(2, 3)), model.embed_images(images), atol=1e-5)


def test_a_manifest_without_outputs_requires_those_of_its_adapter(tmp_path):
    fields = read_manifest_json(write_model(tmp_path, attending=True))
    del fields["outputs"]
    (tmp_path / "model.json").write_text(json.dumps(fields | {"format_version": 2}))
    manifest = EmbeddingModel.load(tmp_path).manifest
    assert isinstance(manifest.adapter, PrototypeAdapter)
    assert manifest.output_names == ["embedding", "means_1"]
