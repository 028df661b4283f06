"""The forward and backward pass of a training step.

On a GPU it is captured once as a CUDA graph and replayed, because kernel launches dominate for small networks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from edgefsl.errors import EdgeFSLError


class BackwardPass:
    """A call stores the gradients of `compute_loss` in the parameters of `module`, and returns the loss."""

    def __init__(self, module: nn.Module, compute_loss: Callable[..., Tensor], use_cuda_graph: bool) -> None:
        self.module, self.compute_loss, self.use_cuda_graph = module, compute_loss, use_cuda_graph
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *batch: Any) -> Tensor:
        if not self.use_cuda_graph:
            return self._compute_gradients(*batch)
        if self.graph is None:
            self.graph = self._capture_graph(batch)
        for static_input, tensor in zip(self.static_inputs, batch, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()
        return self.static_loss

    def _compute_gradients(self, *batch: Any) -> Tensor:
        self.module.zero_grad()
        loss = self.compute_loss(*batch)
        loss.backward()
        return loss.detach()

    def _capture_graph(self, batch: tuple[Tensor, ...]) -> "torch.cuda.CUDAGraph":
        self.static_inputs = [tensor.clone() for tensor in batch]
        saved_buffers = [buffer.clone() for buffer in self.module.buffers()]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # The warm-up pass must not change the RNG state or the buffers, or a resumed run would differ.
        with torch.random.fork_rng([batch[0].device]):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._compute_gradients(*self.static_inputs)
            try:
                with torch.cuda.graph(graph, stream=stream):
                    self.static_loss = self._compute_gradients(*self.static_inputs)
            except RuntimeError as error:
                raise EdgeFSLError(
                    f"The step cannot be captured as a CUDA graph ({error}). Try --set cuda_graph=false."
                ) from None
        for buffer, saved_buffer in zip(self.module.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved_buffer)
        return graph
