"""Constant tensors that a forward pass creates, so that tracing records each as one constant."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def create_constant(values: Any, device: torch.device) -> Tensor:
    """`values` holds numbers, or lists of them. A GPU's copy is cached, because a CUDA graph cannot upload it."""
    if device.type == "cpu":
        return torch.tensor(values)
    return _upload_constant(tuple(tuple(row) if isinstance(row, list) else row for row in values), device)


@cache
@torch.inference_mode(False)
def _upload_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)
