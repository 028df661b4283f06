"""The table of engines, and the selection of one for this machine."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from edgefsl.engines.base import Engine, GraphVariant
from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.engines.tensorrt import libraries
from edgefsl.errors import InputError, ModelError

CPU_ENGINE = "onnxruntime"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineSpec:
    display_name: str
    open_engine: Callable[[bytes, EngineLimits], Engine]
    graph_variant: GraphVariant = "original"  # the variant of a model's graph that the engine prefers
    # Returns the text that follows `display_name` in the log. Raises ModelError if the engine cannot run here.
    probe_runtime: Callable[[], str] = lambda: ""
    has_hardware: Callable[[], bool] = lambda: True  # if so, `auto` warns when it has to skip the engine


def _open_tensorrt(graph: bytes, limits: EngineLimits) -> Engine:
    from edgefsl.engines.tensorrt.cache import CachedEngine

    return CachedEngine(graph, limits).open_engine()


def _probe_tensorrt() -> str:
    with closing(libraries.open_gpu()) as gpu:
        return f" {libraries.import_tensorrt().__version__}, on {gpu.name}"


# In order of preference: `auto` selects the first one that can run.
ENGINES: dict[str, EngineSpec] = {
    "tensorrt": EngineSpec("TensorRT", _open_tensorrt, "fp16", _probe_tensorrt, lambda: libraries.has_driver()),
    CPU_ENGINE: EngineSpec("ONNX Runtime", lambda graph, _: OnnxEngine(graph), "cpu_int8", lambda: ", on the CPU"),
}


def choose_engine(name: str) -> str:
    """Resolve `name`, which is `auto` or a key of ENGINES, to the key of an engine that can run on this machine."""
    if name not in ("auto", *ENGINES):
        raise InputError(f"there is no engine named {name!r}. Choose one of: auto, {', '.join(ENGINES)}.")
    if name == CPU_ENGINE:
        return name
    for candidate_name in ENGINES if name == "auto" else [name]:
        spec = ENGINES[candidate_name]
        try:
            details = spec.probe_runtime()
        except ModelError as error:
            problem = f"{spec.display_name} cannot run: {error}"
            if name == "auto" and spec.has_hardware():
                log.warning("%s Using another engine.", problem)
        else:
            log.info("Engine: %s%s.", spec.display_name, details)
            return candidate_name
    raise ModelError(f"{problem} To use the CPU, pass --engine {CPU_ENGINE}.")
