"""The GPU engine: pinned buffers allocated once, one stream, and a CUDA graph while the shapes stay the same."""

import logging
import math
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgefsl.engines.tensorrt.gpu import Buffer
from edgefsl.engines.tensorrt.libraries import get_logger, import_tensorrt, make_tensorrt_error, open_gpu
from edgefsl.errors import ModelError
from edgefsl.graph.tensors import INPUT_NAME

# trt.nptype crashes on older releases with current NumPy.
_DTYPES = {"FLOAT": "f4", "HALF": "f2", "INT8": "i1", "UINT8": "u1", "INT32": "i4", "INT64": "i8", "BOOL": "?"}

log = logging.getLogger(__name__)

Shape = tuple[int, ...]


class UnloadablePlanError(ModelError):
    """The plan is corrupt, or was built by another TensorRT or for another GPU."""


class TensorRTEngine:
    """Runs a serialized engine, from any thread. Its memory is freed by `close`, or with the last reference to it."""

    def __init__(self, plan: bytes) -> None:
        self._lock = threading.Lock()
        self._session = _Session()
        self._finalizer = weakref.finalize(self, self._session.close)
        try:
            self._session.load_plan(plan)
        except BaseException:
            self._finalizer()
            raise

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._lock:
            if not self._finalizer.alive:
                raise ModelError("the TensorRT engine has been closed.")
            if inputs.keys() != self._session.inputs.keys():
                raise ModelError(f"the engine expects the inputs {sorted(self._session.inputs)}, got {sorted(inputs)}.")
            images, max_batch_size = inputs[INPUT_NAME], self._session.inputs[INPUT_NAME].max_shape[0]
            starts = range(0, max(len(images), 1), max_batch_size)
            batch_outputs = [
                self._session.run_batch({**inputs, INPUT_NAME: images[start : start + max_batch_size]})
                for start in starts
            ]
        if len(batch_outputs) == 1:
            return batch_outputs[0]
        return {name: np.concatenate([outputs[name] for outputs in batch_outputs]) for name in batch_outputs[0]}

    def close(self) -> None:
        with self._lock:
            self._finalizer()


@dataclass
class _Tensor:
    dtype: np.dtype
    max_shape: Shape
    buffer: Buffer
    shape: Shape = ()

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array(self) -> np.ndarray:
        return self.buffer.host[: self.byte_count].view(self.dtype).reshape(self.shape)


