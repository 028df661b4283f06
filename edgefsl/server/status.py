"""A monitor's status and health. These functions run on the event loop, so they must not wait for the database."""

from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.events import get_zone_box
from edgefsl.live.frame_reader import ConnectionState
from edgefsl.live.monitor import Monitor
from edgefsl.live.object_counter import ZoneCounts
from edgefsl.live.sinks.base import Sink
from edgefsl.live.zone_state import ZoneState
from edgefsl.recognizer.labels import round_score
from edgefsl.server.schemas import CameraStatus, Counts, FollowStatus, ObjectStatus, SinkStatus, Status, ZoneStatus


def build_status(monitor: Monitor, review_revision: int) -> Status:
    recognizer, follower = monitor.recognizer, monitor.follower
    return Status(
        device=monitor.name,
        model=recognizer.model.manifest.name,
        matcher=recognizer.matcher,
        threshold=recognizer.threshold,
        detect=monitor.detect,
        stalled=monitor.is_stalled,
        gallery_revision=monitor.revision,
        gallery_id=monitor.gallery_id,
        follow=FollowStatus(source=follower.source_name, polls=follower.poll_count, problem=follower.problem)
        if follower
        else None,
        review_revision=review_revision,
        cameras=[_build_camera_status(camera) for camera in monitor.cameras.values()],
        sinks=[_build_sink_status(sink) for sink in monitor.sinks],
    )


def is_healthy(monitor: Monitor) -> bool:
    return not monitor.is_stalled and all(camera.state is ConnectionState.ONLINE for camera in monitor.cameras.values())


def _build_camera_status(camera: CameraPipeline) -> CameraStatus:
    width, height = camera.size or (None, None)
    counts, objects = (camera.counter.counts, camera.counter.objects) if camera.counter else ({}, [])
    return CameraStatus(
        name=camera.name,
        source=camera.reader.name,
        state=camera.state,
        message=camera.message or None,
        width=width,
        height=height,
        **camera.describe_mode(),
        fps=round(camera.fps, 1),
        damaged_frames=camera.reader.damaged_frame_count,
        still=camera.reader.is_idle,
        latency_ms=round(1000 * camera.latency, 1),
        zones_fixed=camera.zones_are_fixed,
        zones=[_build_zone_status(state, counts.get(state.name)) for state in camera.zone_states],
        objects=[ObjectStatus(**tracked.to_dict()) for tracked in objects],
    )


def _build_zone_status(zone_state: ZoneState, counts: ZoneCounts | None) -> ZoneStatus:
    match = zone_state.match  # read once: the monitor's thread replaces it
    return ZoneStatus(
        zone=zone_state.name,
        box=get_zone_box(zone_state.zone),
        label=zone_state.debouncer.label,
        nearest=match.nearest if match else None,
        score=round_score(match.score) if match else None,
        counts=Counts(**counts.to_dict()) if counts else None,
    )


def _build_sink_status(sink: Sink) -> SinkStatus:
    return SinkStatus(
        sink=sink.kind,
        delivered=sink.delivered_count,
        queued=sink.queued_count,
        dropped=sink.dropped_count,
        problem=sink.error_message,
    )
