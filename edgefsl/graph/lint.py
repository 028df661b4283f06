"""Static checks for graphs that TensorRT would reject or build incorrectly. They do not need TensorRT."""

from collections.abc import Iterator

import onnx
from onnx import TensorProto, numpy_helper

from edgefsl.errors import ModelError
from edgefsl.graph.inspection import (
    IR_VERSION,
    STANDARD_DOMAINS,
    WEIGHTED_OPERATORS,
    get_attributes,
    get_channel_axis,
    get_inputs,
    get_opset_version,
)

MIN_OPSET, MAX_OPSET = 13, 17

_MAX_REPORTED_ERRORS = 8
_QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")
_UNSUPPORTED_OPERATORS_BY_REASON = {
    "uses QOperator quantization, and TensorRT supports only Q/DQ": (
        "ConvInteger DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul"
    ),
    "has a data-dependent output shape, so its buffer cannot be preallocated": (
        "Compress NonMaxSuppression NonZero Unique"
    ),
    "is not supported by TensorRT 8.6": (
        "Bernoulli BitShift ConcatFromSequence DFT Det MaxRoiPool MaxUnpool Multinomial STFT SequenceAt "
        "SequenceConstruct SequenceEmpty SequenceInsert SplitToSequence StringNormalizer TfIdfVectorizer"
    ),
}


def check_graph(model: onnx.ModelProto, opset: int = MAX_OPSET) -> None:
    """Raise ModelError if `model` is incompatible with a TensorRT that supports opsets up to `opset`."""
    errors = list(dict.fromkeys(find_tensorrt_incompatibilities(model, opset)))
    if not errors:
        return
    lines = ["the graph is incompatible with TensorRT, so nothing was written:", *errors[:_MAX_REPORTED_ERRORS]]
    if len(errors) > _MAX_REPORTED_ERRORS:
        lines.append(f"... and {len(errors) - _MAX_REPORTED_ERRORS} more.")
    raise ModelError("\n  ".join(lines))


def find_tensorrt_incompatibilities(model: onnx.ModelProto, opset: int = MAX_OPSET) -> Iterator[str]:
    """Yield one message for each incompatibility. `opset` is the highest version that the target supports."""
    opset_version = get_opset_version(model)
    if opset_version is not None and not MIN_OPSET <= opset_version <= opset:
        yield f"its opset is {opset_version}. Export it with an opset from {MIN_OPSET} to {opset}."
    if model.ir_version > IR_VERSION:
        yield f"its IR version is {model.ir_version}, and older runtimes support at most {IR_VERSION}."
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:  # includes mixed input types
        yield f"it is not valid ONNX: {' '.join(str(error).split())[:300]}"
    uint8_inputs = {value.name for value in get_inputs(model) if value.type.tensor_type.elem_type == TensorProto.UINT8}
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    producers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        reasons = [
            *_lint_operator(node, uint8_inputs),
            *_lint_qdq_node(node, initializers),
            *_lint_weight_axis(node, initializers, producers),
        ]
        yield from (f"{node.op_type} '{node.name or node.output[0]}' {reason}." for reason in reasons)


def _lint_operator(node: onnx.NodeProto, uint8_inputs: set[str]) -> Iterator[str]:
    if node.domain not in STANDARD_DOMAINS:
        yield f"is in the domain {node.domain}, and only standard ONNX operators are supported"
    for reason, operators in _UNSUPPORTED_OPERATORS_BY_REASON.items():
        if node.op_type in operators.split():
            yield reason
    if node.op_type not in ("Cast", "Shape") and uint8_inputs.intersection(node.input):
        yield "reads uint8, which must be cast to float first"
    if node.op_type == "Resize" and get_attributes(node).get("antialias"):
        yield "is antialiased"


def _lint_qdq_node(node: onnx.NodeProto, initializers: dict[str, TensorProto]) -> Iterator[str]:
    if node.op_type not in _QDQ_OPERATORS:
        return
    zero_point = initializers.get(node.input[2]) if len(node.input) > 2 else None
    # QuantizeLinear without a zero point defaults to uint8.
    is_unsigned = zero_point.data_type != TensorProto.INT8 if zero_point else node.op_type == "QuantizeLinear"
    if node.input[0] in initializers and initializers[node.input[0]].data_type == TensorProto.INT32:
        yield "reads an INT32 bias, and biases must stay in float"
    elif is_unsigned:
        yield "is unsigned, and must be signed INT8"
    elif zero_point and numpy_helper.to_array(zero_point).any():
        yield "has a zero point other than 0"


def _lint_weight_axis(
    node: onnx.NodeProto, initializers: dict[str, TensorProto], producers: dict[str, onnx.NodeProto]
) -> Iterator[str]:
    dequantize = producers.get(node.input[1]) if node.op_type in (*WEIGHTED_OPERATORS, "ConvTranspose") else None
    if not dequantize or dequantize.op_type != "DequantizeLinear":
        return
    weight_reader = producers.get(
        dequantize.input[0], dequantize
    )  # QuantizeLinear, unless the weight is stored in INT8
    weight, scale = initializers.get(weight_reader.input[0]), initializers.get(dequantize.input[1])
    if scale and weight and numpy_helper.to_array(scale).size > 1:
        actual_axis = get_attributes(dequantize).get("axis", 1) % len(weight.dims)
        expected_axis = get_channel_axis(node, len(weight.dims))
        if actual_axis != expected_axis:
            yield f"has weight scales along axis {actual_axis}, but its output channels are along axis {expected_axis}"
