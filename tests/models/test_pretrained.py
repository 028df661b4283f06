import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import pytest
from mock_hub import run_mock_hub

from edgefsl import ModelError
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.models.directory import write_model_directory
from edgefsl.models.embedding_model import EmbeddingModel, resolve_model
from edgefsl.models.pretrained import DETECTOR, GRAPH_SUFFIX, METADATA_SUFFIX, PRETRAINED_MODELS, WEIGHTS_SUFFIX
from edgefsl.models.pretrained.hub_weights import DINO, MOBILENET, HubWeights

FAST = PRETRAINED_MODELS["fast"]
# Per name and version: the cache key, and a digest of the files and weights. Add entries; never change one.
RELEASED_MODELS = {
    ("fast", 1): ("fast-e1d6ff79fd", "abbbba0216167c9a"),
    ("accurate", 1): ("accurate-18d1a3d40e", "f220d2fd32c28ca8"),
}

every_model = pytest.mark.parametrize("name", PRETRAINED_MODELS)


@cache
def load_torch_network(name):
    pytest.importorskip("timm")
    from edgefsl.networks.pretrained import load_pretrained_network

    return load_pretrained_network(name).requires_grad_(False)


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """The `models` directory of a cache as 0.2.0 left it: `fast` in format 2, with an obsolete INT8 graph."""
    graph, manifest = FAST.load_graph()
    directory = tmp_path / "cache" / "models" / "fast-e1d6ff79fd"
    write_model_directory(directory, graph, manifest, cpu_graph=b"obsolete")
    fields = json.loads((directory / "model.json").read_text()) | {"format_version": 2}
    del fields["outputs"]
    (directory / "model.json").write_text(json.dumps(fields))
    monkeypatch.setenv("EDGEFSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(HubWeights, "load_tensors", lambda _: pytest.fail("the published weights were requested"))
    return directory.parent


@every_model
def test_a_version_identifies_its_cache_key_and_its_weights(name):
    model, digest = PRETRAINED_MODELS[name], hashlib.sha256()
    for suffix in (GRAPH_SUFFIX, METADATA_SUFFIX, WEIGHTS_SUFFIX):
        digest.update(model.get_asset_path(suffix).read_bytes())
    digest.update("".join(source.sha256 for source in model.sources).encode())
    assert (model.cache_directory.name, digest.hexdigest()[:16]) == RELEASED_MODELS[name, model.version]


def test_the_detectors_cache_key_identifies_its_weights():
    digest = hashlib.sha256(DETECTOR.get_asset_path(WEIGHTS_SUFFIX).read_bytes()).hexdigest()
    assert DETECTOR.cache_key == f"detector-{digest[:10]}"


def test_a_loaded_model_reports_its_version(fast_model):
    assert fast_model.version == FAST.version


@pytest.mark.parametrize(("variant", "precision"), [("cpu_int8", "int8"), ("fp16", "fp16")])
def test_a_variant_is_derived_from_the_cache_of_0_2_0_without_a_download(offline_cache, variant, precision):
    original_directory = offline_cache / "fast-e1d6ff79fd"
    original_files = {path: path.read_bytes() for path in original_directory.iterdir()}
    graph, manifest = FAST.load_graph(variant)
    assert manifest.precision == precision and manifest.sha256 == hashlib.sha256(graph).hexdigest()
    assert EmbeddingModel("fast", graph, manifest).embed_images([np.zeros((8, 8, 3), np.uint8)]).any()
    assert {path: path.read_bytes() for path in original_directory.iterdir()} == original_files

    shutil.rmtree(original_directory)  # the variant is cached
    assert FAST.load_graph(variant) == (graph, manifest)


@pytest.mark.parametrize(("variant", "suffix"), [("cpu_int8", f"int8-v{FAST.quantization_version}"), ("fp16", "fp16")])
def test_a_variant_that_cannot_be_cached_is_used_from_memory(offline_cache, caplog, variant, suffix):
    blocking_file = offline_cache / f"fast-e1d6ff79fd-{suffix}"
    blocking_file.touch()  # unlike file permissions, this also makes the write fail for root
    uncached = FAST.load_graph(variant)
    assert "EDGEFSL_CACHE" in caplog.text
    blocking_file.unlink()
    assert FAST.load_graph(variant) == uncached


@every_model
def test_the_packaged_graph_is_what_the_exporter_writes(name):
    network, packaged = load_torch_network(name), onnx.load(PRETRAINED_MODELS[name].get_asset_path(GRAPH_SUFFIX))
    from edgefsl.export.from_torch.pretrained import export_weightless_graph

    assert export_weightless_graph(network).graph == packaged.graph
    assert (packaged.ir_version, packaged.opset_import[0].version) == (8, 17)


@every_model
def test_the_graph_with_weights_matches_torch(name, synthetic_frames):
    torch, model = pytest.importorskip("torch"), EmbeddingModel(*resolve_model(name))
    images = np.stack([resize_to_square(synthetic_frames[key][0], model.input_size) for key in ("gear", "mug")])
    assert np.allclose(model.embed_images(images), load_torch_network(name)(torch.from_numpy(images)), atol=2e-4)


def test_the_features_are_those_of_the_publishers_networks(synthetic_frames):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    from edgefsl.networks.backbones.pretrained import PRETRAINED_INPUT_SIZE
    from edgefsl.networks.pooling import build_center_window

    pixels = torch.from_numpy(resize_to_square(synthetic_frames["gear"][0], PRETRAINED_INPUT_SIZE)[None])
    _, pooled_features, token = load_torch_network("accurate").features(pixels).split([192, 960, 384], dim=1)
    mobilenet = timm.create_model(MOBILENET.repository.removeprefix("timm/"), pretrained=True).eval()
    dino = timm.create_model(DINO.repository.removeprefix("timm/"), pretrained=True, img_size=168).eval()
    mean, std = (torch.tensor(mobilenet.pretrained_cfg[key]) for key in ("mean", "std"))
    image = ((pixels.flip(3) / 255 - mean) / std).permute(0, 3, 1, 2)
    with torch.no_grad():
        pooled = (mobilenet.forward_features(image) * build_center_window(6, 6, image.device)).mean((2, 3)) ** 0.7
        expected = dino(torch.nn.functional.interpolate(image, 168, mode="bilinear"))
    assert np.allclose(pooled_features, pooled / pooled.norm(), atol=1e-4)
    assert np.allclose(token, expected / expected.norm(), atol=1e-3)


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, fast_model):
    monkeypatch.setenv("EDGEFSL_CACHE", str(tmp_path))
    graph, _ = FAST.load_graph()
    (FAST.cache_directory / "model.onnx").write_bytes(graph[:1000])
    assert FAST.load_graph()[0] == graph


