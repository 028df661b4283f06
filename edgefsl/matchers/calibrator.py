"""The calibrator: a small network that maps each class's statistics to the coefficients of its open-set logit.

It runs when a gallery is fitted, so it adds nothing to a match. `edgefsl.training.calibrator` trains it.
"""

import zlib
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

STATISTIC_COUNT = 11  # see `class_statistics.compute_class_statistics`
FEATURE_COUNT = 6  # see `OpenSetScorer.compute_features`

PACKAGED_PATH = Path(__file__).with_name("calibrator.json")
_PACKAGED_JSON = PACKAGED_PATH.read_bytes()
PACKAGED_CHECKSUM = zlib.crc32(_PACKAGED_JSON)


class Calibrator(BaseModel):
    """One hidden layer with tanh, which bounds the coefficients for statistics that are unlike those of training."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    hidden_layer: list[list[float]]  # (width, STATISTIC_COUNT + 1); the last column is the bias
    output_layer: list[list[float]]  # (FEATURE_COUNT + 1, width + 1): each feature's log weight, then the offset
    feature_means: list[float]  # (FEATURE_COUNT,), the features whose logit is the offset

    @classmethod
    def load_packaged(cls) -> "Calibrator":
        return cls.model_validate_json(_PACKAGED_JSON)

    def compute_coefficients(self, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positive weights (classes, FEATURE_COUNT) and the biases (classes,) for `statistics`."""
        hidden_layer, output_layer = np.array(self.hidden_layer), np.array(self.output_layer)
        hidden = np.tanh(statistics @ hidden_layer[:, :-1].T + hidden_layer[:, -1])
        outputs = hidden @ output_layer[:, :-1].T + output_layer[:, -1]
        weights = np.exp(outputs[:, :-1])
        return weights, outputs[:, -1] - weights @ np.array(self.feature_means)

    @model_validator(mode="after")
    def _validate_shapes(self) -> "Calibrator":
        width = max(len(self.hidden_layer), 1)
        row_lengths = [len(row) for row in (*self.hidden_layer, *self.output_layer, self.feature_means)]
        if row_lengths != [STATISTIC_COUNT + 1] * width + [width + 1] * (FEATURE_COUNT + 1) + [FEATURE_COUNT]:
            raise ValueError(
                f"expected layers of the shapes ({width}, {STATISTIC_COUNT + 1}) and ({FEATURE_COUNT + 1}, "
                f"{width + 1}), and {FEATURE_COUNT} feature means. Train the calibrator again"
            )
        return self
