"""A Siamese network with the triplet loss (equation 5 of Yu's review), mined as in FaceNet (Schroff et al. 2015)."""

from typing import Literal

import torch
from torch import Tensor

from edgefsl.networks.heads import compute_cosines
from edgefsl.training.methods.base import Method, MethodOptions, TaskState, compute_class_maxima
from edgefsl.training.options import PositiveFloat


class TripletOptions(MethodOptions):
    margin: PositiveFloat = 0.3
    mining: Literal["semi-hard", "random"] = "semi-hard"


class SiameseTriplet(Method):
    options_class = TripletOptions
    matcher = "siamese"
    requires_unit_embeddings = True  # the matcher's Euclidean distance then ranks as the cosine does

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        return {"support": support, "support_one_hot": support_one_hot}

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        return compute_class_maxima(-_compute_squared_distances(queries, state["support"]), state["support_one_hot"])

    def compute_loss(self, support: Tensor, support_one_hot: Tensor, queries: Tensor, query_one_hot: Tensor) -> Tensor:
        """Return the triplet loss. Every query is an anchor; its positive and negative are support images."""
        distances = _compute_squared_distances(queries, support)  # (T, Q, S)
        is_same_class = (query_one_hot[:, None] * support_one_hot).sum(-1).bool()  # (Q, S)
        random_priority = torch.rand_like(distances)
        positive = _select_distance(distances, random_priority, is_same_class)
        if self.options.mining == "random":
            negative = _select_distance(distances, random_priority, ~is_same_class)
        else:  # the nearest negative beyond the positive; failing that, the farthest
            is_semi_hard = ~is_same_class & (distances > positive)
            nearest, farthest = (
                _select_distance(distances, -distances, is_semi_hard),
                _select_distance(distances, distances, ~is_same_class),
            )
            negative = torch.where(is_semi_hard.any(-1, keepdim=True), nearest, farthest)
        return (positive + self.options.margin - negative).relu().mean()  # equation 5


def _compute_squared_distances(queries: Tensor, support: Tensor) -> Tensor:
    """Return the squared distances (T, Q, S) between L2-normalized embeddings."""
    return 2 - 2 * compute_cosines(queries, support).to(queries.dtype)


def _select_distance(distances: Tensor, priority: Tensor, mask: Tensor) -> Tensor:
    return distances.gather(-1, priority.masked_fill(~mask, -torch.inf).argmax(-1, keepdim=True))
