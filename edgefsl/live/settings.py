"""The settings of `run` and `serve`, from a TOML file and from command-line options."""

import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from edgefsl.config_files import read_toml
from edgefsl.detection.tracking import DEFAULT_MAX_LOST_SECONDS
from edgefsl.errors import InputError, format_validation_error
from edgefsl.gallery.shots import normalize_name
from edgefsl.imaging.camera_mode import CameraMode
from edgefsl.imaging.geometry import Zone
from edgefsl.imaging.source_spec import validate_mode

MAX_CAMERAS, MAX_ZONES = 16, 64
_MAX_FILE_BYTES = 1_000_000


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    return (info.context or Path()) / path.expanduser()


def validate_name(name: str) -> str:
    """Validate and normalize a device, camera or zone name by the rules for class names."""
    try:
        return normalize_name(name)
    except InputError as error:
        raise InputError(str(error).replace("class name", "name")) from None


def _validate_url(url: str, *schemes: str) -> str:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        is_valid = parts.scheme in schemes and host and parts.port != 0 and url.isprintable() and " " not in url
    except ValueError:  # its message may quote the password
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"write {' or '.join(f'{scheme}://' for scheme in schemes)}, then [USER:PASSWORD@]HOST[:PORT]. "
            "In a password, write / as %2F, ? as %3F, # as %23 and a space as %20."
        )
    return url


def _make_url_validator(*schemes: str) -> AfterValidator:
    return AfterValidator(lambda url: _validate_url(url, *schemes))


def _validate_topic(topic: str) -> str:
    if not re.fullmatch(r"[^$#+/][^#+]{0,199}", topic) or not topic.isprintable():
        raise ValueError("a topic has 1 to 200 characters, no # or +, and does not start with $ or /.")
    return topic.rstrip("/")


def _parse_zones(zones: object) -> list[Zone]:
    if isinstance(zones, dict):
        boxes = {name: ",".join(map(str, box)) if isinstance(box, list) else box for name, box in zones.items()}
        for name, box in boxes.items():
            if not re.fullmatch(r"\d+( ?, ?\d+){3}", str(box)):
                raise ValueError(f"zone '{name}' must be [x, y, width, height], in whole pixels.")
        zones = [Zone(**vars(Zone.parse_spec(box)) | {"name": name}) for name, box in boxes.items()]
    if not isinstance(zones, list) or not all(isinstance(zone, Zone) for zone in zones):
        raise ValueError("write zones = { NAME = [x, y, width, height] }.")
    if len(zones) > MAX_ZONES:
        raise ValueError(f"a camera has {MAX_ZONES} zones at most.")
    zones_by_name = {validate_name(zone.name): zone for zone in zones}
    if len(zones_by_name) < len(zones):
        raise ValueError("two zones have the same name. Give each its own: NAME=x,y,w,h.")
    return [Zone(**vars(zone) | {"name": name}) for name, zone in zones_by_name.items()]


File = Annotated[Path, AfterValidator(_resolve_relative_path)]
Name = Annotated[str, AfterValidator(validate_name)]
Topic = Annotated[str, AfterValidator(_validate_topic)]
Seconds = Annotated[float, Field(ge=0, le=86_400, strict=True)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class CameraSettings(_Table):
    source: str = Field(min_length=1, repr=False)
    zones: Annotated[list[Zone] | None, BeforeValidator(_parse_zones)] = None  # None: the camera's stored zones
    replay: bool | None = None  # play a file in real time, in a loop. None: only under `serve`
    lost_after: Annotated[Seconds, Field(gt=0)] = 3.0  # without a frame
    frozen_after: Seconds = 10.0  # of bit-identical frames; 0 disables the check
    resolution: str | None = None  # WIDTHxHEIGHT
    fps: float | None = Field(default=None, strict=True)
    pixel_format: str | None = None  # FourCC

    @property
    def requested_mode(self) -> CameraMode | None:
        return CameraMode.parse_options(self.resolution, self.fps, self.pixel_format)

    @model_validator(mode="after")
    def _validate_mode(self) -> "CameraSettings":
        validate_mode(self.source, self.requested_mode)
        return self

    @field_validator("source", mode="before")
    @classmethod
    def _resolve_source(cls, source: object, info: ValidationInfo) -> object:
        if type(source) is int:
            return str(source)
        if info.context and isinstance(source, str) and not re.search(r"^\d*$|://|!", source):
            return str(_resolve_relative_path(Path(source), info))
        return source


class DebounceSettings(_Table):
    name_after: Seconds = 0.25
    unknown_after: Seconds = 1.0
    allow_for_hands: bool = True


class TrackingSettings(_Table):
    left_after: Annotated[Seconds, Field(gt=0)] = DEFAULT_MAX_LOST_SECONDS  # without a sighting


class MqttSettings(_Table):
    url: Annotated[str, _make_url_validator("mqtt", "mqtts")] = Field(repr=False)
    topic: Topic | None = None  # None: edgefsl/NAME
    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None
    discovery: bool = True
    discovery_prefix: Topic = "homeassistant"

    @model_validator(mode="after")
    def _validate_tls(self) -> "MqttSettings":
        if (self.ca_file or self.cert_file) and urlsplit(self.url).scheme != "mqtts":
            raise ValueError("certificates are for TLS, so the url must start with mqtts://.")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file.")
        return self

    @model_validator(mode="after")
    def _validate_address(self) -> "MqttSettings":
        parts = urlsplit(self.url)
        if parts.path.strip("/") or parts.query or parts.fragment:  # the start of a password would parse as the host
            raise ValueError(
                "the url takes no path or query. Set the topic with the key `topic`. "
                "In a password, write / as %2F, ? as %3F and # as %23."
            )
        return self


class WebhookSettings(_Table):
    url: Annotated[str, _make_url_validator("http", "https")] = Field(repr=False)
    headers: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$")]
    ] = Field(default={}, repr=False)


