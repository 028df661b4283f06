import pytest

from edgefsl.datasets.open_set import find_labeled_images, read_image_sets
from edgefsl.errors import InputError


def create_class_directories(directory, **counts):
    for name, count in counts.items():
        (directory / name).mkdir(parents=True)
        for index in range(count):
            (directory / name / f"{index}.jpg").touch()
    return directory


def test_queries_exclude_the_episodes_shots(tmp_path):
    (image_set,) = read_image_sets(create_class_directories(tmp_path, a=9, b=3, c=2, d=1))
    for seed in range(10):
        episode = image_set.sample_episode(20, 5, seed)
        assert len(episode.support) == 2 and "d" not in episode.support and len(episode.queries) == 4
        for name, shots in episode.support.items():
            assert len(shots) == {"a": 5, "b": 2, "c": 1}[name]
            assert sorted(shots + episode.queries[name]) == image_set.queries[name]
    assert (
        image_set.sample_episode(20, 5, 3) == image_set.sample_episode(20, 5, 3) != image_set.sample_episode(20, 5, 4)
    )


def test_shots_come_from_teach_and_queries_from_test(tmp_path):
    create_class_directories(tmp_path / "teach", a=2, b=2, untested=2)
    create_class_directories(tmp_path / "test", a=3, b=120, unenrolled=1)
    episode = read_image_sets(tmp_path)[0].sample_episode(20, 5, 0)
    assert {name: len(paths) for name, paths in episode.support.items()} == {"a": 2, "b": 2}
    assert {name: len(paths) for name, paths in episode.queries.items()} == {"a": 3, "b": 40, "unenrolled": 1}
    assert list(find_labeled_images(tmp_path)) == ["a", "b", "unenrolled"]


def test_a_directory_of_sets_is_read_set_by_set(tmp_path):
    for name in ("one/teach", "one/test", "two/teach", "two/test"):
        create_class_directories(tmp_path / name, a=1, b=1)
    assert [image_set.name for image_set in read_image_sets(tmp_path)] == ["one", "two"]
    with pytest.raises(InputError, match="several sets"):
        find_labeled_images(tmp_path)


@pytest.mark.parametrize(
    ("image_counts", "message"),
    [
        ({"train/a": 2, "test/b": 2}, "splits, not classes"),
        ({"teach/a": 2, "tests/a": 2}, "splits, not classes"),
        ({"a": 5, "b": 1}, "two classes with two images"),
        ({"teach/a": 2, "teach/b": 2, "test/a": 2}, "two classes in both"),
        ({"a": 0}, "no sub"),
    ],
)
def test_an_ambiguous_or_undersized_layout_is_rejected(tmp_path, image_counts, message):
    with pytest.raises(InputError, match=message):
        read_image_sets(create_class_directories(tmp_path, **image_counts))