class _Session:
    """An engine's GPU resources. They are separate from `TensorRTEngine` so that its finalizer can free them."""

    def __init__(self) -> None:
        self._trt, self._gpu = import_tensorrt(), open_gpu()
        self.inputs: dict[str, _Tensor] = {}
        self._outputs: dict[str, _Tensor] = {}
        self._runtime: Any = None
        self._engine: Any = None
        self._context: Any = None
        self._graph: Any = None
        self._can_capture = self._gpu.has_graphs
        self._last_shapes: dict[str, Shape] | None = None  # the shapes of the last run, if it succeeded

    def load_plan(self, plan: bytes) -> None:
        trt = self._trt
        get_logger(trt).errors.clear()
        with self._gpu.activate_context():
            self._runtime = trt.Runtime(get_logger(trt))
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            if self._engine is None:
                raise UnloadablePlanError(str(make_tensorrt_error(trt, "cannot load the engine")))
            self._context = self._engine.create_execution_context()
            self._require_success(self._context is not None, "has too little GPU memory for the engine")
            names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
            for name in names:
                if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                    if -1 in (shape := tuple(self._engine.get_tensor_shape(name))):
                        shape = tuple(self._engine.get_tensor_profile_shape(name, 0)[2])
                    self._require_success(
                        self._context.set_input_shape(name, shape), f"rejected the maximum shape of '{name}'"
                    )
                    self._bind_tensor(self.inputs, name, shape)
            for name in names:
                if name not in self.inputs:
                    self._bind_tensor(self._outputs, name, tuple(self._context.get_tensor_shape(name)))

    def run_batch(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        shapes = {name: array.shape for name, array in inputs.items()}
        for name, array in inputs.items():
            self._validate_input(name, array)
        has_same_shapes, self._last_shapes = shapes == self._last_shapes, None
        with self._gpu.activate_context():
            if not has_same_shapes:
                self._set_input_shapes(shapes)
            elif self._can_capture and self._graph is None:  # TensorRT must run once with new shapes before a capture
                self._capture_graph()
            for name, array in inputs.items():
                self.inputs[name].array[...] = array
            try:
                if self._graph is None:
                    self._enqueue_inference()
                else:
                    self._gpu.launch_graph(self._graph)
            finally:
                self._gpu.synchronize_stream()  # after a failure too: a copy may still be reading the buffers
        self._last_shapes = shapes
        return {name: tensor.array.copy() for name, tensor in self._outputs.items()}

    def close(self) -> None:
        with suppress(ModelError):  # after a fatal CUDA error nothing can be freed, and that error has been reported
            with self._gpu.activate_context():
                self._destroy_graph()
                self._context = None  # in this order, because each depends on the next
                self._engine = None
                self._runtime = None
                for tensor in (*self.inputs.values(), *self._outputs.values()):
                    self._gpu.free_buffer(tensor.buffer)
            self._gpu.close()

    def _bind_tensor(self, tensors: dict[str, _Tensor], name: str, max_shape: Shape) -> None:
        dtype_name = self._engine.get_tensor_dtype(name).name
        if dtype_name not in _DTYPES or min(max_shape, default=1) < 1:
            raise ModelError(
                f"the engine's '{name}' is {dtype_name} of shape {max_shape}, for which no buffer can be allocated."
            )
        dtype = np.dtype(_DTYPES[dtype_name])
        tensors[name] = _Tensor(dtype, max_shape, self._gpu.allocate_buffer(math.prod(max_shape) * dtype.itemsize))
        address = int(tensors[name].buffer.device)
        self._require_success(self._context.set_tensor_address(name, address), f"rejected the buffer for '{name}'")

    def _validate_input(self, name: str, array: np.ndarray) -> None:
        dtype, max_shape = self.inputs[name].dtype, self.inputs[name].max_shape
        fits_buffer = array.ndim == len(max_shape) and array.size > 0 and np.less_equal(array.shape, max_shape).all()
        if array.dtype != dtype or not fits_buffer:  # `set_input_shape` rejects a static axis of another length
            raise ModelError(
                f"'{name}' is {array.dtype} of shape {array.shape}; the engine was built for {dtype} up to {max_shape}."
            )

    def _set_input_shapes(self, shapes: Mapping[str, Shape]) -> None:
        self._destroy_graph()  # it holds the context's state, which new shapes change
        for name, shape in shapes.items():
            self._require_success(
                self._context.set_input_shape(name, shape), f"cannot give the engine's '{name}' the shape {shape}"
            )
            self.inputs[name].shape = shape
        for name, tensor in self._outputs.items():
            tensor.shape = tuple(self._context.get_tensor_shape(name))

    def _enqueue_inference(self) -> None:
        for tensor in self.inputs.values():
            self._gpu.copy_to_device(tensor.buffer, tensor.byte_count)
        self._require_success(self._context.execute_async_v3(self._gpu.stream), "could not run the engine")
        for tensor in self._outputs.values():
            self._gpu.copy_to_host(tensor.buffer, tensor.byte_count)

    def _capture_graph(self) -> None:
        try:
            if hasattr(self._context, "is_stream_capturable"):
                self._require_success(
                    self._context.is_stream_capturable(self._gpu.stream), "cannot capture this engine"
                )
            self._graph = self._gpu.capture_graph(self._enqueue_inference)
        except ModelError as error:
            self._can_capture = False
            log.warning("Running without a CUDA graph, which adds launch overhead: %s", error)

    def _destroy_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            self._gpu.destroy_graph(graph)

    def _require_success(self, succeeded: bool, failure_description: str) -> None:
        if not succeeded:
            raise make_tensorrt_error(self._trt, failure_description)
