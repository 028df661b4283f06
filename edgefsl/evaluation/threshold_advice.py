"""Choosing a tolerance from the scores of labeled images."""

import math
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np

from edgefsl.matchers.classifier import Classifier
from edgefsl.matchers.open_set import TOLERANCE_RANGE
from edgefsl.recognizer import BaseRecognizer
from edgefsl.recognizer.embedding_cache import build_support_set

MIN_HELD_OUT_CLASS_COUNT = 3  # with two, the gallery that remains is too unlike the real one
_MAX_FOLD_COUNT = 10
_SCORE_RESOLUTION = 1e-15  # exceeds the rounding error of 1 - tolerance in float64


def find_max_tolerance(
    unknown_scores: Sequence[float], correct_scores: Sequence[float], false_accept_rate: float
) -> float | None:
    """Return the highest tolerance that labels at most `false_accept_rate` of `unknown_scores`, or None if none does.

    It is rounded down to two significant digits, or to as many as keep the labels of `correct_scores`.
    """
    low, high = TOLERANCE_RANGE
    allowed_count = math.floor(false_accept_rate * len(unknown_scores) + 1e-9)
    if allowed_count >= len(unknown_scores):
        return high
    max_rejected_score = sorted(unknown_scores, reverse=True)[allowed_count]
    if (limit := min(1 - max_rejected_score - _SCORE_RESOLUTION, high)) < low:
        return None
    min_labeled_score = min((score for score in correct_scores if score >= 1 - limit), default=1)
    candidates = (_round_to_digits(limit, digit_count, ROUND_FLOOR) for digit_count in range(2, 7))
    return next((tolerance for tolerance in candidates if 1 - tolerance <= min_labeled_score), limit)


def find_min_tolerance(correct_scores: Sequence[float], false_reject_rate: float) -> float:
    """Return the lowest tolerance that is expected to reject at most `false_reject_rate` of new correct matches.

    A new score is below the k-th lowest of n scores with probability k / (n + 1). With too few scores for that rate,
    the tolerance labels them all. It is rounded up to three significant digits, and is within TOLERANCE_RANGE.
    """
    low, high = TOLERANCE_RANGE
    rank = min(max(math.floor(false_reject_rate * (len(correct_scores) + 1) + 1e-9), 1), len(correct_scores))
    limit = 1 - sorted(correct_scores)[rank - 1] + _SCORE_RESOLUTION
    return min(max(_round_to_digits(limit, 3, ROUND_CEILING), low), high)


def score_held_out_classes(recognizer: BaseRecognizer, embeddings: Mapping[str, Sequence[np.ndarray]]) -> list[float]:
    """Return the score of each of `embeddings`, by class name, in a gallery from which its class is removed."""
    *class_items, (_, background) = recognizer.get_embeddings().get_groups().items()
    names, scores = sorted(embeddings), []
    for fold in range(min(len(names), _MAX_FOLD_COUNT)):
        held_out_names = names[fold::_MAX_FOLD_COUNT]
        groups = [group for name, group in class_items if name not in held_out_names]
        classifier = Classifier.fit(recognizer.matcher, build_support_set(groups, background, recognizer.model))
        queries = np.array([embedding for name in held_out_names for embedding in embeddings[name]])
        scores += classifier.classify_embeddings(queries)[1].tolist()
    return scores


def _round_to_digits(value: float, digit_count: int, rounding: str) -> float:
    return float(Context(prec=digit_count, rounding=rounding).create_decimal(repr(float(value))))
