"""The transfer-learning baseline (Chen et al. 2019): pretrain, freeze, and fit a linear classifier to the support."""

from typing import Any

from torch import Tensor

from edgefsl.networks.backbones import Backbone
from edgefsl.training.methods.base import Method, TaskState
from edgefsl.training.methods.inner_loop import LinearClassifier, LinearClassifierOptions
from edgefsl.training.options import PositiveInt


class BaselineOptions(LinearClassifierOptions):
    inner_steps: PositiveInt = 20


class Baseline(Method):
    options_class = BaselineOptions
    matcher = "linear"
    supports_episodic_training = False
    supports_train_norm = False

    def __init__(self, backbone: Backbone, options: BaselineOptions) -> None:
        super().__init__(backbone, options)
        self.last_layer = LinearClassifier(options)

    def fit_support(self, support: Tensor, support_one_hot: Tensor) -> TaskState:
        return self.last_layer.fit_support(lambda _: support, support_one_hot)

    def score_queries(self, state: TaskState, queries: Tensor) -> Tensor:
        return self.last_layer(state, queries)

    def get_matcher_parameters(self) -> dict[str, Any]:
        return self.last_layer.get_matcher_parameters()
