"""Commands on files that are truncated, belong to another program, or come from a later release."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from toy_model import write_toy_model

from edgefsl import ModelError
from edgefsl.models.directory import read_model_directory, write_model_directory
from edgefsl.models.embedding_model import EmbeddingModel


def insert_as_initializer(graph, tensor):
    graph.initializer.append(tensor)


def insert_as_constant(graph, tensor):
    graph.node.insert(0, helper.make_node("Constant", [], ["scale"], value=tensor))


def insert_in_branch(graph, tensor):
    result = helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, [])
    branch = helper.make_graph([helper.make_node("Constant", [], ["inner"], value=tensor)], "branch", [], [result])
    graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
    graph.node.insert(0, helper.make_node("If", ["yes"], ["scale"], then_branch=branch, else_branch=branch))


@pytest.mark.parametrize("insert_tensor", [insert_as_initializer, insert_as_constant, insert_in_branch])
def test_a_model_directory_cannot_load_external_weights(tmp_path, monkeypatch, insert_tensor):
    monkeypatch.chdir(tmp_path)  # ONNX Runtime resolves external data here for a graph passed as bytes
    graph, manifest = read_model_directory(write_toy_model(tmp_path / "toy"))

    def load_with_tensor(tensor):
        model = onnx.load_from_string(graph)
        model.doc_string = "the word location is harmless"
        model.graph.ClearField("initializer")
        insert_tensor(model.graph, tensor)
        write_model_directory(tmp_path / "toy", model.SerializeToString(), manifest)
        return EmbeddingModel.load(tmp_path / "toy")

    scale = numpy_helper.from_array(np.float32(2), "scale")
    assert np.all(load_with_tensor(scale).embed_images([np.ones((8, 8, 3), np.uint8)]) == 2)
    (tmp_path / "outside").write_bytes(scale.raw_data)
    onnx.external_data_helper.set_external_data(scale, "outside")
    scale.ClearField("raw_data")
    with pytest.raises(ModelError, match=r"model\.onnx takes weights from another file"):
        load_with_tensor(scale)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def raise_format_version(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))


def write_foreign_content(path):
    path.write_text("[" * 100_000)


@pytest.mark.parametrize(
    ("file", "corrupt_file", "command"),
    [
        ("gallery.db", truncate_file, "enroll mug {clip} --gallery gallery.db"),
        ("gallery.db", truncate_file, "gallery import gallery.zip --gallery gallery.db"),
        ("gallery.db", write_foreign_content, "serve --source {clip} --gallery gallery.db"),
        ("gallery.zip", truncate_file, "gallery import gallery.zip --gallery gallery.db"),
        ("model/model.onnx", truncate_file, "recognize {clip} --gallery gallery.db --model model"),
        ("model/model.json", truncate_file, "run --source {clip} --gallery gallery.db --model model"),
        ("model/model.json", write_foreign_content, "enroll mug {clip} --gallery gallery.db --model model"),
        ("model/model.json", raise_format_version, "enroll mug {clip} --gallery gallery.db --model model"),
        ("checkpoint.safetensors", truncate_file, "export checkpoint.safetensors --out new"),
    ],
)
def test_the_file_is_reported_and_nothing_is_modified(
    cli, synthetic_clips, pytestconfig, tmp_path, monkeypatch, file, corrupt_file, command
):
    if file.startswith("checkpoint"):
        pytest.importorskip("torch")
    monkeypatch.chdir(directory := shutil.copytree(pytestconfig.rootpath / "tests/fixtures/v1", tmp_path / "stored"))
    corrupt_file(directory / file)
    original_files = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    result = cli(*(word.format(clip=synthetic_clips["mug"]) for word in command.split()))
    assert (result.exit_code, file in result.stderr) == (1, True)
    assert {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()} == original_files
