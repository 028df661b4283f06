"""Loading TensorRT and the CUDA bindings, and collecting TensorRT's error messages."""

import ctypes
import functools
import importlib
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from edgefsl.engines.tensorrt.gpu import Gpu
from edgefsl.engines.tensorrt.gpu_bindings import BindingsGpu
from edgefsl.engines.tensorrt.gpu_pycuda import PycudaGpu
from edgefsl.errors import ModelError

_TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")
GPU_BACKENDS: dict[str, Callable[[Any], Gpu]] = {"cuda.bindings.driver": BindingsGpu, "pycuda.driver": PycudaGpu}

log = logging.getLogger(__name__)


def has_driver() -> bool:
    """Whether NVIDIA's driver library loads."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def import_tensorrt() -> Any:
    problem = "is not installed"
    for name in _TENSORRT_MODULES:
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                problem = f"is installed, but does not load ({error})"
    raise ModelError(
        f"TensorRT {problem}. On a desktop, run `pip install '.[tensorrt]'` in the edgefsl repository, or "
        "`pip install '.[tensorrt-cu12]'` with a CUDA 12 driver. On a Jetson, run "
        "`sudo apt install nvidia-jetpack`, and create the virtual environment with --system-site-packages."
    )


def open_gpu() -> Gpu:
    if not has_driver():
        raise ModelError("there is no NVIDIA GPU here: the driver's libcuda.so.1 was not found.")
    problems = []
    for name, gpu_class in GPU_BACKENDS.items():
        try:
            return gpu_class(importlib.import_module(name))
        except ModuleNotFoundError:
            continue
        except (ImportError, ModelError) as error:
            problems.append(f"{name}: {error}")
    if problems:
        raise ModelError(f"the GPU cannot be used ({' '.join(problems)})")
    raise ModelError(
        "TensorRT needs cuda-bindings or pycuda for memory. Run `pip install cuda-bindings`, "
        "or with CUDA 12, as on JetPack 6, `pip install 'cuda-bindings<13'`."
    )


@functools.cache
def get_logger(trt: Any) -> Any:
    """Return the process-wide logger. TensorRT registers the first logger that it receives and ignores later ones."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=4)

        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(msg.strip())
            log.debug("TensorRT: %s", msg)

    return Logger()


def make_tensorrt_error(trt: Any, description: str) -> ModelError:
    """Build an error from `description` and the logged errors, because TensorRT reports causes only to its logger."""
    errors = get_logger(trt).errors
    reasons = "".join(f"\n  {message}" for message in dict.fromkeys(errors))
    errors.clear()
    return ModelError(f"TensorRT {trt.__version__} {description}.{reasons}")
