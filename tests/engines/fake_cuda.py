"""A fake GPU in host memory, with the interfaces of cuda-bindings and pycuda.

It runs enqueued work only when the stream is synchronized, and requires a current context on the calling thread.
"""

import ctypes
import enum
import inspect
import itertools
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np

Result = enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2})


class FakeGpu:
    def __init__(self):
        self.name = "Orin"
        self.memory, self.pinned, self.streams, self.graphs = {}, {}, {}, {}
        self.context_count = 0
        self.calls = Counter()
        self.pending_failures = {}  # per function name, the number of calls that succeed before one fails
        self.captured_work = None
        self._thread = threading.local()
        self._handles = itertools.count(0x1000, 0x1000)

    def should_fail(self, name):
        self.calls[name] += 1
        if name in self.pending_failures:
            self.pending_failures[name] -= 1
            if self.pending_failures[name] < 0:
                return self.pending_failures.pop(name) < 0
        return False

    @property
    def live_resources(self):
        tables = {"memory": self.memory, "pinned": self.pinned, "streams": self.streams, "graphs": self.graphs}
        counts = {name: len(table) for name, table in tables.items()} | {"contexts": self.context_count}
        return {name: count for name, count in counts.items() if count}

    @property
    def context_depth(self):
        return getattr(self._thread, "context_depth", 0)

    def shift_context_depth(self, delta):
        self._thread.context_depth = self.context_depth + delta
        assert self.context_depth >= 0 and self.context_count > 0

    def create_handle(self, table, value):
        assert self.context_depth, "no CUDA context is current on this thread"
        table[handle := next(self._handles)] = value
        return handle

    def destroy_handle(self, table, handle):
        assert self.context_depth, "no CUDA context is current on this thread"
        assert table is self.graphs or not any(self.streams.values()), "freed while the stream may be using it"
        del table[int(handle)]

    def allocate_pinned(self, size):
        array = np.zeros(size, np.uint8)
        self.pinned[array.ctypes.data] = array
        return array

    def enqueue_work(self, stream, work):
        assert self.context_depth, "no CUDA context is current on this thread"
        (self.streams[stream] if self.captured_work is None else self.captured_work).append(work)

    def enqueue_copy(self, stream, host, device, size, to_device):
        assert 0 < size <= min(len(self.pinned[host]), len(self.memory[device]))
        addresses = self.memory[device].ctypes.data, host
        self.enqueue_work(stream, lambda: ctypes.memmove(*(addresses if to_device else addresses[::-1]), size))

    def synchronize_stream(self, stream):
        assert self.context_depth and self.captured_work is None
        while self.streams[stream]:
            self.streams[stream].pop(0)()


