"""Checking calls against the recorded signatures of one release of TensorRT's Python bindings."""

import re

_PYTHON_TYPES = {
    "int": int,
    "typing.SupportsInt": int,
    "str": str,
    "bool": bool,
    "tuple": tuple,
    "list": list,
    "Dims": (tuple, list),  # the bindings convert both
    "buffer": bytes,
    "typing_extensions.Buffer": bytes,
}


def check_call(overloads, arguments, keywords):
    """Raise TypeError, as the bindings do, unless the arguments match one of `overloads`."""
    if not any(_matches_signature(signature, arguments, keywords) for signature in overloads):
        raise TypeError(f"incompatible arguments {arguments} {keywords} for {overloads}")


def _matches_signature(signature, arguments, keywords):
    parameter_list = re.sub(r"<[^>]*>", "default", signature[signature.index("(") + 1 : signature.rindex(") ->")])
    parameters = [re.fullmatch(r"(\w+): (\S+)( = .*)?", text).groups() for text in parameter_list.split(", ")[1:]]
    names = [name for name, _, _ in parameters]
    if len(arguments) > len(names) or not set(keywords) <= set(names[len(arguments) :]):
        return False
    values = dict(zip(names, arguments, strict=False)) | keywords
    return all(
        _has_type(values[name], type_name) if name in values else default for name, type_name, default in parameters
    )


def _has_type(value, type_name):
    if type_name in _PYTHON_TYPES:
        return isinstance(value, _PYTHON_TYPES[type_name])
    return type_name in [base.__name__ for base in type(value).__mro__]
