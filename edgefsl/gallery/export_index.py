"""The schema of an export's gallery.json."""

from typing import Annotated

from pydantic import AwareDatetime, BaseModel, Field

from edgefsl.gallery.schema import LEGACY_SOURCE_ID
from edgefsl.gallery.store import MAX_SHOTS
from edgefsl.matchers.open_set import TOLERANCE_RANGE

FORMAT_VERSION = 2
INDEX_FILE = "gallery.json"

_Integer = Annotated[int, Field(ge=0, lt=2**31)]  # bounded, since SQLite stores it


class Header(BaseModel):
    format_version: int


class ShotEntry(BaseModel):
    name: str | None
    file: str
    origin: str = Field(max_length=4096)
    added: AwareDatetime
    relabeled: AwareDatetime | None = None
    box: tuple[float, float, float, float] | None = None
    scene: int | None = Field(None, ge=0)  # an index into `scenes`


class SceneEntry(BaseModel):
    file: str
    is_complete: bool


class ZoneEntry(BaseModel):
    name: str
    x: int
    y: int
    width: int
    height: int
    frame: tuple[_Integer, _Integer] | None = None
    source: str | None = Field(LEGACY_SOURCE_ID, min_length=1, max_length=4096)  # absent in format 1


class ExportSettings(BaseModel):
    model: str | None = None
    model_version: _Integer | None = None
    matcher: str | None = None
    tolerance: float | None = Field(None, ge=TOLERANCE_RANGE[0], le=TOLERANCE_RANGE[1])

    model_config = {"protected_namespaces": ()}


class Index(Header):
    settings: ExportSettings
    zones: list[ZoneEntry]
    shots: list[ShotEntry] = Field(max_length=MAX_SHOTS)
    scenes: list[SceneEntry] = Field([], max_length=MAX_SHOTS)