def test_weights_with_another_hash_are_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFSL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "weights").write_bytes(b"other weights")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: tmp_path / "weights")
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda url, timeout: None)
    with pytest.raises(ModelError, match="expected hash"):
        FAST.load_graph()
    assert not (tmp_path / "cache").exists()


def test_a_hub_timeout_of_decades_does_not_stop_the_download(tmp_path):
    with run_mock_hub() as hub:
        environment = os.environ | {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "EDGEFSL_CACHE": str(tmp_path / "cache"),
        }
        subprocess.run([sys.executable, "-m", "edgefsl", "download"], env=environment, check=True)
    assert len(hub.downloads) == 1


def test_with_no_network_the_error_gives_working_steps_to_copy_the_model(tmp_path, cli):
    def run_offline_demo(*arguments):
        with socket.socket() as unused_socket:
            unused_socket.bind(("127.0.0.1", 0))
            hub_variables = {
                "HF_ENDPOINT": f"http://127.0.0.1:{unused_socket.getsockname()[1]}",
                "HF_HUB_CACHE": str(tmp_path / "hub"),
            }
            environment = os.environ | hub_variables | {"EDGEFSL_CACHE": str(tmp_path / "cache")}
            command = [sys.executable, "-m", "edgefsl", "demo", *arguments]
            return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)

    result = run_offline_demo()
    assert result.returncode == 1
    assert "edgefsl download fast --out fast-model" in result.stderr
    assert "Traceback" not in result.stderr
    assert cli("download", "fast", "--out", tmp_path / "fast-model").exit_code == 0
    assert run_offline_demo("--model", "fast-model").returncode == 0
