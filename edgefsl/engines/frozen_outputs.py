"""Compare the outputs of two runs of a frozen recognizer.

`nearest`, `score` and `label` are discontinuous in the embedding: at a near tie, rounding selects another class. So
the continuous output, `scores`, is compared with the reference, and each decision with the values it is computed from.
"""

from collections.abc import Mapping

import numpy as np

from edgefsl.engines.comparison import measure_relative_error, require_equal, require_same_layout, require_tolerance
from edgefsl.errors import ModelError
from edgefsl.graph.tensors import Precision

DECISION_OUTPUTS = ("nearest", "score", "label")
_MIN_SCORE = 1e-4  # FP16 has no relative precision below about this
_MIN_LOGIT_DEVIATION = 1.0
_FP16_RESOLUTION = 1e-3  # TensorRT 8 may compare values in FP16 and write them in FP32
_MAX_VETO_MISMATCH_FRACTION = 0.25


def compare_decisions(
    actual: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
    threshold: float,
    precision: Precision,
    description: str,
) -> float:
    """Check `DECISION_OUTPUTS`, given that `scores` agrees. Return the relative error of `score`."""
    require_same_layout(actual, expected, description)
    class_scores, nearest, score = actual["scores"], actual["nearest"], actual["score"]  # (N, classes), (N,), (N,)

    max_scores = class_scores.max(axis=1, keepdims=True)
    is_maximum = class_scores >= max_scores - _FP16_RESOLUTION * np.abs(max_scores)
    is_selected = np.arange(class_scores.shape[1]) == nearest[:, None]
    expected_nearest = np.where((is_maximum & is_selected).any(axis=1), nearest, class_scores.argmax(axis=1))
    require_equal("nearest", nearest, expected_nearest, description)

    same_class = nearest == expected["nearest"]
    error = _measure_score_error(score[same_class], expected["score"][same_class], description)
    require_tolerance("score", error, precision, description)

    is_decided = np.abs(score - threshold) > _FP16_RESOLUTION
    expected_label = np.where(score >= threshold, nearest, -1)
    require_equal("label", actual["label"][is_decided], expected_label[is_decided], description)
    return error


def _measure_score_error(actual: np.ndarray, expected: np.ndarray, description: str) -> float:
    """Compare logits, because synthetic probes are unknown to any gallery and all score near 0."""
    if not len(expected):
        raise ModelError(f"{description}: the output 'nearest' differs on every probe image.")
    # A background shot that is nearer than the class sets the score to 0, so a near tie with one is discontinuous too.
    veto_differs = (actual == 0) != (expected == 0)
    if np.count_nonzero(veto_differs) <= _MAX_VETO_MISMATCH_FRACTION * len(expected):
        actual, expected = actual[~veto_differs], expected[~veto_differs]
    if actual.min() < 0 or actual.max() > 1:
        raise ModelError(
            f"{description}: expected the output 'score' from 0 to 1, got {actual.min()} to {actual.max()}."
        )
    return measure_relative_error(_compute_logits(actual), _compute_logits(expected), _MIN_LOGIT_DEVIATION)


def _compute_logits(scores: np.ndarray) -> np.ndarray:
    clipped = scores.astype(np.float64).clip(_MIN_SCORE, 1 - _MIN_SCORE)
    return np.log(clipped / (1 - clipped))
