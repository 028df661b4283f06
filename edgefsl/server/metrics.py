"""A monitor's Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.follower import GalleryFollower
from edgefsl.live.frame_reader import ConnectionState
from edgefsl.live.monitor import Monitor
from edgefsl.live.sinks.base import Sink

METRICS_MEDIA_TYPE = "text/plain; version=0.0.4"

# Metric name: help text and value getter. A name that ends in _total is a counter, and any other is a gauge.
_CAMERA_METRICS: dict[str, tuple[str, Callable[[CameraPipeline], float]]] = {
    "camera_online": ("1 while frames arrive.", lambda camera: camera.state is ConnectionState.ONLINE),
    "camera_outages_total": ("Times that the camera was lost or frozen.", lambda camera: camera.outage_count),
    "frames_total": ("Frames processed.", lambda camera: camera.frame_count),
    "frames_skipped_total": ("Frames skipped for a newer one.", lambda camera: camera.reader.skipped_frame_count),
    "frames_damaged_total": ("Damaged frames skipped.", lambda camera: camera.reader.damaged_frame_count),
    "inferences_total": ("Frames and crops sent to a network.", lambda camera: camera.inference_count),
    "latency_seconds": ("Moving average of the time from capture to result.", lambda camera: camera.latency),
}
_SINK_METRICS: dict[str, tuple[str, Callable[[Sink], float]]] = {
    "events_delivered_total": ("Events delivered to the sink.", lambda sink: sink.delivered_count),
    "events_dropped_total": ("Events dropped without delivery.", lambda sink: sink.dropped_count),
    "events_queued": ("Events waiting for delivery.", lambda sink: sink.queued_count),
}
_FOLLOW_METRICS: dict[str, tuple[str, Callable[[GalleryFollower], float]]] = {
    "follow_polls_total": ("Polls of the followed export.", lambda follower: follower.poll_count),
    "follow_failures_total": ("Polls that ended with a problem.", lambda follower: follower.failure_count),
    "follow_last_success_timestamp_seconds": (
        "When the gallery was last known to equal the export; 0 if never.",
        lambda follower: follower.success_time or 0,
    ),
}


class _MonitorCollector(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        cameras, sinks = self._monitor.cameras.values(), self._monitor.sinks
        for name, (help_text, get_camera_value) in _CAMERA_METRICS.items():
            yield _build_family(
                name, help_text, ["camera"], [([camera.name], get_camera_value(camera)) for camera in cameras]
            )
        zones = [
            ([camera.name, state.name or ""], state)
            for camera in cameras
            for state in camera.zone_states
            if not camera.counter
        ]
        yield _build_family(
            "label",
            "1 for each zone's debounced label, which is empty for unknown.",  # no class name is empty
            ["camera", "zone", "label"],
            [([*labels, state.debouncer.label or ""], 1) for labels, state in zones],
        )
        scores = [(labels, match.score) for labels, state in zones if (match := state.match)]
        yield _build_family("score", "The latest frame's score.", ["camera", "zone"], scores)
        counts = [
            ([camera.name, zone_name or "", label or ""], current, zone_counts.total[label])
            for camera in cameras
            for zone_name, zone_counts in (camera.counter.counts.items() if camera.counter else ())
            for label, current in zone_counts.current.items()
        ]
        label_names = ["camera", "zone", "label"]
        yield _build_family(
            "objects_current",
            "Objects that have appeared and not left.",
            label_names,
            [(labels, current) for labels, current, _ in counts],
        )
        yield _build_family(
            "objects_total",
            "Objects that have left, by their final label.",
            label_names,
            [(labels, total) for labels, _, total in counts],
        )
        yield _build_family("threshold", "Minimum score for a label.", [], [([], self._monitor.recognizer.threshold)])
        if gallery_id := self._monitor.gallery_id:
            yield _build_family("gallery_info", "1, with the id of the gallery in use.", ["id"], [([gallery_id], 1)])
        if follower := self._monitor.follower:
            for name, (help_text, get_follow_value) in _FOLLOW_METRICS.items():
                yield _build_family(name, help_text, [], [([], get_follow_value(follower))])
        for name, (help_text, get_sink_value) in _SINK_METRICS.items():
            yield _build_family(name, help_text, ["sink"], [([sink.kind], get_sink_value(sink)) for sink in sinks])


def render_metrics(monitor: Monitor) -> bytes:
    """Return the current metrics of `monitor` in the Prometheus text format."""
    return generate_latest(_MonitorCollector(monitor))


def _build_family(
    name: str, help_text: str, label_names: list[str], samples: Iterable[tuple[list[str], float]]
) -> Metric:
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_class(f"edgefsl_{name}", help_text, labels=label_names)
    for label_values, value in samples:
        family.add_metric(label_values, value)
    return family
