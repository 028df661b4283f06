"""Conversion of a torch network to an ONNX graph that every supported runtime loads."""

import io
import warnings
from collections.abc import Mapping, Sequence

import onnx
import torch

from edgefsl.errors import ModelError
from edgefsl.graph.lint import MAX_OPSET
from edgefsl.graph.tensors import ALIGNED_AXES, INPUT_NAME, OUTPUT_NAME


def convert_to_onnx(
    network: torch.nn.Module,
    input_size: int,
    extra_inputs: Mapping[str, torch.Tensor] | None = None,
    per_class_inputs: Sequence[str] = (),
    output_names: Sequence[str] = (OUTPUT_NAME,),
    opset: int = MAX_OPSET,
    has_dynamic_size: bool = False,
) -> onnx.ModelProto:
    """Export `network`, which embeds uint8 images, with a dynamic batch axis and its parameter names preserved.

    `extra_inputs` holds examples of its other inputs. Those in `per_class_inputs` get a dynamic first axis.
    With `has_dynamic_size`, the height and width are dynamic too, and the outputs are feature maps (B, H, W, C).
    """
    buffer, extra_inputs = io.BytesIO(), extra_inputs or {}
    dynamic_axes = {name: {0: "batch"} for name in (INPUT_NAME, *output_names)} | {
        name: {0: "classes"} for name in per_class_inputs
    }
    if has_dynamic_size:
        dynamic_axes[INPUT_NAME] |= dict(enumerate(ALIGNED_AXES, 1))
        for name in output_names:
            dynamic_axes[name] |= {1: f"{name}_rows", 2: f"{name}_columns"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # tracer warnings; the caller compares the outputs with torch
        try:
            torch.onnx.export(
                network.eval(),
                (torch.zeros(1, input_size, input_size, 3, dtype=torch.uint8), *extra_inputs.values()),
                buffer,  # type: ignore[arg-type]
                input_names=[INPUT_NAME, *extra_inputs],
                output_names=list(output_names),
                dynamic_axes=dynamic_axes,
                opset_version=opset,
                dynamo=False,  # the newer exporter cannot go below opset 18
                do_constant_folding=False,  # folding would merge and rename the weights
            )
        except RuntimeError as error:
            raise ModelError(f"torch cannot export this network at opset {opset}: {str(error)[:300]}") from None
    return onnx.load_from_string(buffer.getvalue())
