"""Diagnostics of the installation and the hardware, with a fix for each problem, and the engine self-test."""

import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from edgefsl.engines.tensorrt import libraries
from edgefsl.errors import EdgeFSLError, ModelError
from edgefsl.filesystem import CACHE_ADVICE, TEGRA_RELEASE, get_cache_directory
from edgefsl.graph.onnxruntime_version import check_onnxruntime_version, find_affected_version, get_install_command

_MIN_TENSORRT_VERSION = (8, 5)
_OPENCV_WHEELS = ("opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless")
_MIN_FREE_BYTES = 500 << 20  # a model, its engine and the timing cache, with a margin

Status = Literal["ok", "note", "problem"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    found: str
    fix: str | None = None


def run_diagnostics(model: str, engine: str = "auto") -> Iterator[Finding]:
    """Yield one finding per check. A missing GPU or CSI dependency is a problem on a Jetson, and a note elsewhere."""
    release = read_jetson_release()
    is_jetson = release is not None
    failure_status: Status = "problem" if is_jetson else "note"
    yield Finding("system", "ok", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}")
    yield Finding(
        "packages", "ok", ", ".join(f"{name} {get_package_version(name)}" for name in ("edgefsl", "numpy", "onnx"))
    )
    if release:
        yield Finding("jetson", "ok", release)
        yield _check_power_mode()
    yield _check_cache()
    yield _check_tensorrt(failure_status)
    yield _check_gpu(failure_status)
    library_findings = [_check_onnxruntime(), _check_opencv(failure_status)]
    yield from library_findings
    if not any(finding.found.startswith("does not load") for finding in library_findings):
        yield _check_cameras(is_jetson)
        engine = "tensorrt" if is_jetson and engine == "auto" else engine
        self_test = _run_self_test(model, engine)
        yield self_test
        if self_test.status == "ok":
            yield _run_detector_self_test(engine)


def get_package_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def read_jetson_release() -> str | None:
    """Return the Jetson Linux release, or None on any other machine."""
    if not TEGRA_RELEASE.is_file():
        return None
    release = re.search(r"R(\d+).*?REVISION: ([\d.]+)", TEGRA_RELEASE.read_text(errors="replace"))
    return f"Jetson Linux {release[1]}.{release[2]}" if release else "Jetson Linux, release unknown"


def read_power_mode() -> str | None:
    try:
        output = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    mode = re.search(r"Power Mode: *(\S+)", output)
    return mode[1] if mode else None


def _check_power_mode() -> Finding:
    if (mode := read_power_mode()) and mode.startswith("MAXN"):
        return Finding("power mode", "ok", mode)
    fix = "For full speed, run `sudo nvpmodel -m N`, with MAXN's N from /etc/nvpmodel.conf, and jetson_clocks."
    return Finding("power mode", "note", mode or "not reported by nvpmodel -q", fix)


def _check_cache() -> Finding:
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        return Finding("cache", "problem", f"{directory}: {error.strerror}", CACHE_ADVICE)
    free_bytes = shutil.disk_usage(directory).free
    description = f"{directory}, {free_bytes / 2**30:.1f} GB free"
    return (
        Finding("cache", "ok", description)
        if free_bytes > _MIN_FREE_BYTES
        else Finding("cache", "problem", description, CACHE_ADVICE)
    )


def _check_tensorrt(failure_status: Status) -> Finding:
    try:
        trt = libraries.import_tensorrt()
    except ModelError as error:
        return Finding("tensorrt", failure_status, "not usable", str(error))
    description = f"{trt.__name__} {trt.__version__}"
    if trt.__name__ == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < _MIN_TENSORRT_VERSION:
        return Finding(
            "tensorrt", "problem", description, "This is too old. Install JetPack 6, or TensorRT 8.6 or later."
        )
    return Finding("tensorrt", "ok", description)


def _check_gpu(failure_status: Status) -> Finding:
    try:
        with closing(libraries.open_gpu()) as gpu:
            description = f"{gpu.name}, through {gpu.library}"
    except ModelError as error:
        fix = str(error)[0].upper() + str(error)[1:]
        if failure_status == "problem":
            fix += " You may also need `sudo usermod -aG video,render $USER`, and a new login."
        return Finding("gpu", failure_status, "not usable", fix)
    if gpu.has_graphs:
        return Finding("gpu", "ok", description)
    return Finding(
        "gpu", "note", description, "pycuda has no CUDA graphs, which speed small networks: install cuda-bindings."
    )


def _check_onnxruntime() -> Finding:
    try:
        check_onnxruntime_version()
        from edgefsl.graph.ort import onnxruntime
    except ModelError as error:
        return Finding("onnxruntime", "problem", "does not load", str(error))
    except ImportError as error:
        return Finding("onnxruntime", "problem", f"does not load ({error})", f"Run: {get_install_command()}")
    if version := find_affected_version():
        fix = f"This version aborts in any power mode with a CPU core offline. Run: {get_install_command()}"
        return Finding("onnxruntime", "note", version, fix)
    return Finding("onnxruntime", "ok", onnxruntime.__version__)


def _check_opencv(failure_status: Status) -> Finding:
    venv_advice = "create the virtual environment with --system-site-packages"
    try:
        import cv2
    except ImportError as error:
        fix = f"A system's OpenCV may need NumPy 1: pip install 'numpy<2'. To use the system's OpenCV, {venv_advice}."
        return Finding("opencv", "problem", f"does not load ({error})", fix)
    if cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        return Finding("opencv", "ok", f"{cv2.__version__}, with GStreamer")
    commands = " && ".join(_list_opencv_uninstall_commands())
    fix = f"CSI cameras and pipelines need the system's OpenCV: {venv_advice}"
    fix += f", and remove each wheel that shadows it: {commands}" if commands else "."
    return Finding("opencv", failure_status, f"{cv2.__version__}, without GStreamer", fix)


def _list_opencv_uninstall_commands() -> Iterator[str]:
    """Yield a command for each OpenCV wheel on `sys.path`. A virtual environment's pip removes nothing outside it."""
    for name in _OPENCV_WHEELS:
        for distribution in importlib.metadata.distributions(name=name):
            directory = Path(str(distribution.locate_file("")))
            if directory.is_relative_to(sys.prefix):
                yield f"pip uninstall {name}"
            else:
                sudo = "" if os.access(directory, os.W_OK) else "sudo "
                yield f"{sudo}{shlex.quote(f'{sys.base_prefix}/bin/python3')} -m pip uninstall {name}"


def _check_cameras(is_jetson: bool) -> Finding:
    from edgefsl.imaging.video_source import find_cameras

    csi_advice = "A CSI camera is --source csi://0; if that fails: sudo systemctl restart nvargus-daemon"
    if camera_indices := find_cameras():
        return Finding("cameras", "ok", ", ".join(map(str, camera_indices)), csi_advice if is_jetson else None)
    fix = "Connect one, close programs that use it, and join its group: `sudo usermod -aG video $USER`."
    return Finding("cameras", "note", "none opens", f"{fix} {csi_advice}" if is_jetson else fix)


def _run_self_test(model_name: str, engine: str) -> Finding:
    from edgefsl.engines.verification import verify_engine
    from edgefsl.imaging.synthetic import generate_synthetic_images
    from edgefsl.models.embedding_model import EmbeddingModel

    try:
        model = EmbeddingModel.load(model_name, engine)
        relative_error = verify_engine(model.engine, model.graph, model.manifest.limits)
        latency = _format_latency(
            lambda image: model.embed_images([image]), generate_synthetic_images(30, model.input_size)
        )
    except EdgeFSLError as error:
        return Finding("self-test", "problem", f"{model_name} does not run", str(error))
    description = f"{model_name} in {model.manifest.precision} on {model.engine_name}"
    return Finding("self-test", "ok", f"{description}: error {relative_error:.2%}, {latency}")


def _run_detector_self_test(engine: str) -> Finding:
    """A proposal network that is not on this machine is only a note, since matching works without it."""
    from edgefsl.engines.registry import choose_engine
    from edgefsl.engines.verification import verify_engine
    from edgefsl.imaging.synthetic import generate_synthetic_images
    from edgefsl.models.proposal_network import MIN_INPUT_SIZE, ProposalNetwork, resolve_proposal_network

    engine = choose_engine(engine)
    try:
        graph, manifest = resolve_proposal_network(engine)
    except ModelError as error:
        return Finding("detector", "note", "not available", str(error))
    try:
        network = ProposalNetwork(graph, manifest, engine)
        relative_error = verify_engine(network.engine, graph, manifest.limits)
        latency = _format_latency(network.compute_output, generate_synthetic_images(10, MIN_INPUT_SIZE))
    except EdgeFSLError as error:
        return Finding("detector", "problem", "the proposal network does not run", str(error))
    description = f"the proposal network in {manifest.precision} on {engine}"
    return Finding("detector", "ok", f"{description}: error {relative_error:.2%}, {latency} of {MIN_INPUT_SIZE} px")


def _format_latency(process_image: Callable[[Any], object], images: Iterable[object]) -> str:
    durations = []
    for image in images:
        start_time = time.perf_counter()
        process_image(image)
        durations.append(time.perf_counter() - start_time)
    return f"{1000 * statistics.median(durations):.1f} ms per frame"
