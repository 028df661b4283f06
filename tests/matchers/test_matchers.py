from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefsl.matchers.classifier import MATCHERS, Classifier
from edgefsl.matchers.config import MatcherConfig
from edgefsl.matchers.diversity import count_distinct_views, find_outliers, sample_farthest_points
from edgefsl.matchers.metric import Metric
from edgefsl.matchers.open_set import TOLERANCE_RANGE, convert_tolerance_to_threshold
from edgefsl.matchers.support import SupportSet, l2_normalize

AUGMENTATION_COUNT = 3
seeded = settings(derandomize=True, deadline=None, max_examples=20)
seeds, shot_counts = st.integers(0, 999), st.lists(st.integers(1, 8), min_size=1, max_size=6)


def generate_clusters(seed, counts, dimension=48, background_count=0):
    """Return a support set of well-separated groups, and each group's true mean."""
    rng, counts = np.random.default_rng(seed), np.array([*counts] + [1] * background_count)
    means = rng.normal(size=(len(counts), dimension)).astype(np.float32)
    embeddings = np.repeat(means, counts, axis=0)[:, None] + 0.2 * rng.normal(
        size=(counts.sum(), AUGMENTATION_COUNT, dimension)
    )
    return SupportSet(
        embeddings.astype(np.float32), counts, len(counts) - background_count, np.zeros(dimension, np.float32)
    ), means


def compute_scatter(normalized, groups):
    residuals = np.concatenate(
        [normalized[groups == group] - normalized[groups == group].mean((0, 1)) for group in set(groups)]
    )
    return np.einsum("svd,sve->de", residuals, residuals)


@pytest.mark.parametrize("dimension", [12, 200], ids=["more samples than dimensions", "fewer samples"])
def test_whitening_is_the_inverse_of_the_shrunk_scatter(dimension):
    support, _ = generate_clusters(0, [4, 2, 5], dimension)
    scatter = compute_scatter(l2_normalize(support.embeddings.astype(float)), support.groups)
    ridge = 0.5 * np.trace(scatter) / dimension
    expected = ridge * np.linalg.inv(scatter + ridge * np.eye(dimension))
    assert np.allclose(Metric.fit_whitening(support).transform_vectors(np.eye(dimension)), expected, atol=1e-4)


@pytest.mark.parametrize(("counts", "dimension"), [([2], 200), ([4, 2, 5], 200), ([4, 2, 5], 12), ([30, 30], 400)])
def test_held_out_cosines_equal_a_refit_without_the_shot(counts, dimension):
    support, _ = generate_clusters(1, counts, dimension)
    metric, normalized, expected = Metric.fit_whitening(support), l2_normalize(support.embeddings.astype(float)), []
    for shot, group in enumerate(support.groups):
        remaining, groups = np.delete(normalized, shot, axis=0), np.delete(support.groups, shot)
        pair = np.stack([normalized[shot, 0], remaining[groups == group].mean((0, 1))])
        gram = pair @ np.linalg.solve(compute_scatter(remaining, groups) + metric.ridge * np.eye(dimension), pair.T)
        expected.append(gram[0, 1] / np.sqrt(gram[0, 0] * gram[1, 1]))
    assert np.allclose(metric.compute_held_out_cosines(support), expected, atol=1e-3)


def test_the_approximations_for_a_large_gallery_change_scores_little(monkeypatch):
    support, means = generate_clusters(3, [10] * 60, dimension=64)
    queries = (means + np.random.default_rng(0).normal(0, 0.25, means.shape)).astype(np.float32)
    approximate = Classifier.fit("whitened", support).classify_embeddings(queries)
    monkeypatch.setattr("edgefsl.matchers.metric.MAX_SAMPLES_PER_DIMENSION", 1000)
    exact = Classifier.fit("whitened", support).classify_embeddings(queries)
    assert np.array_equal(approximate[0], exact[0])
    assert 0 < np.abs(approximate[1] - exact[1]).max() < 0.01


