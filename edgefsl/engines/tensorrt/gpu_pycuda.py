"""The `Gpu` implementation on pycuda, which has no CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from edgefsl.engines.tensorrt.gpu import Buffer
from edgefsl.errors import ModelError


class PycudaGpu:
    library, has_graphs = "pycuda", False

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        with self._translate_errors():
            driver.init()
            device = driver.Device(0)
            self.name, self._context = device.name(), device.retain_primary_context()
        with self.activate_context():
            self._stream = driver.Stream()
        self.stream = int(self._stream.handle)

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        with self._translate_errors():
            self._context.push()
            try:
                yield
            finally:
                self._driver.Context.pop()

    def allocate_buffer(self, size: int) -> Buffer:
        return Buffer(self._driver.pagelocked_empty(size, np.uint8), self._driver.mem_alloc(size))

    def free_buffer(self, buffer: Buffer) -> None:
        buffer.host.base.free()  # type: ignore[union-attr]
        buffer.device.free()

    def copy_to_device(self, buffer: Buffer, size: int) -> None:
        self._driver.memcpy_htod_async(buffer.device, buffer.host[:size], self._stream)

    def copy_to_host(self, buffer: Buffer, size: int) -> None:
        self._driver.memcpy_dtoh_async(buffer.host[:size], buffer.device, self._stream)

    def synchronize_stream(self) -> None:
        self._stream.synchronize()

    def capture_graph(self, enqueue_work: Callable[[], None]) -> NoReturn:
        raise ModelError("pycuda has no CUDA graphs.")

    launch_graph = destroy_graph = capture_graph

    def close(self) -> None:
        with self.activate_context():
            del self._stream  # pycuda destroys a stream, and releases a context, with the last reference to it
        del self._context

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self._driver.Error as error:
            raise ModelError(f"CUDA failed: {error}") from None
