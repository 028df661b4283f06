import numpy as np
import pytest
from training.toy import write_classes

from edgefsl.datasets.splits import Dataset
from edgefsl.errors import InputError
from edgefsl.evaluation.held_out import HeldOutEmbeddings, HeldOutSet, is_more_accurate
from edgefsl.matchers.config import MatcherConfig


def load_held_out(directory, monkeypatch, image_counts):
    monkeypatch.setenv("EDGEFSL_CACHE", str(directory / "cache"))
    for index, image_count in enumerate(image_counts):
        write_classes(directory / "photos", 1, image_count, first_index=index)
    return HeldOutSet.load(Dataset(directory / "photos").get_unseen_split(()), 16, seed=0)


@pytest.mark.parametrize(
    ("image_counts", "way_count", "shot_count"), [([12, 7, 2], 2, 5), ([3, 3, 1], 2, 2), ([9, 2, 2], 3, 1)]
)
def test_episodes_fit_the_classes(tmp_path, monkeypatch, image_counts, way_count, shot_count):
    held_out = load_held_out(tmp_path, monkeypatch, image_counts)
    assert (held_out.way_count, held_out.shot_count) == (way_count, shot_count)


def test_one_usable_class_is_an_error(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="2 classes of 2 or more images"):
        load_held_out(tmp_path, monkeypatch, [5, 1])


def test_a_shot_is_never_its_own_query(tmp_path, monkeypatch):
    """Random embeddings score at chance only if no query is in the support set."""
    held_out = load_held_out(tmp_path, monkeypatch, [10] * 10)
    noise = np.random.default_rng(0).normal(size=(100, 256)).astype(np.float32)

    def measure_accuracy(queries):
        embeddings = HeldOutEmbeddings(queries, queries[held_out.pool_rows, None])
        return held_out.measure_accuracies(embeddings, "siamese", np.zeros(256, np.float32), MatcherConfig()).mean()

    assert measure_accuracy(noise) < 25
    assert measure_accuracy(noise + 5 * noise[held_out.labels]) == 100


def test_a_gain_must_exceed_its_standard_error():
    reference = np.full(100, 50.0)
    swings = np.resize([40, -40], 100)
    assert is_more_accurate(reference + swings + 5, reference)
    assert not is_more_accurate(reference + swings + 3, reference)
    assert not is_more_accurate(reference, reference)
