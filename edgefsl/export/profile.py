"""A target's precision, opset and engine limits. The repository's export/ has a profile for each JetPack."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from edgefsl.engines.limits import EngineLimits
from edgefsl.graph.lint import MAX_OPSET, MIN_OPSET


class Profile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    precision: Literal["fp32", "fp16"] | None = None  # None keeps the model's precision
    opset: int = Field(default=MAX_OPSET, ge=MIN_OPSET, le=MAX_OPSET)  # the maximum that the target supports
    limits: EngineLimits | None = None
