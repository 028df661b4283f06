import importlib.machinery
import os
import platform
import sys
from dataclasses import replace

import cv2
import pytest
from engines.networks import write_model

from edgefsl import doctor
from edgefsl.benchmark.machine import describe_machine
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.engines.registry import ENGINES
from edgefsl.engines.tensorrt import libraries
from edgefsl.graph import onnxruntime_version


@pytest.fixture
def run_doctor(cli, tmp_path, monkeypatch):
    model = write_model(tmp_path / "small")
    monkeypatch.setattr("edgefsl.imaging.video_source.find_cameras", lambda: [0, 2])
    monkeypatch.setattr(doctor, "TEGRA_RELEASE", tmp_path / "nv_tegra_release")

    def run_command(with_detector=False):
        with monkeypatch.context() as patch:
            if not with_detector:  # it takes seconds
                patch.setattr(doctor, "_run_detector_self_test", lambda _: doctor.Finding("detector", "ok", ""))
            result = cli("doctor", "--model", model, "--json")
        return result.exit_code, {finding["check"]: finding for finding in result.records}

    return run_command


@pytest.fixture
def jetson(tmp_path, monkeypatch):
    (tmp_path / "nv_tegra_release").write_text("# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n")
    (tmp_path / "nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: 15W'\necho 0\n")
    (tmp_path / "nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda _: True)


def test_a_machine_without_a_gpu_is_healthy(run_doctor, monkeypatch):
    monkeypatch.setattr(libraries, "has_driver", lambda: False)
    exit_code, findings = run_doctor()
    assert (exit_code, findings["gpu"]["status"], findings["cameras"]["found"]) == (0, "note", "0, 2")
    assert "on onnxruntime" in findings["self-test"]["found"] and "jetson" not in findings


def test_a_healthy_jetson_passes_with_a_power_mode_note(run_doctor, jetson, trt, gpu):
    exit_code, findings = run_doctor()
    assert (exit_code, findings["jetson"]["found"], findings["power mode"]["found"]) == (
        0,
        "Jetson Linux 36.4.3",
        "15W",
    )
    assert "nvpmodel -m" in findings["power mode"]["fix"] and findings["gpu"]["found"] == "Orin, through cuda-bindings"
    assert "on tensorrt" in findings["self-test"]["found"] and gpu.calls["cuGraphLaunch"]


def test_the_self_test_runs_even_an_engine_that_passed_before(run_doctor, trt):
    assert run_doctor()[0] == 0
    trt.seen.distort = lambda output: output * 2
    exit_code, findings = run_doctor()
    assert exit_code == 1 and "disagrees" in findings["self-test"]["fix"]


@pytest.mark.slow
def test_a_proposal_network_that_disagrees_is_a_problem_and_a_missing_one_a_note(run_doctor, tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "has_driver", lambda: False)
    exit_code, findings = run_doctor(with_detector=True)
    assert (exit_code, findings["detector"]["status"]) == (0, "ok") and "ms per frame" in findings["detector"]["found"]

    class DistortingEngine(OnnxEngine):
        def run(self, inputs):
            return {name: output * (2 if name == "predictions" else 1) for name, output in super().run(inputs).items()}

    spec = replace(ENGINES["onnxruntime"], open_engine=lambda graph, _: DistortingEngine(graph))
    monkeypatch.setitem(ENGINES, "onnxruntime", spec)
    exit_code, findings = run_doctor(with_detector=True)
    assert (exit_code, findings["self-test"]["status"]) == (1, "ok") and "disagrees" in findings["detector"]["fix"]

    monkeypatch.setenv("EDGEFSL_DETECTOR", str(tmp_path / "absent"))
    exit_code, findings = run_doctor(with_detector=True)
    assert (exit_code, findings["detector"]["status"]) == (0, "note")


def test_common_jetson_problems_are_reported_with_their_fixes(run_doctor, jetson, install, monkeypatch, tmp_path):
    install(memory=None)
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda _: False)
    for directory, name in [("venv/lib", "opencv_python"), (".local/lib", "opencv_contrib_python")]:
        (metadata_directory := tmp_path / directory / f"{name}-4.12.dist-info").mkdir(parents=True)
        (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 4.12\n")
        monkeypatch.syspath_prepend(tmp_path / directory)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    exit_code, findings = run_doctor()
    problems = {name: finding["fix"] for name, finding in findings.items() if finding["status"] == "problem"}
    assert (exit_code, set(problems)) == (1, {"gpu", "opencv", "self-test"})
    assert ": pip uninstall opencv-python && " in problems["opencv"] and "cuda-bindings<13" in problems["gpu"]
    assert f"{sys.base_prefix}/bin/python3 -m pip uninstall opencv-contrib-python" in problems["opencv"]


@pytest.fixture
def configure_board(tmp_path, monkeypatch):
    """Simulate the architecture, the online cores of 12, and the version in ONNX Runtime's `__init__.py`."""

    def set_board(version, online_cores, machine="aarch64"):
        (tmp_path / "present").write_text("0-11\n")
        (tmp_path / "online").write_text(f"{online_cores}\n")
        (tmp_path / "__init__.py").write_text(f'"""Docstring."""\n__version__ = "{version}"\n')
        spec = importlib.machinery.ModuleSpec("onnxruntime", None, origin=str(tmp_path / "__init__.py"))
        monkeypatch.setattr(sys.modules["onnxruntime"], "__spec__", spec)
        monkeypatch.setattr(onnxruntime_version, "CPU_DIRECTORY", tmp_path)
        monkeypatch.setattr(platform, "machine", lambda: machine)

    return set_board


@pytest.mark.parametrize(
    ("version", "online_cores", "machine", "expected_status"),
    [
        ("1.18.1", "0-7", "aarch64", "ok"),
        ("1.19.0", "0-7", "aarch64", "problem"),
        ("1.23.2", "0-7", "aarch64", "problem"),
        ("1.26.1", "0-3,8-11", "aarch64", "problem"),
        ("1.27.0", "0-7", "aarch64", "ok"),
        ("1.23.2", "0-11", "aarch64", "note"),
        ("1.23.2", "0-7", "x86_64", "ok"),
    ],
)
def test_an_aborting_onnxruntime_is_reported_with_a_safe_version(
    run_doctor, configure_board, version, online_cores, machine, expected_status
):
    configure_board(version, online_cores, machine)
    exit_code, findings = run_doctor()
    assert findings["onnxruntime"]["status"] == expected_status
    assert (exit_code, "self-test" in findings) == ((1, False) if expected_status == "problem" else (0, True))
    if expected_status != "ok":
        specifier = ">=1.27" if sys.version_info >= (3, 11) else ">=1.18.1,<1.19"
        assert "offline" in findings["onnxruntime"]["fix"]
        assert findings["onnxruntime"]["fix"].endswith(f"pip install 'onnxruntime{specifier}'")


def test_a_cache_that_cannot_be_written_is_a_problem(run_doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFSL_CACHE", str(tmp_path / "small" / "model.json" / "cache"))
    exit_code, findings = run_doctor()
    assert exit_code == 1 and "EDGEFSL_CACHE" in findings["cache"]["fix"]


def test_a_benchmark_records_the_gpu_and_the_power_mode(run_doctor, jetson, trt):
    machine = describe_machine()
    assert (machine.gpu, machine.jetson, machine.power_mode) == ("Orin", "Jetson Linux 36.4.3", "15W")
    assert str(machine).endswith("power mode 15W")
