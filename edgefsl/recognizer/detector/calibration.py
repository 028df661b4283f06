"""Calibrating the open-set score of crops to a gallery of labeled scenes.

Among similar classes that vary much, such as playing cards, the calibrator holds the tolerance by rejecting most
correct crops, so counts come out too low. A bounded shift trades false accepts for recall in such a gallery. Shots from
labeled scenes are independent samples of what the detector will see, and cross-validation sets the shift. The frames of
one take are not independent, and close-up photos are not such samples, so neither calibrates the score.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgefsl.matchers.classifier import Classifier
from edgefsl.matchers.open_set import DEFAULT_TOLERANCE
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer.embedding_cache import EmbeddingsByDigest, build_support_set

_TARGET_MISS_RATE = 0.1  # of the held-out shots with a correct nearest class, at the default tolerance
_MAX_SHIFT = 0.9  # in units of the score's scale: a score of 0.7 then counts as 0.85
_FOLD_COUNT, _MIN_HELD_OUT_COUNT = 3, 6
_MAX_CLASS_COUNT, _MAX_SHOT_COUNT = 24, 6  # bound the cost; the second is for each class


def calibrate_classifier(
    classifier: Classifier, scene_classes: Sequence[EmbeddingsByDigest], model: EmbeddingModel, matcher: str
) -> Classifier:
    """Return `classifier` with higher scores, if its held-out shots require them. It never lowers a score.

    `scene_classes` holds each class's shots from labeled scenes.
    """
    logits, scorer = _cross_validate_logits(scene_classes, model, matcher), classifier.open_set_scorer
    if len(logits) < _MIN_HELD_OUT_COUNT:
        return classifier
    threshold_logit = scorer.median + scorer.scale * math.log(1 / DEFAULT_TOLERANCE - 1)
    shift = np.clip(threshold_logit - np.quantile(logits, _TARGET_MISS_RATE), 0, _MAX_SHIFT * scorer.scale)
    return replace(classifier, open_set_scorer=replace(scorer, median=scorer.median - float(shift)))


def _cross_validate_logits(classes: Sequence[EmbeddingsByDigest], model: EmbeddingModel, matcher: str) -> list[float]:
    """Return the open-set logits of the held-out shots whose nearest class is their own."""
    classes = [group for group in classes if group][:_MAX_CLASS_COUNT]
    digests = [sorted(group)[:_MAX_SHOT_COUNT] for group in classes]
    logits: list[float] = []
    for fold in range(_FOLD_COUNT):
        held_out = [group[fold::_FOLD_COUNT] if len(group) > 1 else [] for group in digests]
        labels = [index for index, group in enumerate(held_out) for _ in group]
        if not labels or (model.adaptation and model.adaptation.last_layer):  # that layer has seen every shot
            continue
        support = [
            {digest: group[digest] for digest in selected if digest not in excluded}
            for group, selected, excluded in zip(classes, digests, held_out, strict=True)
        ]
        classifier = Classifier.fit(matcher, build_support_set(support, {}, model))
        queries = [classes[index][digest][0] for index, group in enumerate(held_out) for digest in group]
        normalized, indices = classifier.rank_classes(np.array(queries, np.float32))
        logits += classifier.open_set_scorer.compute_logits(normalized, indices)[indices == labels].tolist()
    return logits
