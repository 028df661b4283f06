"""NVIDIA's own parser and builder, through `edgefsl build`. TensorRT for RTX has them without a GPU."""

import importlib.util

import onnx
import pytest
from engines.networks import build_network, write_model
from export.tiny import generate_class_images

from edgefsl import Recognizer
from edgefsl.engines.tensorrt import libraries
from edgefsl.engines.tensorrt.cache import CachedEngine
from edgefsl.graph.lint import check_graph
from edgefsl.matchers.classifier import MATCHERS
from edgefsl.models.pretrained import DETECTOR
from export import tiny

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx")


@pytest.fixture
def build_plan(cli, tmp_path):
    def run_build(model):
        output_path = tmp_path / "model.engine"
        result = cli("build", model, "--no-verify", "--out", output_path, "--json")
        assert result.exit_code == 0, result.stderr
        (record,) = result.records
        assert record["target"].startswith("tensorrt") and record["verified"] is False
        return output_path.read_bytes()

    return run_build


def freeze_gallery(cli, tmp_path, model, *options, matcher=None):
    with Recognizer.open(tmp_path / "g.db", model, matcher=matcher, engine="onnxruntime") as recognizer:
        recognizer.enroll_many(
            {"a": generate_class_images(0, 1), "b": generate_class_images(1, 3), None: generate_class_images(2, 1)}
        )
    assert cli("export", "--gallery", tmp_path / "g.db", "--out", tmp_path / "frozen.onnx", *options).exit_code == 0
    return tmp_path / "frozen.onnx"


@tiny.needs_torch
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("method", tiny.GRAPH_VARIANTS)
def test_each_kind_of_graph_builds_at_each_precision(build_plan, method, precision):
    assert b"embedding" in build_plan(tiny.get_model_directory(method, precision))


def test_the_proposal_network_builds(build_plan):
    assert b"predictions" in build_plan("detector")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_default_model_builds_at_each_precision(cli, build_plan, tmp_path, precision):
    model = "fast" if precision == "fp16" else tmp_path / precision
    if precision == "fp32":
        cli("export", "fast", "--out", model)
    elif precision == "int8":
        (tmp_path / "r.toml").write_text("photos = 8\nepisodes = 2\nmax_drift = 10\nmax_loss = 100")
        cli(
            "calibrate", "fast", "--images", tiny.get_image_directory(), "--out", model, "--recipe", tmp_path / "r.toml"
        )
    assert len(build_plan(model)) > 1_000_000


@pytest.mark.parametrize("variant", ["original", "fp16"])
def test_the_proposal_network_builds_for_every_input_size(tmp_path, monkeypatch, variant):
    graph, manifest = DETECTOR.load_graph(variant)
    check_graph(onnx.load_from_string(graph))
    monkeypatch.setenv("EDGEFSL_CACHE", str(tmp_path))
    plan = CachedEngine(graph, manifest.limits).get_plan()
    assert len(plan) > 1_000_000 and b"predictions" in plan


@pytest.mark.slow
def test_the_accurate_model_builds(build_plan):
    assert len(build_plan("accurate")) > 40_000_000


@pytest.mark.parametrize("matcher", MATCHERS)
def test_a_frozen_recognizer_builds_with_each_matcher(cli, build_plan, tmp_path, matcher):
    assert b"nearest" in build_plan(freeze_gallery(cli, tmp_path, write_model(tmp_path / "small"), matcher=matcher))


@tiny.needs_torch
@pytest.mark.parametrize(
    ("method", "precision"),
    [("siamese-pairs", "fp16"), ("proto-graph", "fp32"), ("proto-graph", "int8"), ("maml", "fp16")],
)
def test_a_frozen_method_builds(cli, build_plan, tmp_path, method, precision):
    assert b"nearest" in build_plan(freeze_gallery(cli, tmp_path, tiny.get_model_directory(method, precision)))


def test_the_frozen_default_model_builds_in_fp16(cli, build_plan, tmp_path):
    assert b"nearest" in build_plan(freeze_gallery(cli, tmp_path, "fast", "--precision", "fp16"))


def test_the_builder_reports_progress_and_explains_what_it_cannot_read():
    from edgefsl.engines.limits import EngineLimits
    from edgefsl.errors import ModelError

    steps, model = [], build_network()
    CachedEngine(model.SerializeToString(), EngineLimits(), lambda *step: steps.append(step)).get_plan()
    assert steps[0][1] == 0 and steps[-1][1] == steps[-1][2]
    model.graph.node[4].op_type = "Mystery"
    with pytest.raises(ModelError, match="Mystery 'active': this TensorRT has no such operator"):
        CachedEngine(model.SerializeToString(), EngineLimits()).get_plan()


def test_build_rejects_invalid_requests(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "has_driver", lambda: False)
    model = write_model(tmp_path / "small")
    onnx.save(build_network(attending=True), tmp_path / "plain.onnx")
    assert "--no-verify" in cli("build", model).stderr
    assert "exists" in cli("build", model, "--no-verify", "--out", tmp_path / "plain.onnx").stderr
    assert "not a frozen recognizer" in cli("build", tmp_path / "plain.onnx", "--no-verify").stderr
