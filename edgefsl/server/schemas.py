"""Request and response bodies. The class names are the public OpenAPI schema names."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from edgefsl.enrollment.guided import DEFAULT_SHOT_COUNT
from edgefsl.errors import InputError
from edgefsl.gallery.shots import normalize_name
from edgefsl.imaging.camera_mode import CameraMode
from edgefsl.live.frame_reader import ConnectionState
from edgefsl.recognizer.results import EnrollReport, ShotWarning, Verdict

Pixels = Annotated[int, Field(ge=0, le=100_000)]
Box = Annotated[list[Pixels], Field(min_length=4, max_length=4, description="x, y, width and height, in pixels.")]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Target(_Request):
    """The class to enroll in: specify `name`, or set `background`."""

    name: str | None = None
    background: bool = False

    def get_class_name(self) -> str | None:
        """Return the normalized class name, or None for the background."""
        if self.background == (self.name is not None):
            raise InputError("expected exactly one of `name` and `background=true`. Specify one of them.")
        return None if self.name is None else normalize_name(self.name)


class NewRecording(Target):
    camera: str | None = Field(None, description="Default: the first camera.")
    zone: str | None = Field(None, description="Required if the camera has several zones.")
    shots: int = Field(DEFAULT_SHOT_COUNT, ge=1, le=100, description="The maximum number of frames to enroll.")
    start: float | None = Field(None, allow_inf_nan=False, description="On the `clock` of /api/feed. Default: now.")


class Filing(Target):
    existing: bool = Field(False, description="Fail unless the class `name` exists.")


class NewStill(_Request):
    camera: str | None = Field(None, description="Default: the first camera.")
    frame: int | None = Field(None, description="The `index` of a frame that /api/feed just sent. Default: the latest.")


class NewObject(_Request):
    name: str
    box: Box


class UndoRequest(_Request):
    key: str = Field(description="The `Idempotency-Key` of the request to revert.")


class NewZone(_Request):
    name: str
    box: Box
    camera: str | None = Field(None, description="The camera that the zone belongs to. Default: the first camera.")
    move: bool = Field(True, description="If false, fail if the camera has a zone named `name`.")


class Renaming(_Request):
    name: str
    merge: bool = Field(False, description="Merge the classes if one named `name` exists.")
    version: str | None = Field(None, description="Of the class `name`. Fail if that has changed since.")


class Problem(BaseModel):
    detail: str


class Health(BaseModel):
    status: Literal["ok", "degraded"]


class Recording(BaseModel):
    id: int


class Report(BaseModel):
    name: str | None = Field(description="null for the background.")
    added: int
    shots: int
    distinct_views: int
    verdict: Verdict
    advice: str
    looks_like: str | None
    doubts: list[ShotWarning]

    @classmethod
    def build_from_report(cls, report: EnrollReport) -> "Report":
        return cls.model_validate(report, from_attributes=True)


class Batch(BaseModel):
    id: int


class BatchFile(BaseModel):
    index: int
    added: bool = Field(description="false if its class had the same image already.")
    warning: str | None = Field(description='A predicate, such as "is blurred".')


class BatchReport(BaseModel):
    reports: list[Report] = Field(description="One for each class that gained shots.")
    files: list[BatchFile]


class EditSummary(BaseModel):
    key: str
    summary: str
    time: str
    undone: bool


class ClassCount(BaseModel):
    label: str | None = Field(description="null for unknown objects.")
    current: int
    total: int


class Counts(BaseModel):
    current: int = Field(description="Objects that have appeared and not left.")
    total: int = Field(description="Objects that have left since the start.")
    classes: list[ClassCount]


class ObjectStatus(BaseModel):
    track: int
    label: str | None = Field(description="null for an unknown object.")
    nearest: str | None
    score: float
    box: list[float] = Field(description="x, y, width and height, in pixels.")


class Detection(BaseModel):
    box: list[float] = Field(min_length=4, max_length=4, description="x, y, width and height, in pixels.")
    label: str | None = Field(description="null for an object that is not enrolled.")
    nearest: str | None = Field(description="The nearest class; null for a gallery without classes.")
    score: float = Field(description="From 0 to 1: the confidence that `box` holds an object of the class `nearest`.")


class Detections(BaseModel):
    detections: list[Detection] = Field(description="Highest score first.")


class Still(BaseModel):
    id: int
    frame: int
    width: int
    height: int
    objects: list[Detection] = Field(description="The tracked objects, then further proposals, which score 0.")


class ZoneStatus(BaseModel):
    zone: str | None = Field(description="null for the whole frame.")
    box: Box | None
    label: str | None = Field(description="The debounced label; null for unknown.")
    nearest: str | None
    score: float | None = Field(description="The latest frame's score for `nearest`.")
    counts: Counts | None = Field(description="With detection, which leaves `label`, `nearest` and `score` null.")


class CameraStatus(BaseModel):
    name: str
    source: str
    state: ConnectionState
    message: str | None
    width: int | None
    height: int | None
    mode: CameraMode | None = Field(description="What a USB or CSI camera provides, while it is online.")
    requested_mode: CameraMode | None
    damaged_frames: int = Field(description="Frames skipped as damaged or missing since the start.")
    mode_differs: bool = Field(description="Whether `mode` differs from `requested_mode`.")
    fps: float = Field(description="Frames processed per second.")
    still: bool = Field(description="No motion is detected, so most frames are skipped.")
    latency_ms: float = Field(description="From a frame's capture to its result.")
    zones_fixed: bool = Field(description="The zones come from --zone or the settings file, and are read-only.")
    zones: list[ZoneStatus]
    objects: list[ObjectStatus] = Field(description="With detection: those that the latest frame shows.")


class SinkStatus(BaseModel):
    sink: str
    delivered: int
    queued: int
    dropped: int
    problem: str | None


class FollowStatus(BaseModel):
    source: str = Field(description="The export's path, or its URL without path and credentials.")
    polls: int = Field(description="Polls completed since the start.")
    problem: str | None = Field(description="Why the last poll left the gallery possibly out of date.")


class Status(BaseModel):
    device: str
    model: str
    matcher: str
    threshold: float
    detect: bool = Field(description="Objects are tracked and counted, and zones have no label.")
    stalled: bool = Field(description="The recognition loop is not responding, so the labels are out of date.")
    gallery_revision: int = Field(description="Changes whenever classes, shots, zones or stored settings do.")
    gallery_id: str | None = Field(description="A hash of the gallery in use, which is equal for equal galleries.")
    follow: FollowStatus | None = Field(description="null without --follow.")
    review_revision: int = Field(description="Changes whenever the review queue does.")
    cameras: list[CameraStatus]
    sinks: list[SinkStatus]


class FeedFrame(BaseModel):
    serial: int
    index: int
    width: int = Field(description="Of the camera's frame, which boxes refer to. The JPEG may be smaller.")
    height: int
    objects: list[ObjectStatus]


class Feed(BaseModel):
    instance: str = Field(description="Changes when the server restarts.")
    clock: float = Field(description="The server's monotonic clock, in seconds.")
    status: Status
    stored_revision: int = Field(description="Of the gallery. `status.gallery_revision` follows after a refit.")
    warning_revision: int | None = Field(description="The gallery revision that the cached warnings describe.")
    edit_revision: int = Field(description="Changes whenever /api/edits does.")
    events: list[dict[str, Any]] = Field(description="Up to 50, oldest first.")
    frame: FeedFrame | None
    recording_box: list[float] | None = Field(description="The likeliest box of the recorded object, in pixels.")


class GalleryClass(BaseModel):
    name: str
    shots: list[int]
    version: str = Field(description="Changes whenever `shots` does.")


class Classes(BaseModel):
    classes: list[GalleryClass]
    background: list[int]
    background_version: str


class ClassWarnings(BaseModel):
    name: str
    few_views: bool
    confused_with: dict[str, int] = Field(description="For each other class, the number of shots nearer to it.")
    doubts: list[ShotWarning]


class ReviewItem(BaseModel):
    id: int
    kind: Literal["unknown", "close-call"]
    time: str
    camera: str
    zone: str | None
    nearest: str | None
    score: float
    candidates: list[str] = Field(description="Up to three classes, nearest first.")
    track: int | None = Field(description="null without detection.")
    views: int = Field(description="The number of crops.")
