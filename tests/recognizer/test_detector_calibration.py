import numpy as np
import pytest

from edgefsl.matchers.classifier import Classifier
from edgefsl.recognizer.detector.calibration import calibrate_classifier
from edgefsl.recognizer.embedding_cache import build_support_set


def fit_classifiers(model, class_spread, shot_count):
    """Return a plain and a calibrated classifier of 4 classes, and new samples of those classes."""
    rng, dimension = np.random.default_rng(0), len(model.center)
    means = rng.normal(0, 1, dimension) + rng.normal(0, class_spread, (4, 1, 1, dimension))
    shots = means + rng.normal(0, 0.8, (4, shot_count + 20, 1, dimension))
    embeddings = (model.center + shots + rng.normal(0, 0.2, (4, shot_count + 20, 3, dimension))).astype(np.float32)
    classes = [{str(index): shot for index, shot in enumerate(group[:shot_count])} for group in embeddings]
    classifier = Classifier.fit("whitened", build_support_set(classes, {}, model))
    queries = embeddings[:, shot_count:, 0].reshape(-1, dimension)
    return classifier, calibrate_classifier(classifier, classes, model, "whitened"), queries


def test_similar_classes_get_their_labels_and_unrelated_queries_still_get_none(fast_model):
    plain, calibrated, queries = fit_classifiers(fast_model, 0.27, 6)
    assert (plain.classify_embeddings(queries)[1] >= 0.85).mean() < 0.5
    assert (calibrated.classify_embeddings(queries)[1] >= 0.85).mean() > 0.8
    unrelated = np.random.default_rng(1).standard_normal(queries.shape, np.float32)
    assert calibrated.classify_embeddings(unrelated)[1].max() < 0.85


def test_the_shift_never_labels_a_score_below_07(fast_model):
    plain, calibrated, queries = fit_classifiers(fast_model, 0.2, 6)
    is_labeled = calibrated.classify_embeddings(queries)[1] >= 0.85
    assert 0 < is_labeled.mean() < 0.8 and plain.classify_embeddings(queries)[1][is_labeled].min() > 0.69


@pytest.mark.parametrize(("class_spread", "shot_count"), [(2, 6), (0.2, 1)])
def test_distinct_classes_or_too_few_shots_leave_the_score_as_it_is(fast_model, class_spread, shot_count):
    plain, calibrated, _ = fit_classifiers(fast_model, class_spread, shot_count)
    assert calibrated.open_set_scorer.median == plain.open_set_scorer.median
