"""Building a monitor from its settings: the recognizer, the sinks and the video recorder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from edgefsl.api import Recognizer
from edgefsl.errors import GalleryError
from edgefsl.live.monitor import Monitor
from edgefsl.live.settings import Settings
from edgefsl.live.sinks.base import Sink
from edgefsl.live.sinks.text import FileSink
from edgefsl.live.video_recorder import VideoRecorder

log = logging.getLogger(__name__)


@contextmanager
def create_monitor(settings: Settings, console: bool = False) -> Iterator[Monitor]:
    """Yield a monitor that is ready for `run_loop`. With `console`, the gallery and the cameras need not exist yet."""
    with ExitStack() as stack:
        recognizer = Recognizer.open(
            settings.gallery,
            settings.model,
            matcher=settings.matcher,
            tolerance=settings.tolerance,
            engine=settings.engine,
            create=console or settings.follow is not None,
        )
        stack.enter_context(recognizer)
        recognizer.enrollment_replaces_settings = False  # a service's options apply to that run only
        monitor = Monitor(recognizer, settings, _create_sinks(settings, stack), wait_for_devices=console)
        if settings.follow:
            from edgefsl.live.follower import GalleryFollower

            monitor.follower = GalleryFollower(recognizer, settings.follow, overrides_model=bool(settings.model))
            stack.enter_context(monitor.follower.run_in_background())
            if not console and any(camera.reader.is_file for camera in monitor.cameras.values()):
                monitor.follower.wait_for_first_poll()  # a file could end before the first update
        elif not console and not recognizer.classes():
            gallery_path = recognizer.gallery.path
            if all(camera.reader.is_file for camera in monitor.cameras.values()):
                raise GalleryError.create_empty_error(gallery_path)
            log.warning("The gallery %s is empty, so everything is unknown until a class is enrolled.", gallery_path)
        if settings.save:
            monitor.observers.append(stack.enter_context(closing(VideoRecorder(settings.save))))
        yield monitor


def _create_sinks(settings: Settings, stack: ExitStack) -> list[Sink]:
    sinks: list[Sink] = [FileSink(settings.log)] if settings.log else []
    if settings.mqtt:
        from edgefsl.live.sinks.mqtt import MqttSink

        mqtt_sink = MqttSink(settings.mqtt, settings.name)
        stack.enter_context(mqtt_sink.lock_base_topic())
        sinks.append(mqtt_sink)
    if settings.webhook:
        from edgefsl.live.sinks.webhook import WebhookSink

        sinks.append(WebhookSink(settings.webhook))
    return sinks
