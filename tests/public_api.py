"""The public calls and result types, found by introspection."""

import dataclasses
import inspect

import edgefsl

# Methods for the package's own layers, which the manual does not offer.
INTERNAL_METHODS = {
    "fit_fp32_classifier",
    "get_classifier",
    "get_current_snapshot",
    "get_detector",
    "get_embeddings",
    "propose_objects",
}
_HIDDEN_PARAMETERS = {"self", "whole_frame"}  # `whole_frame` has no effect
_ARGUMENT_TYPES = {"Box", "Zone"}


def list_result_types():
    exports = {name: getattr(edgefsl, name) for name in edgefsl.__all__ if name not in _ARGUMENT_TYPES}
    return {name: value for name, value in exports.items() if dataclasses.is_dataclass(value)}


def list_public_calls():
    """Return the signatures, without annotations, by name: `function`, `Class` or `Class.method`."""
    names = set(edgefsl.__all__) - list_result_types().keys() - {"Recognizer"}  # `open` constructs that
    calls = {name: getattr(edgefsl, name) for name in names if not name.endswith("Error")}
    for owner in (edgefsl.Recognizer, edgefsl.Pipeline):
        for name, method in inspect.getmembers(owner, inspect.isroutine):
            if not name.startswith("_") and name not in INTERNAL_METHODS:
                calls[f"{owner.__name__}.{name}"] = method
    return {name: _get_plain_signature(call) for name, call in sorted(calls.items())}


def _get_plain_signature(call):
    parameters = inspect.signature(call).parameters.values()
    return inspect.Signature(
        [
            parameter.replace(annotation=parameter.empty)
            for parameter in parameters
            if parameter.name not in _HIDDEN_PARAMETERS
        ]
    )
