from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from edgefsl.matchers.calibrator import FEATURE_COUNT, STATISTIC_COUNT, Calibrator
from edgefsl.matchers.classifier import Classifier
from edgefsl.matchers.config import MatcherConfig
from edgefsl.matchers.metric import Metric
from edgefsl.matchers.support import SupportSet, l2_normalize

DIMENSION, SHOT_COUNT = 400, 5


def generate_family(seed, class_count, class_spread, query_count=20):
    """Return the shots (classes, shots, 3, D) and the queries (classes, queries, D) of classes around one mean."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=DIMENSION) + rng.normal(0, class_spread, (class_count, 1, 1, DIMENSION))
    images = means + rng.normal(0, 0.5, (class_count, SHOT_COUNT + query_count, 1, DIMENSION))
    embeddings = (images + rng.normal(0, 0.3, (*images.shape[:2], 3, DIMENSION))).astype(np.float32)
    return embeddings[:, :SHOT_COUNT], embeddings[:, SHOT_COUNT:, 0]


def build_support(shots):
    return SupportSet(np.concatenate(shots), np.full(len(shots), SHOT_COUNT), len(shots), np.zeros(DIMENSION, "f4"))


def test_the_regression_features_match_their_definitions():
    shots, queries = generate_family(0, 4, 0.4)
    support, queries = build_support(shots), l2_normalize(queries[1])
    scorer = Classifier.fit("prototype", support).open_set_scorer
    features, _ = scorer.compute_features(queries, np.full(len(queries), 1))
    prototypes = l2_normalize(support.prototypes)
    regression = np.linalg.solve(prototypes @ prototypes.T + 0.1 * np.eye(4), prototypes)
    cosines = queries @ prototypes[1]
    deviations = np.linalg.norm((queries - cosines[:, None] * prototypes[1]) @ regression.T, axis=1)
    expected = np.column_stack([cosines - 1, -np.log(1.05 - cosines), queries @ regression[1], -deviations])
    assert features[:, 2:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("class_count", [3, 30], ids=["fewer samples than dimensions", "more samples"])
def test_cosines_are_those_of_the_metric(class_count):
    shots, queries = generate_family(0, class_count, 0.4)
    support, queries = build_support(shots), l2_normalize(queries[0])
    vectors = np.concatenate([support.prototypes[:1], queries])
    gram = Metric.fit_whitening(support).transform_vectors(vectors) @ vectors.T
    features, _ = Classifier.fit("whitened", support).open_set_scorer.compute_features(queries, np.zeros(20, int))
    assert 1 + features[:, 2] == pytest.approx(gram[0, 1:] / np.sqrt(gram[0, 0] * gram.diagonal()[1:]), abs=1e-4)


def test_unrelated_classes_change_no_statistic():
    shots, unrelated = generate_family(0, 3, 0.4)[0], generate_family(1, 30, 0.4)[0]
    alone, mixed = (
        Classifier.fit("prototype", build_support(groups)).open_set_scorer.statistics[:3]
        for groups in (shots, np.concatenate([shots, unrelated]))
    )
    assert alone.shape == (3, STATISTIC_COUNT) and mixed == pytest.approx(alone, abs=1e-4)


def test_the_score_rises_as_a_query_approaches_its_only_class():
    shots, queries = generate_family(0, 2, 1)
    support = build_support(shots[:1])
    fractions = np.linspace(0, 1, 30, dtype=np.float32)[:, None]
    path = fractions * support.prototypes[0] + (1 - fractions) * l2_normalize(queries[1, 0])
    scores = Classifier.fit("whitened", support).classify_embeddings(path)[1]
    assert (np.diff(scores) > 0).all() and scores[0] < 0.5 and 0.99 < scores[-1] < 1


@pytest.mark.parametrize("matcher", ["whitened", "prototype"])
def test_the_calibrator_of_a_model_applies_to_every_matcher(matcher):
    shots, queries = generate_family(0, 3, 0.4)
    output_layer = [[0.0, -50.0]] * FEATURE_COUNT + [[0.0, 0.22]]  # no feature counts, and the logit is 0.22
    calibrator = Calibrator(
        hidden_layer=[[0.0] * (STATISTIC_COUNT + 1)], output_layer=output_layer, feature_means=[0.0] * FEATURE_COUNT
    )
    support = replace(build_support(shots), config=MatcherConfig(stranger_median=0, calibrator=calibrator))
    assert Classifier.fit(matcher, support).classify_embeddings(queries[0])[1] == pytest.approx(1 / (1 + np.exp(-1)))


def test_a_calibrator_of_another_shape_is_rejected():
    record = Calibrator.load_packaged().model_dump()
    with pytest.raises(ValidationError, match="expected layers of the shapes"):
        Calibrator.model_validate(record | {"output_layer": record["output_layer"][1:]})
