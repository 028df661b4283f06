"""CAVIA (Zintgraf et al. 2019): the inner loop adapts only a context vector, which modulates the backbone.

The paper's classifier is fixed at five classes. Here it is initialized per task, and optimized with the context.
"""

from typing import Any

from torch import Tensor, nn

from edgefsl.networks.backbones import Backbone
from edgefsl.networks.heads import apply_film
from edgefsl.training.methods.base import Method, TaskState
from edgefsl.training.methods.inner_loop import InnerLoopOptions, LinearClassifier
from edgefsl.training.options import PositiveFloat, PositiveInt


class CaviaOptions(InnerLoopOptions):
    inner_lr: PositiveFloat = 1.0
    context: PositiveInt = 100
    layer: PositiveInt = 3


class Cavia(Method):
    options_class = CaviaOptions
    matcher = "linear"
    adapter_kind = "context"
    supports_train_norm = False

    def __init__(self, backbone: Backbone, options: CaviaOptions) -> None:
        super().__init__(backbone, options)
        self.to_film = nn.Linear(options.context, 2 * backbone.get_modulation_channels(options.layer), bias=False)
        nn.init.normal_(self.to_film.weight, std=0.15 / options.context**0.5)  # stable at inner_lr = 1
        self.last_layer = LinearClassifier(options)

    def encode_images(self, images: Tensor) -> Tensor:
        return self.backbone.forward_to_layer(images, self.options.layer)

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        initial_state = {"context": self.to_film.weight.new_zeros(len(support), self.options.context)}  # (T, context)
        return self.last_layer.fit_support(
            lambda values: self.compute_embeddings(values, support), support_one_hot, initial_state
        )

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        return self.last_layer(state, self.compute_embeddings(state, queries))

    def compute_embeddings(self, state: TaskState, encoded: Tensor) -> Tensor:
        task_count, image_count = encoded.shape[:2]
        film_parameters = (
            self.to_film(state["context"])[:, None].expand(-1, image_count, -1).flatten(0, 1)
        )  # (T × images, 2C)

        def modulate_layer(layer: int, feature_map: Tensor) -> Tensor:
            return apply_film(feature_map, film_parameters) if layer == self.options.layer else feature_map

        return self.backbone(encoded.flatten(0, 1), modulate_layer, self.options.layer).reshape(
            task_count, image_count, -1
        )

    def get_matcher_parameters(self) -> dict[str, Any]:
        return self.last_layer.get_matcher_parameters()
