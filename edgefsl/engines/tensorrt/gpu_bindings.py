"""The `Gpu` implementation on cuda-bindings. It uses the driver API, which needs no CUDA toolkit."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from edgefsl.engines.tensorrt.gpu import Buffer
from edgefsl.errors import ModelError


class BindingsGpu:
    library, has_graphs = "cuda-bindings", True

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._call_driver("cuInit", 0)
        self._device = self._call_driver("cuDeviceGet", 0)
        self.name = self._call_driver("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        self._context = self._call_driver("cuDevicePrimaryCtxRetain", self._device)
        with self.activate_context():
            self._stream = self._call_driver("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self.stream = int(self._stream)

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        self._call_driver("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def allocate_buffer(self, size: int) -> Buffer:
        device = self._call_driver("cuMemAlloc", size)
        try:
            address = int(self._call_driver("cuMemAllocHost", size))
        except ModelError:
            self._driver.cuMemFree(device)
            raise
        return Buffer(np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)), device)

    def free_buffer(self, buffer: Buffer) -> None:
        self._call_driver("cuMemFreeHost", buffer.host.ctypes.data)
        self._call_driver("cuMemFree", buffer.device)

    def copy_to_device(self, buffer: Buffer, size: int) -> None:
        self._call_driver("cuMemcpyHtoDAsync", buffer.device, buffer.host.ctypes.data, size, self._stream)

    def copy_to_host(self, buffer: Buffer, size: int) -> None:
        self._call_driver("cuMemcpyDtoHAsync", buffer.host.ctypes.data, buffer.device, size, self._stream)

    def synchronize_stream(self) -> None:
        self._call_driver("cuStreamSynchronize", self._stream)

    def capture_graph(self, enqueue_work: Callable[[], None]) -> Any:
        # This mode lets other threads use CUDA during the capture.
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call_driver("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue_work()
        except BaseException:
            status, partial_graph = self._driver.cuStreamEndCapture(self._stream)  # makes the stream usable again
            if status == self._driver.CUresult.CUDA_SUCCESS:
                self._driver.cuGraphDestroy(partial_graph)
            raise
        graph = self._call_driver("cuStreamEndCapture", self._stream)
        try:
            return self._call_driver("cuGraphInstantiate", graph, 0)
        finally:
            self._driver.cuGraphDestroy(graph)

    def launch_graph(self, graph: Any) -> None:
        self._call_driver("cuGraphLaunch", graph, self._stream)

    def destroy_graph(self, graph: Any) -> None:
        self._call_driver("cuGraphExecDestroy", graph)

    def close(self) -> None:
        with self.activate_context():
            self._call_driver("cuStreamDestroy", self._stream)
        self._call_driver("cuDevicePrimaryCtxRelease", self._device)

    def _call_driver(self, function_name: str, *arguments: object) -> Any:
        try:
            status, *results = getattr(self._driver, function_name)(*arguments)
        except RuntimeError as error:  # the driver's library is missing, or too old to have this function
            raise ModelError(f"CUDA's {function_name} failed: {error}") from None
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise ModelError(f"CUDA's {function_name} failed with {status.name}.")
        return results[0] if results else None
