"""A matcher's ranker and the open-set scorer, fitted together on one support set."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from edgefsl.errors import InputError
from edgefsl.matchers import linear, matching, prototype, siamese, whitened
from edgefsl.matchers.calibrator import PACKAGED_CHECKSUM
from edgefsl.matchers.metric import Metric
from edgefsl.matchers.open_set import OpenSetScorer
from edgefsl.matchers.rankers import RANKERS, Ranker
from edgefsl.matchers.support import SupportSet, l2_normalize

# Part of the key of a cached fit. Increment it when fitting changes, or when a ranker, OpenSetScorer or one of their
# fields is renamed: `to_bytes` stores those names.
FIT_VERSION = f"7-{PACKAGED_CHECKSUM}"
_CENTER_KEY = "centre"

# Each function returns the ranker, and the metric for the open-set score. An entry here is all that a matcher needs.
MATCHERS: dict[str, Callable[[SupportSet], tuple[Ranker, Metric]]] = {
    "whitened": whitened.fit_whitened,
    "prototype": prototype.fit_euclidean,
    "prototype-cosine": prototype.fit_cosine,
    "siamese": siamese.fit_siamese,
    "matching": matching.fit_attention,
    "linear": linear.fit_linear,
}


def check_matcher(name: str) -> str:
    """Return `name` if it is a key of MATCHERS, and otherwise raise InputError."""
    if not isinstance(name, str) or name not in MATCHERS:
        raise InputError(f"there is no matcher named {name!r}. Choose one of: {', '.join(MATCHERS)}.")
    return name


@dataclass(frozen=True)
class Classifier:
    center: np.ndarray  # (D,), the mean embedding of unrelated images
    ranker: Ranker
    open_set_scorer: OpenSetScorer

    @classmethod
    def fit(cls, matcher: str, support: SupportSet) -> "Classifier":
        ranker, metric = MATCHERS[matcher](support)
        if metric.ridge is None and not support.config.gate_views:
            support = replace(support, embeddings=support.embeddings[:, :1])
        return cls(support.center, ranker, OpenSetScorer.fit(support, metric))

    def classify_embeddings(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest class index (N,) and its open-set score (N,) for `embeddings` (N, D)."""
        normalized, class_indices = self.rank_classes(embeddings)
        return class_indices, self.open_set_scorer.compute_scores(normalized, class_indices)

    def rank_classes(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the normalized embeddings (N, D) and the nearest class index (N,) for `embeddings` (N, D)."""
        normalized = self.normalize_embeddings(embeddings)
        return normalized, self.ranker.compute_scores(embeddings, normalized).argmax(axis=1)

    def find_candidates(self, embeddings: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and similarities, both (N, count) at most, of the ranker's best classes for `embeddings`.

        A similarity is the cosine to the class's prototype, because the rankers' own scores have no common scale.
        Where the ranker's order differs from the cosine's, it is capped at that of the previous candidate.
        """
        normalized = self.normalize_embeddings(embeddings)
        scores = self.ranker.compute_scores(embeddings, normalized)  # (N, classes)
        class_indices = np.argsort(-scores, axis=1, kind="stable")[:, :count]  # breaks ties as argmax does
        cosines = self.open_set_scorer.compute_cosines(normalized, class_indices)
        return class_indices, np.minimum.accumulate(cosines.clip(-1, 1), axis=1)

    def normalize_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Subtract the center, then L2-normalize."""
        return l2_normalize(embeddings - self.center)

    def to_bytes(self) -> bytes:
        """Serialize as safetensors, with the keys `ClassName.field`, or `ClassName.field.index` for a list."""
        arrays = {_CENTER_KEY: self.center}
        for component in (self.ranker, self.open_set_scorer):
            for field_name, value in vars(component).items():
                key = f"{type(component).__name__}.{field_name}"
                if isinstance(value, list):
                    arrays |= {f"{key}.{index:06}": array for index, array in enumerate(value)}
                else:
                    arrays[key] = np.array(value, order="C")
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Classifier":
        arrays = safetensors.numpy.load(data)
        center = arrays.pop(_CENTER_KEY)
        fields_by_type: dict[str, dict] = {}
        for key, array in sorted(arrays.items()):
            type_name, field_name, *index = key.split(".")
            fields = fields_by_type.setdefault(type_name, {})
            fields[field_name] = [*fields.get(field_name, []), array] if index else array
        open_set_scorer = OpenSetScorer(**fields_by_type.pop(OpenSetScorer.__name__))
        ((ranker_name, ranker_fields),) = fields_by_type.items()
        return cls(center, RANKERS[ranker_name](**ranker_fields), open_set_scorer)
