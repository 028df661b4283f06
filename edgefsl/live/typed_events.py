"""The events of `edgefsl.Pipeline`. Their fields are those of the JSON events in docs/run.md."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from edgefsl.imaging.geometry import Box


@dataclass(frozen=True)
class LabelEvent:
    """The debounced label of a zone has changed."""

    zone: str | None  # None for the whole frame
    label: str | None  # None for unknown
    previous: str | None
    reason: Literal["seen", "returning", "gallery", "camera", "zone"]
    nearest: str | None
    score: float | None  # None if the camera or the zone is gone
    threshold: float | None
    frame: int


@dataclass(frozen=True)
class ObjectEvent:
    """An object has appeared in a zone, or has left it."""

    state: Literal["appeared", "left"]
    zone: str | None
    track: int
    label: str | None  # final when the object has left; None for an object that is not enrolled
    nearest: str | None
    score: float
    box: Box  # in the last frame that showed the object
    frame: int  # the index of that frame
    reason: Literal["seen", "gone", "zone", "camera", "end"]


@dataclass(frozen=True)
class CameraEvent:
    """The connection to a source has changed."""

    state: Literal["online", "lost", "frozen", "ended"]
    message: str | None


PipelineEvent = LabelEvent | ObjectEvent | CameraEvent

_EVENT_TYPES: dict[str, type[PipelineEvent]] = {"label": LabelEvent, "object": ObjectEvent, "camera": CameraEvent}


def build_typed_event(kind: str, values: dict[str, Any]) -> PipelineEvent | None:
    """Return the event of `kind` with the fields `values`, or None for a kind that only sinks receive."""
    if (event_type := _EVENT_TYPES.get(kind)) is None:
        return None
    if "box" in values:
        values = values | {"box": Box(*values["box"])}
    return event_type(**{field.name: values[field.name] for field in fields(event_type)})
