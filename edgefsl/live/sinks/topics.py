"""The retained MQTT messages of a device: camera statuses, zone states, counts and Home Assistant discovery."""

from importlib.metadata import version
from typing import Any

from edgefsl.live.events import Event, serialize_event
from edgefsl.live.settings import MqttSettings
from edgefsl.live.slugs import compute_short_hash, make_slug
from edgefsl.recognizer.labels import format_label

_WHOLE_FRAME_SLUG, _UNKNOWN_SLUG = "_frame", "_unknown"  # make_slug never returns a leading underscore

# The suffix of a sensor's name, and its settings, by the key of the count that it shows.
_COUNT_SENSORS = {
    "current": ("in view", {"state_class": "measurement", "icon": "mdi:eye-outline"}),
    "total": ("total", {"state_class": "total_increasing", "icon": "mdi:counter"}),
}


class RetainedTopics:
    """Derives from events the `payloads` that the broker should retain. A class name is never part of a topic."""

    def __init__(self, settings: MqttSettings, device_name: str) -> None:
        self.base_topic = settings.topic or f"edgefsl/{make_slug(device_name)}"
        self.status_topic, self.events_topic = f"{self.base_topic}/status", f"{self.base_topic}/events"
        self.payloads: dict[str, str] = {}  # by topic
        self._device_name, self._has_discovery = device_name, settings.discovery
        self._node_id = f"edgefsl-{compute_short_hash(self.base_topic)}"
        self._sensor_prefix = f"{settings.discovery_prefix}/sensor/{self._node_id}"
        self._detect, self._version = False, version("edgefsl")
        # By camera, then by zone: the zone's topics. None until the camera's zones, or the zone's counts, are known.
        self._zone_topics: dict[str, dict[str | None, set[str] | None] | None] = {}
        self._counts: dict[str, dict[str, Any]] = {}  # by topic; avoids serializing the classes that are unchanged

    @property
    def zone_topic_filters(self) -> list[str]:
        """Filters for the zone topics, and the follow topic, that an earlier run may have left on the broker."""
        subtopics = "+/+/state", "+/+/counts/#", "follow"
        return [*(f"{self.base_topic}/{subtopic}" for subtopic in subtopics), f"{self._sensor_prefix}/+/config"]

    @property
    def is_complete(self) -> bool:
        """Whether the topics of every zone are known, so that any other zone topic is stale."""
        cameras = self._zone_topics.values()
        return bool(cameras) and all(zones is not None and None not in zones.values() for zones in cameras)

    def apply_event(self, event: Event) -> None:
        if event["event"] == "started":
            self._zone_topics, self._detect = dict.fromkeys(event["cameras"]), event["detect"]
            self.payloads |= {self._get_camera_topic(camera): "offline" for camera in event["cameras"]}
        elif event["event"] == "camera":
            status = "online" if event["state"] == "online" else "offline"
            self.payloads[self._get_camera_topic(event["camera"])] = status
        elif event["event"] == "label":
            self.payloads[f"{self._get_zone_topic(event['camera'], event['zone'])}/state"] = _serialize_state(event)
        elif event["event"] == "counts":
            self._update_counts(event)
        elif event["event"] in ("gallery", "follow"):
            self.payloads[f"{self.base_topic}/{event['event']}"] = serialize_event(event)
        elif event["event"] == "zones":
            self._rebuild_zones(event["camera"], [entry["zone"] for entry in event["zones"]])

    def _rebuild_zones(self, camera: str, zones: list[str | None]) -> None:
        old_topics = self._zone_topics.get(camera) or {}
        self._zone_topics[camera] = {
            zone: old_topics.pop(zone, None) or (None if self._detect else self._add_label_topics(camera, zone))
            for zone in zones
        }
        for topics in old_topics.values():
            self._delete_topics(topics or set())

    def _add_label_topics(self, camera: str, zone: str | None) -> set[str]:
        state_topic = f"{self._get_zone_topic(camera, zone)}/state"
        payloads = {state_topic: _serialize_state({"camera": camera, "zone": zone, "label": None})}
        if self._has_discovery:
            # null renders as None, which a sensor shows as unknown
            payloads[self._get_discovery_topic(state_topic)] = self._build_discovery_message(
                state_topic,
                camera,
                name=_join_names(camera, zone),
                state_topic=state_topic,
                value_template="{{ value_json.display_label }}",
                json_attributes_topic=state_topic,
                icon="mdi:eye-outline",
            )
        self.payloads |= payloads
        return set(payloads)

    def _update_counts(self, event: Event) -> None:
        """Keep one topic for the zone's sums and one for each label, each with a sensor for both of its counts."""
        camera, zone = event["camera"], event["zone"]
        base_topic, location = f"{self._get_zone_topic(camera, zone)}/counts", {"camera": camera, "zone": zone}
        entries = {base_topic: location | {key: event[key] for key in _COUNT_SENSORS}}
        for entry in event["classes"]:
            slug = _UNKNOWN_SLUG if entry["label"] is None else compute_short_hash(entry["label"])
            entries[f"{base_topic}/{slug}"] = location | entry
        topics = set(entries)
        for topic, counts in entries.items():
            if self._counts.get(topic) != counts:
                self._counts[topic], self.payloads[topic] = counts, serialize_event(counts)
            if self._has_discovery:
                topics.update(self._add_count_sensor(topic, counts, key) for key in _COUNT_SENSORS)
        zone_topics = self._zone_topics[camera]
        assert zone_topics is not None
        self._delete_topics((zone_topics[zone] or set()) - topics)
        zone_topics[zone] = topics

    def _add_count_sensor(self, state_topic: str, counts: dict[str, Any], key: str) -> str:
        """Add the discovery message for `counts[key]`, and return its topic."""
        sensor_key, (suffix, settings) = f"{state_topic}/{key}", _COUNT_SENSORS[key]
        if (topic := self._get_discovery_topic(sensor_key)) not in self.payloads:
            label_text = format_label(counts["label"]) if "label" in counts else None
            self.payloads[topic] = self._build_discovery_message(
                sensor_key,
                counts["camera"],
                name=_join_names(counts["camera"], counts["zone"], label_text, suffix),
                state_topic=state_topic,
                value_template=f"{{{{ value_json.{key} }}}}",
                **settings,
            )
        return topic

    def _delete_topics(self, topics: set[str]) -> None:
        for topic in topics:
            del self.payloads[topic]
            self._counts.pop(topic, None)

    def _get_camera_topic(self, camera: str) -> str:
        return f"{self.base_topic}/{make_slug(camera)}/status"

    def _get_zone_topic(self, camera: str, zone: str | None) -> str:
        return f"{self.base_topic}/{make_slug(camera)}/{make_slug(zone) if zone else _WHOLE_FRAME_SLUG}"

    def _get_discovery_topic(self, sensor_key: str) -> str:
        return f"{self._sensor_prefix}/{compute_short_hash(sensor_key)}/config"

    def _build_discovery_message(self, sensor_key: str, camera: str, **settings: str) -> str:
        config = {
            **settings,
            "unique_id": f"{self._node_id}-{compute_short_hash(sensor_key)}",
            "availability": [{"topic": self.status_topic}, {"topic": self._get_camera_topic(camera)}],
            "availability_mode": "all",
            "device": {"identifiers": [self._node_id], "name": self._device_name, "model": "edgefsl"},
            "origin": {"name": "edgefsl", "sw_version": self._version},
        }
        return serialize_event(config)


def _join_names(*names: str | None) -> str:
    return " ".join(name for name in names if name)


def _serialize_state(event: Event) -> str:
    label = event["label"]
    return serialize_event(event | {"display_label": None if label is None else format_label(label)})
