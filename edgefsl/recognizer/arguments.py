"""Validating the arguments of public calls, so that a wrong one raises InputError before anything is done."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from edgefsl.errors import InputError


def check_type(parameter: str, value: object, expected_type: Any, description: str) -> None:
    """Raise InputError unless `value` is an `expected_type`, which `description` names for the user."""
    if not isinstance(value, expected_type):
        raise InputError(f"expected `{parameter}` to be {description}, got {type(value).__name__}.")


def check_flag(parameter: str, value: object) -> None:
    check_type(parameter, value, (bool, np.bool_), "True or False")


def check_path(parameter: str, value: Any) -> None:
    """Raise InputError unless `value` is text or a path that the operating system accepts."""
    check_type(parameter, value, (str, os.PathLike), "text or a path")
    try:
        Path(value).expanduser().stat()
    except (ValueError, RuntimeError) as error:  # a NUL character, a lone surrogate, or an unknown ~user
        raise InputError(f"`{parameter}` is not a valid path: {str(error).rstrip('.')}.") from None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise InputError(f"`{parameter}` is not a valid path: {error.strerror}.") from None


def check_top_k(top_k: object) -> None:
    if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, Integral) or int(top_k) < 1):
        raise InputError(f"expected `top_k` to be a whole number of 1 or more, got {top_k!r}.")


def iterate_batch(parameter: str, batch: Any) -> Iterator[Any]:
    """Iterate over `batch`. Raise InputError for a single image, whose rows or characters would pass for images."""
    is_single_array = isinstance(batch, np.ndarray) and batch.ndim < 4
    if is_single_array or isinstance(batch, str | bytes | Mapping) or not isinstance(batch, Iterable):
        raise InputError(f"expected `{parameter}` to be a list, got {type(batch).__name__}. Put a single item in one.")
    return iter(batch)
