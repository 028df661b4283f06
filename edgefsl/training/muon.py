"""Muon (Jordan and others 2024) for convolutions: Nesterov momentum, with each kernel's update orthogonalized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of x, x³ and x⁵, applied to each singular value
_NEWTON_SCHULZ_ITERATION_COUNT = 4


def is_kernel(parameter: Tensor) -> bool:
    return parameter.ndim == 4


class Muon(torch.optim.Optimizer):
    """A kernel moves by `lr` times its own norm, and has no weight decay. Other parameters follow SGD.

    `torch.optim.Muon` accepts only matrices, and needs a second optimizer for the other parameters.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * self._compute_update(parameter, parameter.grad, group["weight_decay"])

    def _compute_update(self, parameter: Tensor, gradient: Tensor, weight_decay: float) -> Tensor:
        if not is_kernel(parameter):
            gradient = gradient + weight_decay * parameter
        if "velocity" not in self.state[parameter]:
            self.state[parameter]["velocity"] = torch.zeros_like(parameter)
        velocity = self.state[parameter]["velocity"]
        update = gradient + _MOMENTUM * velocity.mul_(_MOMENTUM).add_(gradient)
        if not is_kernel(parameter):
            return update
        return orthogonalize_matrix(update.flatten(1)).view(parameter.shape) * _compute_norm(parameter)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return a matrix of norm 1 with the singular vectors of `matrix`, and roughly equal singular values."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / _compute_norm(matrix)
    for _ in range(_NEWTON_SCHULZ_ITERATION_COUNT):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix / _compute_norm(matrix)


def _compute_norm(tensor: Tensor) -> Tensor:
    """Return the Frobenius norm. Its floor gives a zero gradient a zero update."""
    return tensor.contiguous().norm().clamp_min(1e-12)
