"""Building a serialized TensorRT engine from an ONNX graph, in the precision of that graph."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx

from edgefsl.engines.limits import EngineLimits
from edgefsl.engines.tensorrt.libraries import get_logger, make_tensorrt_error
from edgefsl.errors import ModelError
from edgefsl.filesystem import write_atomically
from edgefsl.graph.inspection import get_inputs, get_precision, get_shape
from edgefsl.graph.tensors import INPUT_NAME, MAX_DYNAMIC_SIDE, SIDE_ALIGNMENT

ProgressCallback = Callable[[str, int, int], None]  # the phase name, its completed steps and its step count

_OPTIMAL_CLASS_COUNT = 10  # kernels are tuned for this class count and a batch size of 1
_SIDE_RANGE = (SIDE_ALIGNMENT, 448, MAX_DYNAMIC_SIDE)  # of a dynamic height or width
_MISSING_OPERATOR = re.compile(r"plugin (was )?not found|no importer|UNSUPPORTED_NODE\b.*creator", re.IGNORECASE)


def build_plan(
    trt: Any, graph: bytes, limits: EngineLimits, timing_cache_path: Path, progress: ProgressCallback | None = None
) -> bytes:
    """Return the serialized engine. `timing_cache_path` stores kernel timings, which speed up later builds."""
    model, logger = onnx.load_from_string(graph), get_logger(trt)
    logger.errors.clear()
    try:
        builder = trt.Builder(logger)
    except (TypeError, RuntimeError):  # how the bindings report a null builder
        raise make_tensorrt_error(trt, "could not start. Run `edgefsl doctor`") from None
    flags = trt.NetworkDefinitionCreationFlag
    is_strongly_typed = hasattr(flags, "STRONGLY_TYPED")  # its bit differs between 10 and 11
    network = builder.create_network(1 << int(flags.STRONGLY_TYPED if is_strongly_typed else flags.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        problems = dict.fromkeys(
            _format_parser_error(parser.get_error(index), model) for index in range(parser.num_errors)
        )
        advice = "Export the model again with `edgefsl export`, or run it with --engine onnxruntime."
        raise ModelError("\n  ".join([f"TensorRT {trt.__version__} cannot read the model:", *problems]) + f"\n{advice}")

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, limits.workspace_mb << 20)
    if not is_strongly_typed and (precision := get_precision(model)) != "fp32":
        config.set_flag(getattr(trt.BuilderFlag, precision.upper()))
    profile = builder.create_optimization_profile()
    for value in get_inputs(model):
        if None in (shape := get_shape(value)):
            profile.set_shape(value.name, *_get_shape_range(value.name, shape, limits))
    if config.add_optimization_profile(profile) < 0:
        raise make_tensorrt_error(trt, "rejected the range of input shapes")
    # TensorRT for RTX does not time kernels.
    cache = None if trt.__name__ == "tensorrt_rtx" else _attach_timing_cache(config, timing_cache_path)
    if progress and hasattr(trt, "IProgressMonitor"):
        config.progress_monitor = monitor = _create_progress_monitor(trt, progress)  # noqa: F841  (it must outlive the build)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise make_tensorrt_error(trt, "could not build the engine. If memory is low, close other programs")
    if cache is not None and (serialized_cache := cache.serialize()) is not None:
        with suppress(OSError), write_atomically(timing_cache_path) as temporary_path:  # the cache is optional
            temporary_path.write_bytes(bytes(serialized_cache))
    return bytes(plan)


def _get_shape_range(name: str, shape: list[int | None], limits: EngineLimits) -> list[tuple[int, ...]]:
    """Return the minimum, optimal and maximum shape of the input `name`, whose dynamic axes are None in `shape`."""
    if name == INPUT_NAME:
        ranges = [(1, 1, limits.batch), *[_SIDE_RANGE] * (len(shape) - 1)]
    else:
        ranges = [(1, min(_OPTIMAL_CLASS_COUNT, limits.classes), limits.classes)] * len(shape)
    return [tuple(length or bounds[index] for length, bounds in zip(shape, ranges, strict=True)) for index in range(3)]


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """Attach the timing cache at `path` to `config`, or an empty one if that is corrupt or from another GPU."""
    for cache_data in (path.read_bytes() if path.is_file() else b"", b""):
        cache = config.create_timing_cache(cache_data)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None


def _format_parser_error(error: Any, model: onnx.ModelProto) -> str:
    reason = re.sub(r"^Assertion failed:\s*", "", " ".join(error.desc().split()))
    if not 0 <= error.node() < len(model.graph.node):
        return reason
    node = model.graph.node[error.node()]
    if _MISSING_OPERATOR.search(reason):
        reason = "this TensorRT has no such operator"
    return f"{node.op_type} '{node.name or node.output[0]}': {reason}"


def _create_progress_monitor(trt: Any, progress: ProgressCallback) -> Any:
    step_counts: dict[str, int] = {}

    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            step_counts[phase_name] = num_steps
            progress(phase_name, 0, num_steps)

        def step_complete(self, phase_name: str, step: int) -> bool:
            try:
                progress(phase_name, step + 1, step_counts[phase_name])
            except KeyboardInterrupt:  # False is the only way to stop a build
                return False
            return True

        def phase_finish(self, phase_name: str) -> None:
            progress(phase_name, step_counts[phase_name], step_counts[phase_name])

    return Monitor()
