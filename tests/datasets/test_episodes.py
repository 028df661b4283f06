from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefsl.datasets.episodes import EpisodeSampler
from edgefsl.datasets.images import ImageClass, Split
from edgefsl.errors import InputError


def build_split(*counts):
    return Split("the test split", [ImageClass(f"c{index}", [Path()] * count) for index, count in enumerate(counts)])


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.integers(4, 9), min_size=3, max_size=8), st.integers(0, 2**32))
def test_an_episode_has_distinct_classes_and_never_repeats_an_image(counts, seed):
    split = build_split(*counts)
    for episode in EpisodeSampler(split, way_count=3, shot_count=1, query_count=3).sample_episodes(5, seed):
        labels = split.labels[episode]
        assert (labels == labels[:, :1]).all()
        assert len(set(labels[:, 0])) == 3
        assert len(set(episode.ravel())) == 12


def test_every_image_is_sampled_uniformly():
    sample_counts = np.bincount(
        EpisodeSampler(build_split(*[10] * 6), 3, 1, 1).sample_episodes(3000, 0)[:, :, 0].ravel(), minlength=60
    )
    assert 110 < sample_counts.min() <= sample_counts.max() < 190  # the mean is 150, and the standard deviation 12


def test_a_seed_reproduces_the_episodes_of_the_published_figures():
    sampler = EpisodeSampler(build_split(*[600] * 20), 5, 1, 15)
    assert sampler.sample_episodes(3, 0)[2, :, 0].tolist() == [6802, 11744, 3391, 165, 7854]
    assert np.array_equal(sampler.sample_episodes(9, 0)[:3], sampler.sample_episodes(3, 0))
    assert not np.array_equal(sampler.sample_episodes(3, 1), sampler.sample_episodes(3, 0))


def test_too_few_classes_are_listed_in_the_error():
    with pytest.raises(InputError, match="need 5 classes, but the test split has 2: c0, c1"):
        EpisodeSampler.create_for_split(build_split(9, 9), 5, 1, None)


def test_classes_with_too_few_images_are_listed_in_the_error():
    with pytest.raises(InputError, match=r"needs 6 images.*c1 has 5, c2 has 1\."):
        EpisodeSampler.create_for_split(build_split(9, 5, 1), None, 5, None)


@pytest.mark.parametrize(("counts", "expected"), [((4, 9, 9), (3, 3)), ((30,) * 8, (5, 15))])
def test_default_way_and_query_counts_are_limited_by_the_split(counts, expected):
    sampler = EpisodeSampler.create_for_split(build_split(*counts), None, 1, None)
    assert (sampler.way_count, sampler.query_count) == expected


def test_an_episode_exhausts_one_family_before_the_next():
    split = Split("alphabets", [ImageClass(str(index), [Path()] * 2, family="abc"[index % 3]) for index in range(12)])
    families = split.families[split.labels[EpisodeSampler(split, 6, 1, 1).sample_episodes(30, 0)[:, :, 0]]]
    assert {tuple(sorted(np.bincount(episode, minlength=3))) for episode in families} == {(0, 2, 4)}
    assert set(families[:, 0]) == {0, 1, 2}
