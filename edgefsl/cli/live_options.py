"""The options and signal handling that `run` and `serve` share."""

import functools
import inspect
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgefsl.cli.options import (
    EngineOption,
    FpsOption,
    GalleryOption,
    JsonOption,
    MatcherOption,
    ModelOption,
    PixelFormatOption,
    ResolutionOption,
    ToleranceOption,
    WholeFrameOption,
    parse_zone,
)
from edgefsl.errors import InputError

if TYPE_CHECKING:
    from edgefsl.imaging.geometry import Zone
    from edgefsl.live.monitor import Monitor
    from edgefsl.live.settings import Settings

_INPUT_PANEL, _OUTPUT_PANEL = "Sources", "Event output"

CameraOption = Annotated[
    list[int] | None,
    typer.Option("--camera", min=0, metavar="N", help="A camera index. May be repeated.", rich_help_panel=_INPUT_PANEL),
]
SourceOption = Annotated[
    list[str] | None,
    typer.Option(
        "--source",
        metavar="[NAME=]SOURCE",
        help="A video, a URL, csi://0 or a GStreamer pipeline. May be repeated.",
        rich_help_panel=_INPUT_PANEL,
    ),
]
ZoneOption = Annotated[
    list[str] | None,
    typer.Option(
        "--zone",
        metavar="NAME[=x,y,w,h]",
        help="A box or stored zone, with its own label or counts. May be repeated. Default: the source's stored zones.",
        rich_help_panel=_INPUT_PANEL,
    ),
]
ReplayOption = Annotated[
    bool | None,
    typer.Option(
        "--replay/--no-replay",
        help="Loop a video file in real time, like a camera. Default: only under serve.",
        show_default=False,
        rich_help_panel=_INPUT_PANEL,
    ),
]
DetectOption = Annotated[
    bool | None,
    typer.Option(
        "--detect/--no-detect",
        help="Find, track and count objects, instead of labeling each zone as a whole.",
        show_default=False,
    ),
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="A TOML settings file. Options override its values.")
]
LogOption = Annotated[
    Path | None,
    typer.Option("--log", metavar="FILE", help="Append events here, as JSON Lines.", rich_help_panel=_OUTPUT_PANEL),
]
MqttOption = Annotated[
    str | None,
    typer.Option(
        "--mqtt",
        metavar="URL",
        envvar="EDGEFSL_MQTT",
        help="mqtt://USER:PASSWORD@HOST, or mqtts://.",
        rich_help_panel=_OUTPUT_PANEL,
    ),
]
WebhookOption = Annotated[
    str | None,
    typer.Option(
        "--webhook",
        metavar="URL",
        envvar="EDGEFSL_WEBHOOK",
        help="POST each event here.",
        rich_help_panel=_OUTPUT_PANEL,
    ),
]
NameOption = Annotated[
    str | None,
    typer.Option(
        "--name",
        help="The device name in events and MQTT topics. Default: the host name.",
        rich_help_panel=_OUTPUT_PANEL,
    ),
]
SaveOption = Annotated[
    Path | None,
    typer.Option(
        "--save", metavar="DIR", help="Write an annotated video into this directory.", rich_help_panel=_OUTPUT_PANEL
    ),
]
FollowOption = Annotated[
    str | None,
    typer.Option(
        "--follow",
        metavar="URL_OR_PATH",
        envvar="EDGEFSL_FOLLOW",
        help="Keep the gallery equal to this export, or to that of the `serve` at this URL. "
        "A token is read from EDGEFSL_FOLLOW_TOKEN.",
    ),
]
FollowIntervalOption = Annotated[
    float | None, typer.Option("--follow-interval", metavar="SECONDS", help="The time between polls. Default: 5.")
]


@dataclass(frozen=True)
class LiveOptions:
    """The options of both commands. A new field is a new option of each."""

    detect: DetectOption = None
    camera_indices: CameraOption = None
    source_specs: SourceOption = None
    resolution: ResolutionOption = None
    fps: FpsOption = None
    pixel_format: PixelFormatOption = None
    zone_specs: ZoneOption = None
    whole_frame: WholeFrameOption = False
    replay: ReplayOption = None
    config_path: ConfigOption = None
    log_path: LogOption = None
    mqtt_url: MqttOption = None
    webhook_url: WebhookOption = None
    device_name: NameOption = None
    output_directory: SaveOption = None
    gallery_path: GalleryOption = None
    follow_source: FollowOption = None
    follow_interval: FollowIntervalOption = None
    model: ModelOption = None
    matcher: MatcherOption = None
    tolerance: ToleranceOption = None
    engine: EngineOption = None
    as_json: JsonOption = False