class FakeBindings:
    """cuda.bindings.driver. Each call must match the signature of the function of that name in the real module."""

    CUresult = Result

    def __init__(self, gpu, real):
        self._gpu, self._real = gpu, real
        self.CUstream_flags, self.CUstreamCaptureMode = real.CUstream_flags, real.CUstreamCaptureMode

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)

        def call_function(*arguments):
            inspect.signature(getattr(self._real, name)).bind(*arguments)
            if self._gpu.should_fail(name):
                self._gpu.captured_work = None if name == "cuStreamEndCapture" else self._gpu.captured_work
                return Result.CUDA_ERROR_OUT_OF_MEMORY, None
            result = self._get_implementations()[name](*arguments)
            return (Result.CUDA_SUCCESS,) if result is None else (Result.CUDA_SUCCESS, result)

        return call_function

    def _get_implementations(self):
        gpu = self._gpu

        def shift_context_count(delta):
            gpu.context_count += delta
            return "context" if delta > 0 else None

        def end_capture(stream):
            captured_work, gpu.captured_work = gpu.captured_work, None
            return gpu.create_handle(gpu.graphs, captured_work)

        return {
            "cuInit": lambda flags: None,
            "cuDeviceGet": lambda ordinal: ordinal,
            "cuDeviceGetName": lambda length, device: gpu.name.encode().ljust(length, b"\0"),
            "cuDevicePrimaryCtxRetain": lambda device: shift_context_count(1),
            "cuDevicePrimaryCtxRelease": lambda device: shift_context_count(-1),
            "cuCtxPushCurrent": lambda context: gpu.shift_context_depth(1),
            "cuCtxPopCurrent": lambda: gpu.shift_context_depth(-1),
            "cuStreamCreate": lambda flags: gpu.create_handle(gpu.streams, []),
            "cuStreamDestroy": lambda stream: gpu.destroy_handle(gpu.streams, stream),
            "cuStreamSynchronize": gpu.synchronize_stream,
            "cuMemAlloc": lambda size: gpu.create_handle(gpu.memory, np.full(size, 255, np.uint8)),
            "cuMemFree": lambda address: gpu.destroy_handle(gpu.memory, address),
            "cuMemAllocHost": lambda size: gpu.allocate_pinned(size).ctypes.data,
            "cuMemFreeHost": lambda address: gpu.destroy_handle(gpu.pinned, address),
            "cuMemcpyHtoDAsync": lambda device, host, size, stream: gpu.enqueue_copy(stream, host, device, size, True),
            "cuMemcpyDtoHAsync": lambda host, device, size, stream: gpu.enqueue_copy(stream, host, device, size, False),
            "cuStreamBeginCapture": lambda stream, mode: setattr(gpu, "captured_work", []),
            "cuStreamEndCapture": end_capture,
            "cuGraphInstantiate": lambda graph, flags: gpu.create_handle(gpu.graphs, list(gpu.graphs[graph])),
            "cuGraphDestroy": lambda graph: gpu.destroy_handle(gpu.graphs, graph),
            "cuGraphExecDestroy": lambda graph: gpu.destroy_handle(gpu.graphs, graph),
            "cuGraphLaunch": lambda graph, stream: gpu.streams[stream].extend(gpu.graphs[graph]),
        }


def create_pycuda_driver(gpu):
    """pycuda.driver, as its manual describes it: the real one cannot be imported without a GPU."""

    class Error(Exception):
        pass

    class Context:
        def __init__(self):
            gpu.context_count += 1

        def __del__(self):
            gpu.context_count -= 1

        def push(self):
            gpu.shift_context_depth(1)

        @staticmethod
        def pop():
            gpu.shift_context_depth(-1)

    class Stream:
        def __init__(self):
            self.handle = gpu.create_handle(gpu.streams, [])

        def __del__(self):
            del gpu.streams[self.handle]

        def synchronize(self):
            gpu.synchronize_stream(self.handle)

    class Allocation:
        def __init__(self, size):
            if gpu.should_fail("cuMemAlloc"):
                raise Error("cuMemAlloc failed: out of memory")
            self._address = gpu.create_handle(gpu.memory, np.full(size, 255, np.uint8))

        def __int__(self):
            return self._address

        def free(self):
            gpu.destroy_handle(gpu.memory, self._address)

    class PinnedAllocation:
        def __init__(self, size):
            self._array = gpu.allocate_pinned(size)
            self.__array_interface__ = self._array.__array_interface__

        def free(self):
            gpu.destroy_handle(gpu.pinned, self._array.ctypes.data)

        def __del__(self):
            gpu.pinned.pop(self._array.ctypes.data, None)

    def enqueue_copy(host, device, stream, to_device):
        gpu.enqueue_copy(stream.handle, host.ctypes.data, int(device), host.nbytes, to_device)

    return SimpleNamespace(
        Error=Error,
        Context=Context,
        Stream=Stream,
        init=lambda: None,
        Device=lambda ordinal: SimpleNamespace(name=lambda: gpu.name, retain_primary_context=Context),
        mem_alloc=Allocation,
        pagelocked_empty=lambda size, dtype: np.asarray(PinnedAllocation(size)),
        memcpy_htod_async=lambda device, host, stream: enqueue_copy(host, device, stream, True),
        memcpy_dtoh_async=lambda host, device, stream: enqueue_copy(host, device, stream, False),
    )
