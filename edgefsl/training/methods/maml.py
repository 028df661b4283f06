"""Model-Agnostic Meta-Learning (Finn, Abbeel and Levine 2017). Equations are those of Yu's review.

The backbone's weights are the initialisation Φ. The inherited loss, taken after the inner steps, is equation 7.
"""

from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from edgefsl.networks.backbones import Backbone
from edgefsl.training.methods.base import Method, TaskState
from edgefsl.training.methods.inner_loop import InnerLoopOptions, LinearClassifier

BACKBONE_PREFIX = "backbone."


class Maml(Method):
    options_class = InnerLoopOptions
    matcher = "linear"
    adapter_kind = "weights"
    supports_train_norm = False

    def __init__(self, backbone: Backbone, options: InnerLoopOptions) -> None:
        super().__init__(backbone, options)
        self.last_layer = LinearClassifier(options)

    def encode_images(self, images: Tensor) -> Tensor:
        frozen_layer_count = self.backbone.frozen_layer_count  # the later layers depend on the task
        return self.backbone.forward_to_layer(images, frozen_layer_count) if frozen_layer_count else images

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        initial_state: TaskState = {
            BACKBONE_PREFIX + name: weight.expand(len(support), *weight.shape)  # (T, ...): a copy of Φ for each task
            for name, weight in self.backbone.named_parameters()
            if weight.requires_grad
        }
        return self.last_layer.fit_support(
            lambda weights: self.compute_embeddings(weights, support), support_one_hot, initial_state
        )  # equation 8

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        return self.last_layer(state, self.compute_embeddings(state, queries))

    def compute_embeddings(self, state: TaskState, encoded: Tensor) -> Tensor:
        """Embed `encoded` (T, B, ...) with the per-task backbone weights in `state`."""
        weights_by_task = {
            name.removeprefix(BACKBONE_PREFIX): value.unbind()
            for name, value in state.items()
            if name.startswith(BACKBONE_PREFIX)
        }
        embeddings = []
        for task_index, batch in enumerate(encoded):
            weights = {name: values[task_index] for name, values in weights_by_task.items()}
            embeddings.append(
                functional_call(self.backbone, weights, batch, {"start_layer": self.backbone.frozen_layer_count})
            )
        return torch.stack(embeddings)

    def get_matcher_parameters(self) -> dict[str, Any]:
        return self.last_layer.get_matcher_parameters()
