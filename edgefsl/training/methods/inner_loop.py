"""Gradient steps on the support set, shared by the baseline, MAML, CAVIA and the Inner methods."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from edgefsl.networks.heads import LogitScale, l2_normalize
from edgefsl.training.methods.base import MethodOptions, TaskState, compute_class_means
from edgefsl.training.options import PositiveFloat, PositiveInt


class LinearClassifierOptions(MethodOptions):
    inner_steps: PositiveInt = 5
    last_layer_lr: PositiveFloat = 0.1


class InnerLoopOptions(LinearClassifierOptions):
    inner_lr: PositiveFloat = 0.01
    inner_clip: PositiveFloat = 1.0
    first_order: bool = False


class LinearClassifier(nn.Module):
    """A linear classifier that is fitted per task.

    Zero initialization supports any number and order of classes. Its inputs are L2-normalized and centered on the mean
    of the task's prototypes, which keeps gradient descent stable when the classes are similar.
    """

    def __init__(self, options: LinearClassifierOptions) -> None:
        super().__init__()
        self.options = options
        self.scale = LogitScale(10.0)

    def forward(self, state: TaskState, embeddings: Tensor) -> Tensor:
        return self.scale(l2_normalize(embeddings) - state["center"]) @ state["weight"].transpose(-1, -2)

    def fit_support(
        self, embed_support: Callable[[TaskState], Tensor], support_one_hot: Tensor, adapted: TaskState | None = None
    ) -> TaskState:
        """Minimize the support loss over this layer's weight and the tensors (T, ...) in `adapted`.

        `embed_support` maps those tensors to the support embeddings (T, S, D). Every step is differentiable.
        """
        options, adapted = self.options, adapted or {}
        is_differentiable = torch.is_grad_enabled() and not getattr(options, "first_order", False)
        with torch.set_grad_enabled(is_differentiable):
            means = compute_class_means(l2_normalize(embed_support(adapted)), support_one_hot).to(
                self.scale.log.dtype
            )  # (T, N, D)
        center = {"center": means.mean(1, keepdim=True)}
        target_weights = support_one_hot / support_one_hot.sum(0) / support_one_hot.shape[1]  # class-balanced

        def compute_support_loss(values: TaskState) -> Tensor:
            return -(self(values | center, embed_support(values)).log_softmax(-1) * target_weights).sum()

        weight = torch.zeros_like(means)
        for _ in range(options.inner_steps):
            with torch.set_grad_enabled(is_differentiable):
                gradients = torch.func.grad(compute_support_loss)(adapted | {"weight": weight})
            weight = weight - options.last_layer_lr * gradients.pop("weight")
            if isinstance(options, InnerLoopOptions):
                adapted = _apply_clipped_gradients(adapted, gradients, options)
        return adapted | center | {"weight": weight}

    def get_matcher_parameters(self) -> dict[str, Any]:
        return {
            "scale": self.scale.log.exp().item(),
            "steps": self.options.inner_steps,
            "rate": self.options.last_layer_lr,
        }


def _apply_clipped_gradients(values: TaskState, gradients: TaskState, options: InnerLoopOptions) -> TaskState:
    """Take one gradient descent step, with every task's gradient norm clipped to `options.inner_clip`."""
    flat_gradients = torch.cat([gradient.flatten(1) for gradient in gradients.values()], dim=1)  # (T, all values)
    norm = flat_gradients.square().sum(1, keepdim=True).clamp(min=options.inner_clip**2).sqrt()
    updates = (flat_gradients * (options.inner_lr * options.inner_clip / norm)).split(
        [gradient[0].numel() for gradient in gradients.values()], 1
    )
    return {
        name: values[name] - update.view(values[name].shape) for name, update in zip(gradients, updates, strict=True)
    }
