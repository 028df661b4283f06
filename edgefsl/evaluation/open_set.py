"""Open-set accuracy through the public API: enroll some of a set's classes, then match images of all of them."""

import hashlib
import random
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

import numpy as np

from edgefsl.datasets.open_set import ImageSet, OpenSetEpisode
from edgefsl.engines.base import Engine
from edgefsl.evaluation.metrics import LabeledPredictions
from edgefsl.graph.tensors import INPUT_NAME, OUTPUT_NAME
from edgefsl.progress import ProgressTracker, track_silently
from edgefsl.recognizer import BaseRecognizer

_MAX_FAR_QUERY_COUNT = 40


@dataclass(frozen=True)
class OpenSetMetrics:
    """In percent, or None if there are no samples. The field names are keys of `bench --json`."""

    error: float | None  # closed-set error on the enrolled classes
    named: float | None  # true accept rate
    auroc: float | None  # of the score: enrolled classes against the set's other classes
    near: float | None  # false accept rate on the set's other classes (near out-of-distribution)
    far: float | None  # false accept rate on other sets (far out-of-distribution)


@dataclass(frozen=True)
class OpenSetConfig:
    sets: Sequence[ImageSet]
    episode_count: int = 5  # per set
    seed: int = 0  # of the first episode


def measure_accuracy(
    recognizer: BaseRecognizer,
    config: OpenSetConfig,
    class_count: int,
    shot_count: int,
    track: ProgressTracker = track_silently,
) -> tuple[OpenSetMetrics, dict[str, OpenSetMetrics]]:
    """Return the mean metrics, and those of each set. Every episode deletes all classes of `recognizer`."""
    if recognizer.model.manifest.adapter is None:  # embeddings are then independent of the episode
        recognizer.model.engine = _CachingEngine(recognizer.model.engine)
    episode_metrics: dict[str, list[OpenSetMetrics]] = {}
    seeds = range(config.seed, config.seed + config.episode_count)
    for image_set, seed in track([(image_set, seed) for image_set in config.sets for seed in seeds], "Episodes"):
        far_paths = [paths[0] for other in config.sets if other is not image_set for paths in other.queries.values()]
        far_paths = random.Random(seed).sample(far_paths, min(_MAX_FAR_QUERY_COUNT, len(far_paths)))
        metrics = _run_episode(recognizer, image_set.sample_episode(class_count, shot_count, seed), far_paths)
        episode_metrics.setdefault(image_set.name, []).append(metrics)
    set_metrics = {name: _average_metrics(metrics) for name, metrics in episode_metrics.items()}
    return _average_metrics(set_metrics.values()), set_metrics


def _run_episode(recognizer: BaseRecognizer, episode: OpenSetEpisode, far_paths: Sequence[Path]) -> OpenSetMetrics:
    # A directory name is not always a valid class name.
    class_names = {name: f"class {index}" for index, name in enumerate(episode.support)}
    for name in recognizer.classes():
        recognizer.delete(name)
    recognizer.enroll_many({class_names[name]: paths for name, paths in episode.support.items()})
    matches = [(name, recognizer.match(path)) for name, paths in episode.queries.items() for path in paths]
    near = LabeledPredictions(
        known=[(class_names[name], match) for name, match in matches if name in class_names],
        unknown=[match for name, match in matches if name not in class_names],
    )
    far = LabeledPredictions(known=[], unknown=[recognizer.match(path) for path in far_paths])
    return OpenSetMetrics(
        error=near.compute_error_rate(),
        named=near.compute_true_accept_rate(recognizer.threshold),
        auroc=near.compute_auroc(),
        near=near.compute_false_accept_rate(recognizer.threshold),
        far=far.compute_false_accept_rate(recognizer.threshold),
    )


def _average_metrics(metrics: Iterable[OpenSetMetrics]) -> OpenSetMetrics:
    columns = ([value for value in column if value is not None] for column in zip(*map(astuple, metrics), strict=True))
    return OpenSetMetrics(*(round(statistics.fmean(column), 3) if column else None for column in columns))


@dataclass(frozen=True)
class _CachingEngine:
    """Caches the embeddings of `engine` by the digest of the input image."""

    engine: Engine
    cache: dict[bytes, np.ndarray] = field(default_factory=dict)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        digests = [hashlib.sha256(image.tobytes()).digest() for image in inputs[INPUT_NAME]]
        if not all(digest in self.cache for digest in digests):
            self.cache.update(zip(digests, self.engine.run(inputs)[OUTPUT_NAME], strict=True))
        return {OUTPUT_NAME: np.array([self.cache[digest] for digest in digests])}
