"""A softmax classifier, fitted to the shots by gradient descent: training's `LastLayer` inner loop, in NumPy."""

import numpy as np

from edgefsl.matchers.metric import Metric
from edgefsl.matchers.rankers import Linear
from edgefsl.matchers.support import SupportSet, l2_normalize


def fit_linear(support: SupportSet) -> tuple[Linear, Metric]:
    weight, feature_mean = support.last_layer or _run_gradient_descent(support)
    weight = support.config.scale * weight
    return Linear(weight, -weight @ feature_mean, uses_normalized_input=True), Metric.create_identity(support)


def _run_gradient_descent(support: SupportSet) -> tuple[np.ndarray, np.ndarray]:
    """Minimize the class-balanced cross-entropy, from zero. Return the weight (classes, D) and feature mean (D,)."""
    config, shots = support.config, l2_normalize(support.class_shots)
    labels = support.groups[: len(shots)]
    shot_weights = (1 / (support.class_count * support.counts[labels])).astype(np.float32)
    feature_mean = shot_weights @ shots
    features = config.scale * (shots - feature_mean)  # (shots, D)
    weight = np.zeros((support.class_count, len(feature_mean)), np.float32)
    for _ in range(config.steps):
        logits = features @ weight.T  # (shots, classes)
        logit_gradients = np.exp(logits - logits.max(axis=1, keepdims=True))
        logit_gradients /= logit_gradients.sum(axis=1, keepdims=True)
        logit_gradients[np.arange(len(labels)), labels] -= 1  # softmax minus one-hot
        weight -= config.rate * (shot_weights[:, None] * logit_gradients).T @ features
    return weight, feature_mean
