"""The intermediate graph of an export, and its conversion to a target profile."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from edgefsl.errors import InputError
from edgefsl.export.profile import Profile
from edgefsl.graph.editing import simplify_graph
from edgefsl.graph.fp16 import convert_to_fp16
from edgefsl.graph.inspection import IR_VERSION, get_precision
from edgefsl.graph.lint import MIN_OPSET

VERIFICATION_IMAGE_COUNT = 8
TIMM_PREFIX = "timm:"


@dataclass(frozen=True)
class ExportGraph:
    graph: onnx.ModelProto
    fields: dict[str, Any]  # of ModelMetadata
    inputs: dict[str, np.ndarray]  # synthetic inputs for verification
    expected: dict[str, np.ndarray]  # the source's outputs for `inputs`
    reference_name: str  # identifies the source in messages
    checkpoint: bytes | None = None


def convert_opset(model: onnx.ModelProto, max_opset: int) -> onnx.ModelProto:
    """Convert to `max_opset` if the opset is out of range. If that fails, the lint reports the opset later."""
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=max_opset)
    if not MIN_OPSET <= opset <= max_opset:
        with suppress(RuntimeError, onnx.version_converter.ConvertError):
            model = onnx.version_converter.convert_version(model, max_opset)
    model.ir_version = IR_VERSION
    return model


def convert_for_profile(model: onnx.ModelProto, profile: Profile, keep_weights: bool = False) -> onnx.ModelProto:
    """Simplify, and convert the opset and precision. `keep_weights` preserves initializer names for an adapter."""
    precision = get_precision(model)
    if precision != "fp32" and profile.precision not in (None, precision):
        raise InputError(f"this model is {precision} already. Start from its fp32 version to get {profile.precision}.")
    if precision == "fp32" and not keep_weights:
        model = simplify_graph(model)
    model = convert_opset(model, profile.opset)
    return convert_to_fp16(model) if (precision, profile.precision) == ("fp32", "fp16") else model