@pytest.mark.parametrize("matcher", MATCHERS)
def test_each_matcher_ranks_by_its_definition(matcher):
    support, _ = generate_clusters(2, [3, 1, 4, 2], background_count=2)
    queries = np.random.default_rng(0).normal(size=(200, 48)).astype(np.float32)
    shots, groups = support.embeddings[:10, 0], support.groups[:10]
    means = np.stack([shots[groups == group].mean(axis=0) for group in range(4)])
    scatter = compute_scatter(l2_normalize(support.embeddings), support.groups)
    whitening = np.linalg.cholesky(np.linalg.inv(scatter + 0.5 * np.trace(scatter) / 48 * np.eye(48)))
    prototypes = np.stack([l2_normalize(support.embeddings[:10][groups == group]).mean((0, 1)) for group in range(4)])
    prototype_mean = prototypes.mean(axis=0)
    expected = {
        "whitened": (
            l2_normalize((l2_normalize(queries) - prototype_mean) @ whitening)
            @ l2_normalize((prototypes - prototype_mean) @ whitening).T
        ).argmax(axis=1),
        "prototype": np.linalg.norm(queries[:, None] - means, axis=2).argmin(axis=1),
        "prototype-cosine": (l2_normalize(queries) @ l2_normalize(means).T).argmax(axis=1),
        "siamese": groups[np.linalg.norm(queries[:, None] - shots, axis=2).argmin(axis=1)],
        "matching": (np.exp(10 * l2_normalize(queries) @ l2_normalize(shots).T) @ np.eye(4)[groups]).argmax(axis=1),
    }
    if matcher == "linear":  # one step from zero makes each weight proportional to the centered class mean
        support = replace(support, config=MatcherConfig(steps=1))
        means = np.stack([l2_normalize(shots)[groups == group].mean(axis=0) for group in range(4)])
        expected[matcher] = ((l2_normalize(queries) - means.mean(axis=0)) @ (means - means.mean(axis=0)).T).argmax(
            axis=1
        )
    assert np.array_equal(Classifier.fit(matcher, support).classify_embeddings(queries)[0], expected[matcher])


@pytest.mark.parametrize("matcher", MATCHERS)
@seeded
@given(seeds, shot_counts, st.integers(0, 3))
def test_known_classes_are_accepted_and_unknown_classes_and_background_are_rejected(
    matcher, seed, counts, background_count
):
    support, means = generate_clusters(seed, counts, background_count=background_count)
    unknown_queries = np.random.default_rng(seed + 1).normal(size=(20, 48)).astype(np.float32)
    nearest, scores = Classifier.fit(matcher, support).classify_embeddings(np.concatenate([means, unknown_queries]))
    assert nearest[: len(counts)].tolist() == list(range(len(counts)))
    assert scores[: len(counts)].min() > convert_tolerance_to_threshold(0.15)
    assert scores[len(counts) :].max() < convert_tolerance_to_threshold(0.15)
    assert scores[len(counts) : len(means)].max(initial=0) < convert_tolerance_to_threshold(TOLERANCE_RANGE[1])


@pytest.mark.parametrize("matcher", MATCHERS)
@seeded
@given(seeds, shot_counts)
def test_a_prediction_is_independent_of_its_batch_and_of_serialization(matcher, seed, counts):
    support, means = generate_clusters(seed, counts)
    classifier = Classifier.fit(matcher, support)
    restored = Classifier.from_bytes(classifier.to_bytes())
    unbatched = np.hstack([restored.classify_embeddings(mean[None]) for mean in means])
    assert np.allclose(unbatched, classifier.classify_embeddings(means), atol=1e-4)


@pytest.mark.parametrize("matcher", MATCHERS)
@pytest.mark.parametrize("shot_count", [2, 40])
def test_identical_embeddings_give_finite_scores(matcher, shot_count):
    support = SupportSet(
        np.ones((2 * shot_count, AUGMENTATION_COUNT, 16), np.float32),
        np.array([shot_count] * 2),
        2,
        np.zeros(16, np.float32),
    )
    assert np.isfinite(Classifier.fit(matcher, support).classify_embeddings(np.float32([[1] * 16, [0] * 16]))[1]).all()


def test_distinct_views_are_counted_and_sampled():
    normalized = np.eye(3)[[0, 0, 0, 1, 1, 2]]
    assert count_distinct_views(normalized) == 3
    assert sample_farthest_points(normalized, 3)[0] == [0, 3, 5]
    assert find_outliers(normalized).tolist() == [False] * 5 + [True]
