"""Device selection, transfers to the device, and collective operations under `torchrun`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from edgefsl.errors import InputError


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise InputError(f"There is no device {name}. Give --device one of auto, {', '.join(available)}.")
    if name != "cpu":
        torch.cuda.set_device(name)
    return torch.device(name)


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def uses_bfloat16(precision_name: str, device: torch.device) -> bool:
    if precision_name == "auto":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return precision_name == "bfloat16"


def create_autocast(device: torch.device, bfloat16: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=bfloat16, cache_enabled=False)  # CUDA graphs forbid it


def move_to_device(module: nn.Module, device: torch.device) -> None:
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` asynchronously."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def get_memory_budget(device: torch.device) -> int:
    """Return the maximum size, in bytes, of one cache of images or features on `device`."""
    return torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 2**31


@torch.no_grad()
def embed_in_batches(network: nn.Module, images: Tensor) -> Tensor:
    """Return the embeddings (N, D) of `images`. Switches `network` to evaluation mode."""
    network.eval()
    batch_size = 256 if images.is_cuda else 16  # small batches stay in a CPU's cache
    return torch.cat([network(batch).float() for batch in images.split(batch_size)])


def create_embedder(network: nn.Module, device: torch.device) -> Callable[[np.ndarray], np.ndarray]:
    """Return `embed_in_batches` as a function of arrays."""
    return lambda images: embed_in_batches(network, torch.tensor(images, device=device)).cpu().numpy()


class ImageStore:
    """A split's images: resident on the GPU if they fit the memory budget, otherwise copied per batch."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array, self.device = array, device
        self.resident = (
            torch.tensor(array, device=device)
            if device.type == "cuda" and array.nbytes < get_memory_budget(device)
            else None
        )

    def __getitem__(self, indices: np.ndarray) -> Tensor:
        if self.resident is None:
            return copy_to_device(self.array[indices], self.device)
        return self.resident[copy_to_device(indices, self.device)]


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank under `torchrun`. Replaces DistributedDataParallel, which does not support inner loops."""

    rank: int = 0
    world_size: int = 1

    def average_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one all-reduce."""
        if self.world_size == 1 or not tensors:
            return
        flattened = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flattened)
        for tensor, total in zip(tensors, flattened.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape) / self.world_size)

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its value on rank 0."""
        for tensor in tensors if self.world_size > 1 else ():
            contiguous = tensor.contiguous()
            dist.broadcast(contiguous, 0)
            tensor.copy_(contiguous)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[DistributedContext]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext()
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
