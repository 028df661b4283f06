"""Seeded N-way K-shot episodes, as row indices into a split's images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefsl.datasets.images import Split
from edgefsl.errors import InputError


@dataclass(frozen=True)
class EpisodeSampler:
    split: Split
    way_count: int
    shot_count: int
    query_count: int  # per class

    @classmethod
    def create_for_split(
        cls, split: Split, way_count: int | None, shot_count: int, query_count: int | None, max_query_count: int = 15
    ) -> "EpisodeSampler":
        """A `way_count` of None is 5, and a `query_count` of None is `max_query_count`; both are limited by `split`."""
        if way_count is None:
            way_count = max(2, min(5, len(split.classes)))
        if query_count is None:
            query_count = max(1, min([max_query_count, *(split.counts - shot_count).tolist()]))
        return cls(split, way_count, shot_count, query_count)

    def __post_init__(self) -> None:
        class_names = [image_class.name for image_class in self.split.classes]
        if self.way_count < 2 or self.shot_count < 1 or self.query_count < 1:
            raise InputError(
                "An episode needs at least 2 ways, 1 shot and 1 query, "
                f"got {self.way_count}, {self.shot_count} and {self.query_count}."
            )
        if len(class_names) < self.way_count:
            raise InputError(
                f"{self.way_count}-way episodes need {self.way_count} classes, but {self.split.title} has "
                f"{len(class_names)}: {_format_list(class_names)}. Add classes, or ask for fewer ways."
            )
        min_image_count = self.shot_count + self.query_count
        undersized = [
            f"{name} has {image_count}"
            for name, image_count in zip(class_names, self.split.counts, strict=True)
            if image_count < min_image_count
        ]
        if undersized:
            raise InputError(
                f"Each class needs {min_image_count} images ({self.shot_count} as shots, {self.query_count} as "
                f"queries), but in {self.split.title} {_format_list(undersized)}. "
                "Add images, or ask for fewer shots or queries."
            )

    def sample_episodes(self, episode_count: int, seed: int | Sequence[int]) -> np.ndarray:
        """Return row indices (episodes, ways, shots + queries). For one `seed`, fewer episodes are a prefix of more."""
        rng = np.random.default_rng(seed)
        starts, counts = self.split.starts, self.split.counts
        rows = np.empty((episode_count, self.way_count, self.shot_count + self.query_count), np.int64)
        for episode in rows:
            for way, class_index in enumerate(self._sample_classes(rng)):
                episode[way] = starts[class_index] + rng.choice(counts[class_index], rows.shape[2], replace=False)
        return rows

    def _sample_classes(self, rng: np.random.Generator) -> np.ndarray:
        """Sample `way_count` class indices, exhausting one family before starting the next."""
        families = self.split.families
        if not families.any():
            return rng.choice(len(families), self.way_count, replace=False)
        sort_keys = rng.permutation(families.max() + 1)[families] + rng.random(len(families))
        return sort_keys.argsort()[: self.way_count]


def _format_list(items: list[str], max_count: int = 12) -> str:
    text = ", ".join(items[:max_count]) or "none"
    return f"{text} and {len(items) - max_count} more" if len(items) > max_count else text