def add_live_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the first parameter of `command`, a LiveOptions, with its fields. Typer reads options from signatures."""
    shared_parameters = inspect.signature(LiveOptions).parameters
    parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared_parameters.values()]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        options = LiveOptions(**{name: arguments.pop(name) for name in shared_parameters})
        command(options, **arguments)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def build_settings(
    options: LiveOptions, has_console: bool, host: str | None = None, port: int | None = None
) -> "Settings":
    """Override the settings file with the options that are not None. Source options replace the file's cameras."""
    from edgefsl.imaging.camera_mode import CameraMode
    from edgefsl.imaging.source_spec import is_local_camera, validate_mode
    from edgefsl.live.settings import Settings

    if options.zone_specs and options.whole_frame:
        raise typer.BadParameter("give --zone or --whole-frame, not both.")
    settings = Settings.read_file(options.config_path) if options.config_path else Settings()
    sources = [*map(str, options.camera_indices or ()), *(options.source_specs or ())]
    overrides: dict[str, Any] = {
        "name": options.device_name,
        "gallery": options.gallery_path,
        "model": options.model,
        "matcher": options.matcher,
        "tolerance": options.tolerance,
        "engine": options.engine,
        "detect": options.detect,
        "log": options.log_path,
        "save": options.output_directory,
        "mqtt": {"url": options.mqtt_url},
        "webhook": {"url": options.webhook_url},
        "follow": {"source": options.follow_source, "interval": options.follow_interval},
        "console": {"host": host, "port": port},
    }
    if not (sources or settings.cameras or has_console):
        raise typer.BadParameter("say what to watch: --camera 0, --source VIDEO, or a --config file with cameras.")
    try:
        if sources or not settings.cameras:
            settings.cameras = {}
            overrides["cameras"] = _parse_cameras(sources or ["0"])
        settings = settings.apply_overrides(overrides)
        camera_overrides: dict[str, dict[str, Any]] = {}
        for camera_name, camera in settings.cameras.items():
            default_replay = has_console if camera.replay is None else camera.replay
            camera_overrides[camera_name] = {"replay": default_replay if options.replay is None else options.replay}
            if options.zone_specs or options.whole_frame:
                camera_overrides[camera_name]["zones"] = [
                    _resolve_zone(spec, settings.gallery, camera.source) for spec in options.zone_specs or ()
                ]
        mode = CameraMode.parse_options(options.resolution, options.fps, options.pixel_format)
        local_cameras = [name for name, camera in settings.cameras.items() if is_local_camera(camera.source)]
        for camera_name in local_cameras or camera_overrides:  # without a local camera, validate_mode rejects any mode
            validate_mode(settings.cameras[camera_name].source, mode)
            camera_overrides[camera_name] |= {
                "resolution": options.resolution,
                "fps": options.fps,
                "pixel_format": options.pixel_format,
            }
        return settings.apply_overrides({"cameras": camera_overrides})
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


@contextmanager
def run_until_signal(settings: "Settings", as_json: bool, has_console: bool = False) -> Iterator["Monitor"]:
    """Yield a monitor that prints its events to stdout, and stops on SIGINT or SIGTERM."""
    from edgefsl.live.service import create_monitor
    from edgefsl.live.sinks.text import StdoutSink

    with create_monitor(settings, has_console) as monitor:
        monitor.sinks.append(StdoutSink(as_json, monitor.stop))
        previous_handlers = {
            signal_number: signal.signal(signal_number, lambda *_: monitor.stop())
            for signal_number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield monitor
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
    if monitor.has_blocked_reader:  # a thread that returns from OpenCV during interpreter shutdown aborts the process
        sys.stderr.flush()
        os._exit(0)


def _parse_cameras(sources: list[str]) -> dict[str, dict[str, str]]:
    cameras = {}
    for number, text in enumerate(sources, 1):
        is_file = os.path.isfile(text)  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        match = None if is_file else re.fullmatch(r"([\w-]+)=(.+)", text)
        name, source = match.groups() if match else ("camera" if number == 1 else f"camera{number}", text)
        if name in cameras:
            raise InputError(f"two sources are named '{name}'. Give each its own name: --source NAME=SOURCE.")
        cameras[name] = {"source": source}
    return cameras


def _resolve_zone(text: str, gallery_path: Path | None, source: str) -> "Zone":
    """Parse a --zone value for `source`. A box needs no gallery, which `serve` may have yet to create."""
    from edgefsl.gallery.store import Gallery
    from edgefsl.imaging.geometry import Zone
    from edgefsl.imaging.source_spec import get_source_id

    if "," in text:
        return Zone.parse_spec(text)
    with Gallery(gallery_path, create=False) as gallery:
        return parse_zone(text, gallery.read_snapshot(), get_source_id(source))
