"""A Siamese network that classifies pairs (Koch, Zemel and Salakhutdinov 2015; section 4.1 of Yu's review)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.networks.backbones import Backbone
from edgefsl.networks.heads import l2_normalize
from edgefsl.training.methods.base import Method, MethodOptions, TaskState, compute_class_maxima


class SiamesePairs(Method):
    matcher = "siamese"

    def __init__(self, backbone: Backbone, options: MethodOptions) -> None:
        super().__init__(backbone, options)
        # Initialized as an L1 distance, with logit 0 near a cosine of 0.3, to preserve the pretrained metric.
        self.head = nn.Linear(backbone.feature_dim, 1)
        nn.init.constant_(self.head.weight, -20 / backbone.feature_dim**0.5)
        nn.init.constant_(self.head.bias, 18.0)

    def compute_pair_logits(self, queries: Tensor, support: Tensor) -> Tensor:
        """Return logits (T, Q, S) that a query and a support image have the same class: a linear layer on |a − b|."""
        differences = (l2_normalize(queries)[:, :, None] - l2_normalize(support)[:, None]).abs()  # (T, Q, S, D)
        return (differences * self.head.weight).sum(-1) + self.head.bias  # a sum stays in 32 bits under autocast

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        return {"support": support, "support_one_hot": support_one_hot}

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        return compute_class_maxima(self.compute_pair_logits(queries, state["support"]), state["support_one_hot"])

    def compute_loss(self, support: Tensor, support_one_hot: Tensor, queries: Tensor, query_one_hot: Tensor) -> Tensor:
        """Return the binary cross-entropy over all pairs, with equal total weight on positives and negatives."""
        logits = self.compute_pair_logits(queries, support)
        target = (query_one_hot[:, None] * support_one_hot).sum(-1)  # (Q, S)
        pair_weights = (target / target.sum() + (1 - target) / (1 - target).sum()) / 2
        losses = F.binary_cross_entropy_with_logits(logits, target.expand_as(logits), reduction="none")
        return (pair_weights * losses).sum((1, 2)).mean()

    def get_matcher_parameters(self) -> dict[str, Any]:
        return {"pair_weights": self.head.weight[0].tolist()}  # the bias is constant, so it does not affect the ranking
