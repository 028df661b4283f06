"""Reading and validating an export."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import IO

from PIL import Image
from pydantic import ValidationError

from edgefsl.errors import GalleryError, InputError, format_validation_error
from edgefsl.gallery.export_delta import OMITTED_PREFIX
from edgefsl.gallery.export_index import FORMAT_VERSION, INDEX_FILE, Header, Index, ShotEntry, ZoneEntry
from edgefsl.gallery.shots import NewScene, NewShot, Scene, Shot, decode_shot, normalize_name, sanitize_text
from edgefsl.gallery.snapshot import StoredZone
from edgefsl.imaging.geometry import Box, Zone

_MAX_INDEX_BYTES, _MAX_SHOT_BYTES, _MAX_SHOT_SIDE = 128 << 20, 16 << 20, 4096
_MAX_BOX_EDGE = 1 + 1e-6  # as a fraction of the image; allows for rounding
_DAMAGE_ERRORS = zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, ValueError, OverflowError


class ExportReader:
    """An open export. The ids of its `shots` and their scenes are indices into the lists of gallery.json.

    Damage raises an InputError that starts with `name`. So do images of more than `max_bytes` in total, uncompressed.
    """

    def __init__(self, file: Path | IO[bytes], name: str, max_bytes: int | None = None) -> None:
        self.name = name
        self._validated_members: set[str] = set()
        with self.translate_errors(), ExitStack() as on_failure:
            self._archive = archive = on_failure.enter_context(zipfile.ZipFile(file))
            self._index = index = _read_index(archive)
            member_names = [entry.file for entry in index.shots] + [entry.file for entry in index.scenes]
            members = [archive.getinfo(member) for member in member_names if not member.startswith(OMITTED_PREFIX)]
            if max_bytes and sum(member.file_size for member in members) > max_bytes:
                raise InputError(f"its images are over the limit of {max_bytes / 1e6:g} MB.")
            scenes = [
                Scene(entry_index, _compute_digest(archive, entry.file), entry.is_complete)
                for entry_index, entry in enumerate(index.scenes)
            ]
            self.shots = [
                _read_shot(archive, entry, entry_index, scenes) for entry_index, entry in enumerate(index.shots)
            ]
            self.stored_zones = [_read_zone(entry) for entry in index.zones if entry.frame]  # most recently set first
            self.settings = index.settings
            on_failure.pop_all()

    def close(self) -> None:
        self._archive.close()

    def validate_images(self, shots: Iterable[Shot]) -> None:
        """Decode the images of `shots` and of their scenes, each once."""
        with self.translate_errors():
            for shot in shots:
                member_names = {self._index.shots[shot.id].file}
                if shot.scene:
                    member_names.add(self._index.scenes[shot.scene.id].file)
                for member_name in member_names - self._validated_members:
                    _validate_image(member_name, _read_member(self._archive, member_name, _MAX_SHOT_BYTES))
                    self._validated_members.add(member_name)

    def read_shot_image(self, shot: Shot) -> bytes:
        with self.translate_errors():
            return _read_member(self._archive, self._index.shots[shot.id].file, _MAX_SHOT_BYTES)

    def load_new_shot(self, shot: Shot) -> NewShot:
        """Return `shot` with its image and its scene's."""
        jpeg, scene = self.read_shot_image(shot), None
        if shot.scene:
            with self.translate_errors():
                scene_jpeg = _read_member(self._archive, self._index.scenes[shot.scene.id].file, _MAX_SHOT_BYTES)
            scene = NewScene(scene_jpeg, shot.scene.is_complete)
        return NewShot(
            shot.name, jpeg, shot.origin, added=shot.added, relabeled=shot.relabeled, box=shot.box, scene=scene
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert what a damaged zip file or index raises to InputError, and name the export in every InputError."""
        try:
            yield
        except ValidationError as error:
            raise InputError(f"{self.name}: its {INDEX_FILE} is damaged ({format_validation_error(error)}).") from None
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        except _DAMAGE_ERRORS as error:
            raise InputError(
                f"{self.name} is damaged, or was not written by `edgefsl gallery export` ({error})."
            ) from None


def _read_index(archive: zipfile.ZipFile) -> Index:
    text = _read_member(archive, INDEX_FILE, _MAX_INDEX_BYTES).decode("utf-8-sig")
    if (version := Header.model_validate_json(text).format_version) > FORMAT_VERSION:
        raise InputError(f"it has format version {version}, and this edgefsl reads {FORMAT_VERSION}. Upgrade edgefsl.")
    return Index.model_validate_json(text)


def _read_shot(archive: zipfile.ZipFile, entry: ShotEntry, entry_index: int, scenes: Sequence[Scene]) -> Shot:
    """Return `entry` as a Shot whose id is `entry_index`."""
    name = None if entry.name is None else normalize_name(entry.name)
    digest = _compute_digest(archive, entry.file)
    relabeled = _format_utc(entry.relabeled) if entry.relabeled else None
    box = Box(*entry.box) if entry.box else None
    if box and (min(box.x, box.y) < 0 or max(box.x + box.width, box.y + box.height) > _MAX_BOX_EDGE):
        raise InputError(f"expected the box of {entry.file} in fractions of its image, from 0 to 1, got {entry.box}.")
    if entry.scene is not None and (entry.scene >= len(scenes) or box is None):
        raise InputError(f"expected {entry.file} to have a box and one of the {len(scenes)} scenes, got {entry.scene}.")
    scene = None if entry.scene is None else scenes[entry.scene]
    return Shot(entry_index, name, digest, entry.origin, _format_utc(entry.added), relabeled, box, scene)


def _read_zone(entry: ZoneEntry) -> StoredZone:
    zone = Zone(normalize_name(entry.name), entry.x, entry.y, entry.width, entry.height, entry.frame)
    return StoredZone(zone, entry.source and sanitize_text(entry.source))


def _compute_digest(archive: zipfile.ZipFile, member_name: str) -> str:
    if member_name.startswith(OMITTED_PREFIX):
        return member_name.removeprefix(OMITTED_PREFIX)
    return hashlib.sha256(_read_member(archive, member_name, _MAX_SHOT_BYTES)).hexdigest()


def _format_utc(timestamp: datetime) -> str:
    return timestamp.astimezone(timezone.utc).isoformat()


def _validate_image(member_name: str, jpeg: bytes) -> None:
    try:
        with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
            if max(image.size) > _MAX_SHOT_SIDE:
                raise InputError(f"{member_name} is larger than {_MAX_SHOT_SIDE} pixels a side.")
            image.load()  # unlike OpenCV, Pillow rejects a truncated file
        decode_shot(jpeg)
    except (OSError, GalleryError, Image.DecompressionBombError):
        raise InputError(f"{member_name} is damaged, or not a JPEG image.") from None


def _read_member(archive: zipfile.ZipFile, member_name: str, max_bytes: int) -> bytes:
    with archive.open(member_name) as member:
        data = member.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InputError(f"{member_name} is larger than {max_bytes >> 20} MB.")
    return data
