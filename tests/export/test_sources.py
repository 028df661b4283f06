"""Exports that need no torch: a user's ONNX network, or a model directory for a profile."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from engines.networks import build_network
from onnx import numpy_helper

from edgefsl.api import load_model
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.matchers.support import l2_normalize
from edgefsl.models.directory import read_model_directory

PROFILES = sorted((Path(__file__).parents[2] / "export").glob("*.toml"))
WEIGHT = np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype(np.float32)
BODY = "maps = Conv(x, w) activations = Relu(maps) y = GlobalAveragePool(activations)"


def write_onnx_file(tmp_path, inputs="float[1, 3, 32, 32] x", outputs="float[1, 8, 1, 1] y", body=BODY, opset=17):
    header = f'<ir_version: {10 if opset > 17 else 7}, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} own ({inputs}) => ({outputs}) {{ {body} }}")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(model, tmp_path / "own.onnx")
    return tmp_path / "own.onnx"


@pytest.mark.parametrize(("opset", "bgr"), [(11, False), (17, True), (18, False)])
def test_a_float_embedder_receives_the_specified_normalization(cli, tmp_path, opset, bgr):
    path, images = write_onnx_file(tmp_path, opset=opset), generate_synthetic_images(3, 32)
    options = ["--mean", 0.1, 0.2, 0.3, "--std", 0.5, 0.25, 1, *(["--bgr"] if bgr else [])]
    assert cli("export", path, "--out", tmp_path / "m", *options).exit_code == 0
    normalized = ((images if bgr else images[..., ::-1]) / 255 - [0.1, 0.2, 0.3]) / [0.5, 0.25, 1]
    run = OnnxEngine(path.read_bytes()).run
    expected = [run({"x": image.transpose(2, 0, 1)[None].astype(np.float32)})["y"].ravel() for image in normalized]
    np.testing.assert_allclose(
        load_model(tmp_path / "m", "onnxruntime").embed_images(images),
        l2_normalize(np.array(expected)),
        atol=1e-5,
    )


def test_a_dynamic_size_and_a_second_output_are_resolved_by_options(cli, tmp_path):
    body = "x = Transpose <perm = [0, 3, 1, 2]> (image) " + BODY
    path = write_onnx_file(
        tmp_path, "float[n, h, w, 3] image", "float[n, 8, 1, 1] y, float[n, 8, a, b] activations", body
    )
    command = "export", path, "--out", tmp_path / "m"
    assert "--size" in cli(*command).stderr and "--output" in cli(*command, "--size", 24).stderr
    assert cli(*command, "--size", 24, "--output", "y", "--precision", "fp16").exit_code == 0
    _, manifest = read_model_directory(tmp_path / "m")
    assert (manifest.input_size, len(manifest.centre), manifest.precision) == (24, 8, "fp16")


def test_a_uint8_embedder_receives_unnormalized_pixels(cli, tmp_path):
    onnx.save(build_network(), tmp_path / "bytes.onnx")
    assert cli("export", tmp_path / "bytes.onnx", "--out", tmp_path / "m").exit_code == 0
    expected = OnnxEngine(build_network().SerializeToString()).run({"image": generate_synthetic_images(2, 32)})[
        "embedding"
    ]
    np.testing.assert_allclose(
        load_model(tmp_path / "m", "onnxruntime").embed_images(generate_synthetic_images(2, 32)),
        l2_normalize(expected),
        atol=1e-5,
    )


FIXED_BATCH_BODY = (
    BODY.replace("y =", "pooled =") + " row = Constant <value_ints = [1, -1]> () y = Reshape(pooled, row)"
)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"inputs": "float[1, 3, 32, 48] x"}, "must be square"),
        ({"inputs": "float[1, 1, 32, 32] x"}, "color images"),
        ({"inputs": "float[1, 3, 32, 32] x, float[1] z"}, "one batch"),
        ({"outputs": "float[1, 8] y", "body": FIXED_BATCH_BODY}, "batch of any size"),
        ({"body": BODY.replace("Relu", "Log")}, "not finite"),
        ({"outputs": "float[1, 8] y", "body": BODY.replace("GlobalAveragePool", "Det")}, "not supported by TensorRT"),
    ],
)
def test_an_unsupported_embedder_is_rejected_and_nothing_is_written(cli, tmp_path, overrides, message):
    result = cli("export", write_onnx_file(tmp_path, **overrides), "--out", tmp_path / "m")
    assert result.exit_code == 1 and message in result.stderr and not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    ("name", "data"), [("a.onnx", b"text"), ("a.onnx", b""), ("a.onnx", None), ("a.safetensors", None)]
)
def test_a_damaged_or_missing_source_is_reported_without_a_traceback(cli, tmp_path, name, data):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    result = cli("export", tmp_path / name, "--out", tmp_path / "m")
    assert result.exit_code == 1 and name in result.stderr


@pytest.mark.parametrize("profile", PROFILES, ids=lambda path: path.stem)
def test_every_profile_exports_and_parses_identically_with_a_bom_and_crlf(cli, tmp_path, small_model, profile):
    (tmp_path / "windows.toml").write_bytes(b"\xef\xbb\xbf" + profile.read_bytes().replace(b"\n", b"\r\n"))
    for name, profile_path in (("a", profile), ("b", tmp_path / "windows.toml")):
        assert cli("export", small_model, "--out", tmp_path / name, "--profile", profile_path).exit_code == 0
    graph, manifest = read_model_directory(tmp_path / "a")
    assert read_model_directory(tmp_path / "b") == (graph, manifest) and manifest.precision == "fp16"
    assert f"opset = {onnx.load_from_string(graph).opset_import[0].version}" in profile.read_text()
    assert f"workspace_mb = {manifest.limits.workspace_mb}\n" in profile.read_text()


@pytest.mark.parametrize("text", ["opset = 21", "precison = 'fp16'", "[limits]\nbatch = 0", "not toml"])
def test_an_invalid_profile_is_reported_by_path(cli, tmp_path, small_model, text):
    (tmp_path / "p.toml").write_text(text)
    result = cli("export", small_model, "--out", tmp_path / "m", "--profile", tmp_path / "p.toml")
    assert result.exit_code == 1 and "p.toml" in result.stderr


def test_invalid_arguments_change_nothing(cli, tmp_path, small_model):
    original = read_model_directory(small_model)
    assert "not empty" in cli("export", small_model, "--out", small_model, "--precision", "fp16").stderr
    assert "ONNX file" in cli("export", small_model, "--out", tmp_path / "m", "--bgr").stderr
    assert "20 or more" in cli("export", small_model, "--out", tmp_path / "m", "--images", tmp_path).stderr
    assert cli("export", "--out", tmp_path / "m").exit_code == 2
    assert cli("export", small_model, "--out", tmp_path / "half", "--precision", "fp16").exit_code == 0
    assert "fp16 already" in cli("export", tmp_path / "half", "--out", tmp_path / "m", "--precision", "fp32").stderr
    assert read_model_directory(small_model) == original and not (tmp_path / "m").exists()
