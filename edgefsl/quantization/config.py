"""The settings of INT8 calibration. calibration/ has one recipe file for each range method."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

RangeMethod = Literal["min-max", "percentile", "entropy"]


class CalibrationConfig(BaseModel):
    """Field names are the documented recipe keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    method: RangeMethod = "percentile"
    percentile: float = Field(default=99.99, ge=90, le=100)
    photos: int = Field(default=128, ge=8, le=4096)  # number of images that ranges are measured on
    max_drift: float = Field(default=0.01, ge=0)  # the most sensitive layers stay in float to keep drift below this
    max_loss: float = Field(default=1.5, ge=0, le=100)  # percentage points of one-shot accuracy
    episodes: int = Field(default=200, ge=2, le=10_000)
    seed: int = Field(default=0, ge=0)
