"""Prototypical Networks (Snell, Swersky and Zemel 2017). Equations are those of Yu, A Review of Few-shot Learning."""

from typing import Any, Literal

from torch import Tensor

from edgefsl.networks.backbones import Backbone
from edgefsl.networks.heads import LogitScale, compute_cosines
from edgefsl.training.methods.base import Method, MethodOptions, TaskState, compute_class_means


class ProtoNetOptions(MethodOptions):
    distance: Literal["cosine", "euclidean"] = "cosine"


class ProtoNet(Method):
    options_class = ProtoNetOptions

    def __init__(self, backbone: Backbone, options: ProtoNetOptions) -> None:
        super().__init__(backbone, options)
        self.matcher = "prototype-cosine" if options.distance == "cosine" else "prototype"
        # At unit variance a squared distance is about 2D (1 − cosine), so both start at the same temperature.
        self.scale = LogitScale() if options.distance == "cosine" else LogitScale(3 / backbone.feature_dim)

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        return {"prototypes": compute_class_means(support, support_one_hot)}  # equation 9

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        """Return −d of equation 10. The inherited loss is equation 11."""
        if self.options.distance == "cosine":
            return self.scale(compute_cosines(queries, state["prototypes"]))
        differences = queries[:, :, None] - state["prototypes"][:, None]  # (T, Q, N, D)
        return -self.scale(differences.square().sum(-1))

    def get_matcher_parameters(self) -> dict[str, Any]:
        return {"scale": self.scale.log.exp().item()}
