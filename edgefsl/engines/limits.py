"""The range of shapes that a TensorRT engine is built for. ONNX Runtime has no such limits."""

from pydantic import BaseModel, ConfigDict, Field


class EngineLimits(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    batch: int = Field(default=8, ge=1, le=256)  # a larger batch is split
    classes: int = Field(default=1000, ge=1, le=5000)  # only for a model whose adapter has per-class inputs
    workspace_mb: int = Field(default=1024, ge=16, le=65536)
