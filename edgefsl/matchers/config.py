"""A model's matcher parameters: what its method learned, and the calibration of its open-set score."""

from pydantic import BaseModel, ConfigDict, Field

from edgefsl.matchers.calibrator import Calibrator


class MatcherConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The field names are stored in manifests, under the key `head`.
    scale: float = Field(default=10.0, gt=0)  # inverse softmax temperature
    steps: int = Field(default=20, ge=1, le=10_000)  # gradient descent steps of the linear matcher
    rate: float = Field(default=0.1, gt=0)  # its learning rate
    pair_weights: list[float] | None = None  # (D,), a Siamese network's linear layer on |a - b|
    gate_views: bool = True  # whether an open-set score without whitening is fitted on test-time augmentations too
    shrinkage: float = Field(default=0.5, gt=0)  # the whitening ridge, in mean eigenvalues of the scatter matrix
    # Minimum within-class distance: the shots of one take vary far less than later queries do.
    least_spread: float = Field(default=0.12, gt=0)
    # Location and scale of the open-set logits of near out-of-distribution queries, which are close to logistic.
    stranger_median: float = -0.46
    stranger_scale: float = Field(default=0.22, gt=0)
    calibrator: Calibrator | None = None  # trained for this model; replaces the packaged one, for every matcher