class FollowSettings(_Table):
    source: str = Field(min_length=1, repr=False)  # a URL, or an absolute path once validated
    interval: Annotated[Seconds, Field(ge=0.05)] = 5.0  # between polls
    token_file: File | None = None
    max_megabytes: float = Field(default=2000, gt=0, le=1e6, strict=True)

    @property
    def is_url(self) -> bool:
        return not self.source.startswith("/")

    @field_validator("source")
    @classmethod
    def _resolve_source(cls, source: str, info: ValidationInfo) -> str:
        source = source.removeprefix("file://")
        if re.search(r"://|\?token=", source):  # a URL without its scheme must not be logged as a path
            return _validate_url(source, "http", "https")
        return str(_resolve_relative_path(Path(source), info).absolute())


class ConsoleSettings(_Table):
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8765, ge=0, le=65_535)
    allowed_hosts: list[str] = []
    token_file: File | None = None  # None: beside the gallery


class Settings(_Table):
    name: Name = Field(default_factory=socket.gethostname)
    gallery: File | None = None
    # These three override the gallery's stored settings for one run. None follows the stored value.
    model: str | None = None
    matcher: str | None = None
    tolerance: float | None = None
    engine: str = "auto"
    detect: bool = Field(default=False, strict=True)
    log: File | None = None
    save: File | None = None
    cameras: dict[Name, CameraSettings] = Field(default={}, max_length=MAX_CAMERAS)
    tracking: TrackingSettings = TrackingSettings()
    steady: DebounceSettings = DebounceSettings()
    mqtt: MqttSettings | None = None
    webhook: WebhookSettings | None = None
    follow: FollowSettings | None = None
    console: ConsoleSettings = ConsoleSettings()

    @field_validator("model")
    @classmethod
    def _resolve_model(cls, model: str | None, info: ValidationInfo) -> str | None:
        directory = _resolve_relative_path(Path(model), info) if model and info.context else None
        return str(directory) if directory and directory.is_dir() else model

    @classmethod
    def read_file(cls, path: Path) -> "Settings":
        """Read a TOML file. Its relative paths are resolved against its directory."""
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over a megabyte, so it is not a settings file.")
        try:
            return cls.model_validate(read_toml(path), context=path.absolute().parent)
        except ValidationError as error:
            raise InputError(f"{path}: {_format_settings_error(error)}") from None

    def apply_overrides(self, changes: Mapping[str, Any]) -> "Settings":
        """Return a copy with the keys in `changes` replaced. Tables are merged, and a value of None is ignored."""
        try:
            return self.model_validate(_merge_settings(self, changes))
        except ValidationError as error:
            raise InputError(_format_settings_error(error)) from None


def build_camera_settings(source: str, zones: list[Zone] | None) -> CameraSettings:
    """Return the default settings for `source` with `zones`. Raise InputError if either is invalid."""
    try:
        return CameraSettings(source=source) if zones is None else CameraSettings(source=source, zones=zones)
    except ValidationError as error:
        raise InputError(_format_settings_error(error)) from None


def _merge_settings(old: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = {key: value for key, value in dict(old or {}).items() if value is not None}
    for key, value in changes.items():
        if isinstance(value, Mapping):
            value = _merge_settings(merged.get(key), value) or None
        if value is not None:
            merged[key] = value
    return merged


def _format_settings_error(error: ValidationError) -> str:
    unknown_keys = [".".join(map(str, item["loc"])) for item in error.errors() if item["type"] == "extra_forbidden"]
    if unknown_keys:  # a misspelled key also leaves a required key missing, which is the less useful error
        return f"there is no setting named {unknown_keys[0]}. docs/run.md lists them."
    return format_validation_error(error).replace("Value error, ", "")
