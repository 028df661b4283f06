"""The exception hierarchy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_MAX_LISTED_FAILURES = 10


class EdgeFSLError(Exception):
    """The base of all user-correctable errors. The message states what was expected, what was found and the fix."""


class InputError(EdgeFSLError, ValueError):
    """An invalid image, array, name or option."""


class GalleryError(EdgeFSLError):
    """A gallery that cannot be opened, read or modified."""

    @classmethod
    def create_empty_error(cls, path: object) -> "GalleryError":
        return cls(
            f"the gallery {path} is empty. Enroll a class with `edgefsl enroll NAME --camera 0` or "
            "`edgefsl enroll NAME IMAGES`, or select another gallery with --gallery."
        )


class ModelError(EdgeFSLError):
    """A model that cannot be downloaded, loaded or verified."""


class SourceError(EdgeFSLError):
    """A camera, stream or video that yields no frames."""


def format_failures(failures: Sequence[str]) -> str:
    """Join the first messages of `failures`, one a line, and count the rest."""
    lines = list(failures[:_MAX_LISTED_FAILURES])
    if len(failures) > len(lines):
        lines.append(f"... and {len(failures) - len(lines)} more.")
    return "\n".join(lines)


def format_validation_error(error: "ValidationError") -> str:
    """Format the first entry of a pydantic `error` as "key.path: message"."""
    first_error = error.errors()[0]
    key_path = ".".join(map(str, first_error["loc"]))
    return f"{key_path}: {first_error['msg']}" if key_path else first_error["msg"]
