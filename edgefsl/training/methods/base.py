"""The interface of a few-shot method: fit a support set, then score every query independently.

The first axis of a tensor indexes tasks, so that several tasks share one batch.
Shapes: T tasks, S support images, Q queries, N ways, D features, C channels.
"""

from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.networks.backbones import Backbone
from edgefsl.training.options import RecipeSection

TaskState = dict[str, Tensor]  # everything that a method retains from a support set


class MethodOptions(RecipeSection):
    """The `[method]` section of a recipe."""

    name: str


class Method(nn.Module):
    options_class: ClassVar[type[MethodOptions]] = MethodOptions
    supports_episodic_training: ClassVar[bool] = True
    supports_train_norm: ClassVar[bool] = True  # whether BatchNorm may use batch statistics during episodes

    # How an exported model reproduces `fit_support` and `score_queries`.
    matcher: str | None = None  # the name of the NumPy matcher that ranks classes as this method does
    adapter_kind: ClassVar[Literal["prototypes", "context", "weights"] | None] = None  # how embeddings depend on a task
    requires_unit_embeddings: ClassVar[bool] = False

    def __init__(self, backbone: Backbone, options: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.options = options

    def encode_images(self, images: Tensor) -> Tensor:
        """Compute the task-independent part: (B, H, W, 3) to (B, ...). By default, the embeddings."""
        return self.backbone(images)

    def compute_embeddings(self, state: TaskState, encoded: Tensor) -> Tensor:
        """Return the embeddings (T, B, D) of `encoded` (T, B, ...). Methods with an `adapter_kind` use `state`."""
        return encoded

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        """Fit the encoded `support` (T, S, ...), whose labels are `support_one_hot` (S, N)."""
        raise NotImplementedError

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        """Return scores (T, Q, N) for the encoded `queries` (T, Q, ...). The prediction is their argmax."""
        raise NotImplementedError

    def compute_loss(self, support: Tensor, support_one_hot: Tensor, queries: Tensor, query_one_hot: Tensor) -> Tensor:
        """Return the episode's loss: by default, the cross-entropy against `query_one_hot` (Q, N)."""
        scores = self.score_queries(self.fit_support(support, support_one_hot), queries)
        return -(scores.log_softmax(-1) * query_one_hot).sum(-1).mean()

    def get_matcher_parameters(self) -> dict[str, Any]:
        """Return the learned values that `matcher` needs, as keys of `head` in model.json."""
        return {}

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """Solve one task: `support` images, their `labels` from 0, and `queries` images, to scores (Q, N)."""
        encoded_support = self.encode_images(support)[None]
        state = self.fit_support(encoded_support, F.one_hot(labels).to(self.backbone.mean.dtype))
        return self.score_queries(state, self.encode_images(queries)[None])[0]


def split_episodes(episodes: Tensor, shot_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Split encoded `episodes` (T, N, shot_count + queries, ...) into the arguments of `Method.compute_loss`."""
    support, queries = episodes[:, :, :shot_count], episodes[:, :, shot_count:]
    identity = torch.eye(episodes.shape[1], device=episodes.device)
    support_one_hot, query_one_hot = (identity.repeat_interleave(part.shape[2], 0) for part in (support, queries))
    return support.flatten(1, 2), support_one_hot, queries.flatten(1, 2), query_one_hot


def compute_class_means(values: Tensor, support_one_hot: Tensor) -> Tensor:
    return (support_one_hot / support_one_hot.sum(0)).T @ values  # (T, S, D) to (T, N, D)


def compute_class_maxima(scores: Tensor, support_one_hot: Tensor) -> Tensor:
    return (scores[..., None] + support_one_hot.log()).amax(-2)  # (T, Q, S) to (T, Q, N)
