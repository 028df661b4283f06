"""Matching Networks (Vinyals et al. 2016): a query's attention over the support set weights its labels.

This is the form without full context embeddings, whose LSTM would make scores depend on the support set's order.
"""

from typing import Any

from torch import Tensor

from edgefsl.networks.backbones import Backbone
from edgefsl.networks.heads import LogitScale, compute_cosines
from edgefsl.training.methods.base import Method, MethodOptions, TaskState


class MatchingNetwork(Method):
    matcher = "matching"

    def __init__(self, backbone: Backbone, options: MethodOptions) -> None:
        super().__init__(backbone, options)
        self.scale = LogitScale()

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        return {"support": support, "support_one_hot": support_one_hot}

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        """Return the logarithm of the attention summed over every class's support images."""
        attention = self.scale(compute_cosines(queries, state["support"])).log_softmax(-1)  # (T, Q, S)
        return (attention[..., None] + state["support_one_hot"].log()).logsumexp(-2)

    def get_matcher_parameters(self) -> dict[str, Any]:
        return {"scale": self.scale.log.exp().item()}
