"""Closed-set and open-set metrics of a recognizer's predictions on labeled images. All are in percent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from edgefsl.recognizer import Match


@dataclass(frozen=True)
class LabeledPredictions:
    """A metric is None if it has no samples."""

    known: Sequence[tuple[str, Match]]  # images of enrolled classes, each with its true class name
    unknown: Sequence[Match]  # images of unknown classes

    def compute_error_rate(self) -> float | None:
        """Closed-set error: the nearest class is wrong, at any threshold."""
        return compute_percentage(match.nearest != name for name, match in self.known)

    def compute_true_accept_rate(self, threshold: float) -> float | None:
        return compute_percentage(match.nearest == name and match.score >= threshold for name, match in self.known)

    def compute_misclassification_rate(self, threshold: float) -> float | None:
        return compute_percentage(match.nearest != name and match.score >= threshold for name, match in self.known)

    def compute_false_reject_rate(self, threshold: float) -> float | None:
        return compute_percentage(match.score < threshold for _, match in self.known)

    def compute_false_accept_rate(self, threshold: float) -> float | None:
        return compute_percentage(match.score >= threshold for match in self.unknown)

    def compute_auroc(self) -> float | None:
        """The probability that a known image outscores an unknown one. A tie counts half."""
        if not (self.known and self.unknown):
            return None
        known_scores = [match.score for _, match in self.known]
        unknown_scores = np.sort([match.score for match in self.unknown])
        lower_counts = np.searchsorted(unknown_scores, known_scores, "left")
        lower_or_equal_counts = np.searchsorted(unknown_scores, known_scores, "right")
        return 50 * int(lower_counts.sum() + lower_or_equal_counts.sum()) / (len(known_scores) * len(unknown_scores))


def compute_percentage(outcomes: Iterable[bool]) -> float | None:
    values = list(outcomes)
    return 100 * sum(values) / len(values) if values else None
