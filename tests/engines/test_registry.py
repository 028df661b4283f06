"""Engine selection, and engines that are added to the table."""

import sys

import pytest
from export.tiny import generate_class_images

from edgefsl import Recognizer
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.engines.registry import ENGINES, EngineSpec, choose_engine
from edgefsl.engines.tensorrt import libraries
from edgefsl.errors import InputError, ModelError


class CountingEngine(OnnxEngine):
    def __init__(self, graph, limits):
        super().__init__(graph)
        self.run_count = 0

    def run(self, inputs):
        self.run_count += 1
        return super().run(inputs)


@pytest.mark.parametrize(("variant", "precision"), [("original", "fp32"), ("fp16", "fp16"), ("cpu_int8", "int8")])
def test_a_registered_engine_runs_the_graph_variant_that_it_prefers(tmp_path, monkeypatch, variant, precision):
    monkeypatch.setitem(ENGINES, "counting", EngineSpec("Counting", CountingEngine, variant))
    with Recognizer.open(tmp_path / "gallery.db", "fast", engine="counting") as recognizer:
        recognizer.enroll_many({f"class{index}": generate_class_images(index, 1) for index in range(2)})
        assert (recognizer.model.engine_name, recognizer.model.manifest.precision) == ("counting", precision)
        run_count = recognizer.model.engine.run_count
        assert recognizer.match(generate_class_images(1, 1, seed=1)[0]).nearest == "class1"
        assert recognizer.model.engine.run_count > run_count


def test_auto_selects_the_first_engine_that_can_run(monkeypatch):
    def reject_machine():
        raise ModelError("there is no accelerator.")

    engines = {
        "absent": EngineSpec("Absent", CountingEngine, probe_runtime=reject_machine),
        "counting": EngineSpec("Counting", CountingEngine),
    }
    monkeypatch.setattr("edgefsl.engines.registry.ENGINES", engines | ENGINES)
    assert choose_engine("auto") == "counting"
    with pytest.raises(ModelError, match="Absent cannot run: there is no accelerator"):
        choose_engine("absent")


def test_auto_selects_tensorrt_where_it_can_run_and_logs_it(trt, gpu, caplog):
    caplog.set_level("INFO", "edgefsl")
    assert (choose_engine("auto"), choose_engine("onnxruntime")) == ("tensorrt", "onnxruntime")
    assert "TensorRT 10.3.0, on Orin" in caplog.text and gpu.live_resources == {}


@pytest.mark.parametrize(
    ("missing_library", "advice"), [("cuda", "pip install cuda-bindings"), ("tensorrt", "system-site-packages")]
)
def test_an_unusable_gpu_is_a_warning_for_auto_and_an_error_for_tensorrt(
    install, monkeypatch, caplog, missing_library, advice
):
    install(memory=None if missing_library == "cuda" else "pycuda")
    if missing_library == "tensorrt":
        monkeypatch.setitem(sys.modules, "tensorrt", None)
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    assert choose_engine("auto") == "onnxruntime"
    assert [advice in record.message for record in caplog.records if record.levelname == "WARNING"] == [True]
    with pytest.raises(ModelError, match=advice):
        choose_engine("tensorrt")


def test_without_a_driver_auto_selects_the_cpu_without_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(libraries, "has_driver", lambda: False)
    assert choose_engine("auto") == "onnxruntime" and "WARNING" not in caplog.text
    with pytest.raises(ModelError, match="no NVIDIA GPU"):
        choose_engine("tensorrt")
    with pytest.raises(InputError, match="auto, tensorrt, onnxruntime"):
        choose_engine("cuda")
