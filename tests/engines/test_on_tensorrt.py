"""End-to-end tests on the TensorRT engine: on the fake and, on a machine with a GPU, on real hardware."""

import numpy as np
import pytest
from engines.networks import write_model
from export.tiny import generate_class_images

from edgefsl import Recognizer
from edgefsl.benchmark.target_selection import list_targets
from edgefsl.benchmark.timing import Workload, measure_timings
from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.registry import choose_engine
from edgefsl.engines.tensorrt.engine import TensorRTEngine
from edgefsl.errors import ModelError
from export import tiny


@pytest.fixture(params=["fake", "hardware"])
def machine(request):
    """The fake TensorRT module, or None on real hardware."""
    if request.param == "fake":
        return request.getfixturevalue("trt")
    try:
        choose_engine("tensorrt")
    except ModelError:
        pytest.skip("needs an NVIDIA GPU and TensorRT")


def assert_matches_cpu_engine(tmp_path, model, class_count=3, atol=0.1):
    queries = [(generate_class_images(class_index, 1, seed=1)[0], None) for class_index in range(class_count)]
    matches_by_engine = []
    for engine in ("tensorrt", "onnxruntime"):
        with Recognizer.open(tmp_path / f"{engine}.db", model, engine=engine) as recognizer:
            for class_index in range(class_count):
                recognizer.enroll(f"class{class_index}", generate_class_images(class_index, 2))
            matches_by_engine.append(recognizer.match_many(queries))
            assert isinstance(recognizer.get_classifier().model.engine, TensorRTEngine) == (engine == "tensorrt")
            assert [match.nearest for match in matches_by_engine[-1]] == [
                f"class{class_index}" for class_index in range(class_count)
            ]
    np.testing.assert_allclose(*([match.score for match in matches] for matches in matches_by_engine), atol=atol)


def test_a_pretrained_model_runs_in_fp16_by_default(machine, tmp_path):
    assert_matches_cpu_engine(tmp_path, "fast")
    with Recognizer.open(tmp_path / "tensorrt.db") as recognizer:
        assert (recognizer.model.engine_name, recognizer.model.manifest.precision) == ("tensorrt", "fp16")


@tiny.needs_torch
@pytest.mark.parametrize(
    ("method", "precision"), [("proto-graph", "fp16"), ("inner-attention", "int8"), ("cavia", "fp32"), ("maml", "fp16")]
)
def test_methods_with_adapters_run(machine, tmp_path, method, precision):
    assert_matches_cpu_engine(tmp_path, tiny.get_model_directory(method, precision))
    if machine:
        assert len(machine.seen.builds) == (3 if method == "maml" else 1)  # one class alone changes no weight


def test_a_gallery_that_exceeds_the_class_limit_gets_a_larger_engine(machine, tmp_path):
    model = write_model(tmp_path / "small", attending=True, limits=EngineLimits(classes=3))
    assert_matches_cpu_engine(tmp_path, model, class_count=6)
    if machine:
        assert len(machine.seen.builds) == 2


def test_build_verifies_and_first_use_then_needs_no_build(machine, cli, tmp_path):
    model = write_model(tmp_path / "small")
    assert "agrees with ONNX Runtime" in cli("build", model).stdout
    result = cli("enroll", "thing", tiny.get_image_directory() / "thing0", "--model", model, "--engine", "tensorrt")
    assert result.exit_code == 0 and "Engine: TensorRT" in result.stderr and "Building" not in result.stderr
    assert "Building" in cli("build", model, "--rebuild").stderr


def test_a_frozen_recognizer_builds_and_verifies(machine, cli, tmp_path):
    cli("enroll", "--folder", tiny.get_image_directory(), "--model", write_model(tmp_path / "small"))
    cli("export", "--gallery", tmp_path / "gallery.db", "--out", tmp_path / "frozen.onnx")
    assert cli("build", tmp_path / "frozen.onnx", "--json").records[0]["verified"]


def test_a_benchmark_compares_both_precisions_with_the_cpu(machine, tmp_path):
    targets = list_targets(tmp_path, [str(write_model(tmp_path / "small"))])
    configurations = [(target.engine, target.precision) for target in targets]
    assert configurations == [("tensorrt", "fp32"), ("tensorrt", "fp16"), ("onnxruntime", "fp32")]
    timings = measure_timings(targets[1], tmp_path / "timed.db", Workload(64, 48, frames=3, classes=2, shots=1))
    assert 0 < timings.latency_ms["inference"].p50 <= timings.latency_ms["total"].p50
    if machine:
        assert len(machine.seen.builds) == 2  # both before any timing
