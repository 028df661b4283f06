"""Matching Networks (Vinyals et al., 2016): softmax attention over the shots by cosine, summed for each class."""

from edgefsl.matchers.metric import Metric
from edgefsl.matchers.rankers import Attention
from edgefsl.matchers.support import SupportSet, l2_normalize


def fit_attention(support: SupportSet) -> tuple[Attention, Metric]:
    weight = support.config.scale * l2_normalize(support.class_shots)
    return Attention(weight, support.starts[: support.class_count]), Metric.create_identity(support)
