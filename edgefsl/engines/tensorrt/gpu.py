"""The CUDA operations that an engine needs: a context, one stream, pinned memory and, if supported, CUDA graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class Buffer:
    host: np.ndarray  # pinned bytes
    device: Any  # a GPU allocation of the same size; int(device) is its address


class Gpu(Protocol):
    """The first visible GPU. Every method but `close` requires `activate_context`. Failures raise ModelError."""

    name: str
    library: str
    stream: int
    has_graphs: bool

    def activate_context(self) -> AbstractContextManager[None]:
        """Make the primary context, which TensorRT shares, current on the calling thread."""

    def allocate_buffer(self, size: int) -> Buffer: ...

    def free_buffer(self, buffer: Buffer) -> None: ...

    def copy_to_device(self, buffer: Buffer, size: int) -> None: ...

    def copy_to_host(self, buffer: Buffer, size: int) -> None: ...

    def synchronize_stream(self) -> None: ...

    def capture_graph(self, enqueue_work: Callable[[], None]) -> Any:
        """Capture the operations that `enqueue_work` enqueues on the stream as a CUDA graph, without running them."""

    def launch_graph(self, graph: Any) -> None: ...

    def destroy_graph(self, graph: Any) -> None: ...

    def close(self) -> None: ...
