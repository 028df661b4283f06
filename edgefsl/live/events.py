"""Events: JSON-serializable dictionaries. docs/run.md lists their fields."""

import json
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

from edgefsl.imaging.geometry import Zone
from edgefsl.recognizer.labels import format_label, format_score

Event = dict[str, Any]
EventEmitter = Callable[..., None]  # takes the event's kind, then its fields as keywords


def get_utc_timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def serialize_event(event: Event) -> str:
    return json.dumps(event, allow_nan=False)


def get_zone_box(zone: Zone | None) -> list[int] | None:
    return None if zone is None else [zone.x, zone.y, zone.width, zone.height]


def format_event(event: Event) -> str | None:
    """Return a human-readable line for `event`, or None for a kind that text output omits."""
    local_time = datetime.fromisoformat(event["time"].replace("Z", "+00:00")).astimezone().strftime("%H:%M:%S")
    if event["event"] == "label":
        score, threshold = event["score"], event["threshold"]
        detail = f"{event['reason']} gone" if score is None else f"score {format_score(score, threshold)}"
        subject = f"{_format_location(event)}: {format_label(event['label'])}"
        return f"{local_time}  {subject}  ({detail}, frame {event['frame']})"
    if event["event"] == "object":
        subject = f"{_format_location(event)}: {format_label(event['label'])} #{event['track']}"
        return f"{local_time}  {subject} {event['state']}  (score {event['score']:.2f}, frame {event['frame']})"
    if event["event"] == "camera":
        return f"{local_time}  {event['camera']} {event['state']}: {event['message'] or event['source']}"
    if event["event"] == "stopped" and event["frames"]:
        lines = [f"{local_time}  stopped after {event['frames']} frames"]
        return "\n".join([*lines, *(f"  {_format_totals(counts)}" for counts in event.get("counts", ()))])
    return None


def _format_location(event: Event) -> str:
    return f"{event['camera']}/{event['zone']}" if event["zone"] else event["camera"]


def _format_totals(counts: Event) -> str:
    totals = ", ".join(
        f"{format_label(entry['label'])} {entry['total']}" for entry in counts["classes"] if entry["total"]
    )
    summary = f"{_format_location(counts)}: {counts['total']} counted"
    return f"{summary} ({totals})" if totals else summary
