"""A fake of TensorRT's Python module, which computes with ONNX Runtime on a FakeGpu.

It exposes only the classes, methods, properties and enums of one real release, and enforces that release's signatures.
"""

import enum
import json
import math
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import numpy as np
import onnx
from engines.signatures import check_call

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.graph.inspection import get_inputs, get_shape

_TENSORRT_DTYPES = {"uint8": "UINT8", "float32": "FLOAT", "float16": "HALF", "int32": "INT32", "int64": "INT64"}


class BindingEnum(enum.Enum):
    """As in pybind11: it converts to an integer, but is not one."""

    def __int__(self):
        return self.value


def create_fake_tensorrt(api, gpu):
    trt = module_from_spec(ModuleSpec("tensorrt", None))  # torch asks every loaded module for its spec
    trt.__version__ = api["version"]
    trt.seen = seen = SimpleNamespace(builds=[], distort=lambda output: output, distort_by_name={})
    enums = {name: BindingEnum(name.rpartition(".")[2], values) for name, values in api["enums"].items()}

    class RecordedObject:
        """Exposes only the release's recorded attributes. The fake's own state is in `_state`."""

        def __init__(self, **state):
            object.__setattr__(self, "_state", SimpleNamespace(**state))

        def __getattribute__(self, name):
            if name.startswith("_"):
                return object.__getattribute__(self, name)
            recorded = api["classes"][type(self).__name__]
            if name in recorded["properties"]:
                return getattr(self._state, name)
            if name not in recorded["methods"]:
                raise AttributeError(f"TensorRT {api['version']} has no {type(self).__name__}.{name}")

            def call_method(*arguments, **keywords):
                check_call(recorded["methods"][name], arguments, keywords)
                if gpu.should_fail(name):
                    trt.logger.log(ILogger.Severity.ERROR, f"{name} failed by injection")
                    return False if recorded["methods"][name][0].endswith("bool") else None
                return object.__getattribute__(self, name)(*arguments, **keywords)

            return call_method

        def __setattr__(self, name, value):
            assert api["classes"][type(self).__name__]["properties"].get(name) == "read-write"
            setattr(self._state, name, value)

    def check_constructor(self, *arguments):
        check_call(api["classes"][type(self).__name__]["methods"]["__init__"], arguments, {})
        assert getattr(trt, "logger", arguments[-1]) is arguments[-1], "TensorRT ignores a second logger"
        trt.logger = arguments[-1]

    class ILogger:
        Severity = enums["ILogger.Severity"]

    class IProgressMonitor:
        pass

    class INetworkDefinition(RecordedObject):
        pass

    class IHostMemory(RecordedObject):
        def __bytes__(self):
            return self._state.data

    class ITimingCache(RecordedObject):
        def serialize(self):
            return IHostMemory(data=self._state.data or b"timings")

    class IOptimizationProfile(RecordedObject):
        def set_shape(self, input, min, opt, max):
            assert all(a <= b <= c for a, b, c in zip(min, opt, max, strict=True))
            self._state.shapes[input] = [min, opt, max]

    class IBuilderConfig(RecordedObject):
        def set_memory_pool_limit(self, pool, pool_size):
            self._state.workspace = pool_size

        def set_flag(self, flag):
            self._state.flags_set.append(flag.name)

        def add_optimization_profile(self, profile):
            self._state.shapes = profile._state.shapes
            return 0

        def create_timing_cache(self, serialized_timing_cache):
            return ITimingCache(data=serialized_timing_cache) if serialized_timing_cache in (b"", b"timings") else None

        def set_timing_cache(self, cache, ignore_mismatch):
            self._state.timings = cache._state.data
            return True

    class ParserError(RecordedObject):
        def desc(self):
            return "Assertion failed: creator && Plugin not found, are the plugin name and version correct?"

        def node(self):
            return self._state.index

    class OnnxParser(RecordedObject):
        def __init__(self, network, logger):
            super().__init__(network=network, num_errors=0)
            check_constructor(self, network, logger)

        def parse(self, model):
            nodes = onnx.load_from_string(model).graph.node
            self._state.errors = [index for index, node in enumerate(nodes) if not onnx.defs.has(node.op_type)]
            self._state.num_errors, self._state.network._state.graph = len(self._state.errors), model
            return not self._state.errors

        def get_error(self, index):
            return ParserError(index=self._state.errors[index])

    class Builder(RecordedObject):
        def __init__(self, logger):
            super().__init__()
            check_constructor(self, logger)

        def create_network(self, flags=0):
            flag_names = {flag.name for flag in enums["NetworkDefinitionCreationFlag"] if flags >> int(flag) & 1}
            assert flag_names or not api["version"].startswith("8."), "the ONNX parser needs an explicit batch"
            return INetworkDefinition(flag_names=flag_names)

        def create_builder_config(self):
            return IBuilderConfig(flags_set=[], shapes={}, timings=None, progress_monitor=None)

        def create_optimization_profile(self):
            return IOptimizationProfile(shapes={})

        def build_serialized_network(self, network, config):
            network, config = network._state, config._state
            assert not (config.flags_set and "STRONGLY_TYPED" in network.flag_names)
            inputs = get_inputs(onnx.load_from_string(network.graph))
            assert {value.name for value in inputs if None in get_shape(value)} == set(config.shapes)
            if monitor := config.progress_monitor:
                monitor.phase_start("Building engine", None, 2)
                if not all(monitor.step_complete("Building engine", step) for step in range(2)):
                    return None
                monitor.phase_finish("Building engine")
            seen.builds.append(
                SimpleNamespace(network=network.flag_names, flags=config.flags_set, timings=config.timings)
            )
            header = {"for": [api["version"], gpu.name], "shapes": config.shapes, "size": len(network.graph)}
            return IHostMemory(data=json.dumps(header).encode() + b"\n" + network.graph)

    class Runtime(RecordedObject):
        def __init__(self, logger):
            super().__init__()
            check_constructor(self, logger)

        def deserialize_cuda_engine(self, serialized_engine):
            assert gpu.context_depth
            line, _, graph = serialized_engine.partition(b"\n")
            header = json.loads(line) if line[:1] == b"{" and graph else {}
            if header.get("for") != [api["version"], gpu.name] or header["size"] != len(graph):
                trt.logger.log(ILogger.Severity.ERROR, "Serialization assertion failed")
                return None
            model = onnx.load_from_string(graph)
            inputs = {value.name: value for value in get_inputs(model)}
            tensors = {
                value.name: value for value in model.graph.output
            } | inputs  # outputs first: the order is unspecified
            state = {"inputs": inputs, "tensors": tensors, "ranges": header["shapes"], "run": OnnxEngine(graph).run}
            return ICudaEngine(num_io_tensors=len(tensors), **state)

    def get_dtype(value):
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))

    class ICudaEngine(RecordedObject):
        def get_tensor_name(self, index):
            return list(self._state.tensors)[index]

        def get_tensor_mode(self, name):
            return enums["TensorIOMode"]["INPUT" if name in self._state.inputs else "OUTPUT"]

        def get_tensor_dtype(self, name):
            return enums["DataType"][_TENSORRT_DTYPES[get_dtype(self._state.tensors[name]).name]]

        def get_tensor_shape(self, name):
            return [axis or -1 for axis in get_shape(self._state.tensors[name])]

        def get_tensor_profile_shape(self, name, profile_index):
            return self._state.ranges[name]

        def create_execution_context(self):
            assert gpu.context_depth
            return IExecutionContext(
                engine=self._state, shapes={}, addresses={}, shape_revision=0, last_run_revision=None
            )

    class IExecutionContext(RecordedObject):
        def set_input_shape(self, name, shape):
            state = self._state
            min_shape, _, max_shape = state.engine.ranges.get(name) or [get_shape(state.engine.inputs[name])] * 3
            state.shapes[name], state.shape_revision = tuple(shape), state.shape_revision + 1
            return len(shape) == len(max_shape) and all(
                a <= b <= c for a, b, c in zip(min_shape, shape, max_shape, strict=True)
            )

        def get_tensor_shape(self, name):
            state = self._state
            batch = state.shapes["image"][0] if len(state.shapes) == len(state.engine.inputs) else -1
            if None in get_shape(state.engine.tensors[name])[1:]:  # a feature map of an image of any size
                return state.engine.run({"image": np.zeros(state.shapes["image"], np.uint8)})[name].shape
            return [axis or batch for axis in get_shape(state.engine.tensors[name])]

        def set_tensor_address(self, name, memory):
            self._state.addresses[name] = memory
            return memory in gpu.memory

        def is_stream_capturable(self, stream):
            return True

        def execute_async_v3(self, stream_handle):
            state, shape_revision = self._state, self._state.shape_revision
            assert gpu.captured_work is None or state.last_run_revision == shape_revision, (
                "captured before a run with these shapes"
            )
            state.last_run_revision = shape_revision

            def run_inference():
                assert state.shape_revision == shape_revision, (
                    "a graph was replayed after the context's shapes had changed"
                )
                inputs = {}
                for name, shape in state.shapes.items():
                    values = gpu.memory[state.addresses[name]].view(get_dtype(state.engine.inputs[name]))
                    inputs[name] = values[: math.prod(shape)].reshape(shape)
                for name, output in state.engine.run(inputs).items():
                    distorted = seen.distort_by_name.get(name, seen.distort)(output)
                    gpu.memory[state.addresses[name]].view(output.dtype)[: output.size] = distorted.ravel()

            gpu.enqueue_work(stream_handle, run_inference)
            return set(state.addresses) == set(state.engine.tensors)

    classes = {cls.__name__: cls for cls in (ILogger, IProgressMonitor, Builder, OnnxParser, Runtime)}
    for name, value in (classes | enums).items():
        if name in api["module_names"]:
            setattr(trt, name, value)
    return trt
