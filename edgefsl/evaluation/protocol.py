"""The episodic evaluation protocol. A checkpoint and its model directory are evaluated on identical episodes."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from edgefsl.datasets import omniglot
from edgefsl.datasets.episodes import EpisodeSampler
from edgefsl.datasets.images import Split
from edgefsl.datasets.splits import Dataset
from edgefsl.errors import InputError


@dataclass(frozen=True)
class EvaluationConfig:
    """The field names are stored in `Score`. `ways` and `queries` of None are 5 and 15, limited by the data."""

    split: Literal["test", "val"] = "test"
    ways: int | None = None
    shots: int = 1
    queries: int | None = None
    episodes: int = 600
    seed: int = 0
    bfloat16: bool = False

    def sample_episodes(self, dataset: Dataset, seen_classes: Collection[str]) -> "EvaluationEpisodes":
        """Sample from the validation split, or from the test split without `seen_classes`."""
        split = dataset.get_split("val") if self.split == "val" else dataset.get_unseen_split(seen_classes)
        if dataset.protocol == "lake" and self.split == "test":
            if self.ways not in (None, omniglot.RUN_WAY_COUNT) or self.shots != 1 or self.queries not in (None, 1):
                raise InputError("This model is tested on Lake's runs, which have 20 ways, 1 shot and 1 query.")
            rows = omniglot.build_run_episodes(len(split.classes))
        else:
            sampler = EpisodeSampler.create_for_split(split, self.ways, self.shots, self.queries)
            rows = sampler.sample_episodes(self.episodes, self.seed)
        return EvaluationEpisodes(self, dataset.directory, split, rows)


class Score(BaseModel):
    """Mean accuracy and the half-width of its 95% confidence interval, in percent."""

    accuracy: float
    ci95: float
    data: str
    split: str
    ways: int
    shots: int
    queries: int
    episodes: int
    seed: int
    bfloat16: bool = False

    def __str__(self) -> str:
        return (
            f"{self.accuracy:.2f}% ± {self.ci95:.2f}, {self.ways}-way {self.shots}-shot, "
            f"over {self.episodes} {self.split} episodes"
        )


@dataclass(frozen=True)
class Evaluation:
    score: Score
    accuracies: np.ndarray  # per episode, in percent
    episodes: tuple[str, bytes]  # the split's fingerprint, and the sampled row indices

    def compute_paired_difference(self, other: "Evaluation") -> tuple[float, float]:
        """Return the mean of this accuracy minus that of `other`, and the half-width of its 95% interval."""
        if self.episodes != other.episodes:
            raise InputError("The two models have different test classes here, so they cannot be compared.")
        return compute_mean_and_ci95(self.accuracies - other.accuracies)


@dataclass(frozen=True)
class EvaluationEpisodes:
    config: EvaluationConfig
    data_directory: Path
    split: Split
    rows: np.ndarray  # (episodes, ways, shots + queries): indices into the split's images

    def build_evaluation(self, accuracies: np.ndarray) -> Evaluation:
        score = summarize_accuracies(accuracies, self.rows, self.data_directory, self.config)
        return Evaluation(score, accuracies, (self.split.fingerprint, self.rows.tobytes()))


def summarize_accuracies(
    accuracies: np.ndarray, rows: np.ndarray, data_directory: Path, config: EvaluationConfig
) -> Score:
    accuracy, ci95 = compute_mean_and_ci95(accuracies)
    episode_count, way_count, image_count = rows.shape
    fields = asdict(config) | {"ways": way_count, "queries": image_count - config.shots, "episodes": episode_count}
    return Score(accuracy=accuracy, ci95=ci95, data=data_directory.absolute().name, **fields)


def compute_mean_and_ci95(values: np.ndarray) -> tuple[float, float]:
    if len(values) < 2:
        raise InputError(f"A confidence interval needs at least 2 episodes, got {len(values)}.")
    return round(float(values.mean()), 3), round(float(1.96 * values.std(ddof=1) / len(values) ** 0.5), 3)
