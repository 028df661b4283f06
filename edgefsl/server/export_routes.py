"""The route that publishes the gallery's export, for other devices to follow."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Annotated, Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Header, Response
from fastapi.responses import StreamingResponse

from edgefsl.api import Recognizer
from edgefsl.errors import GalleryError
from edgefsl.gallery.archive import write_export
from edgefsl.gallery.export_delta import DELTA_ENCODING, DeltaBase
from edgefsl.gallery.store import Gallery
from edgefsl.live.export_sources import EXPORT_ROUTE, format_etag

_CHUNK_BYTES = 1 << 20
_MAX_BASE_COUNT = 16


class _ZipResponse(StreamingResponse):
    media_type = "application/zip"


class _ExportFile:
    """An export in an unnamed temporary file, which exists for as long as the cache or a download refers to it."""

    def __init__(self, gallery: Gallery, base: DeltaBase | None) -> None:
        self.is_delta = base is not None
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self.etag = format_etag(write_export(gallery, self._file, base).content_id)
            self._file.flush()
        except OSError as error:
            raise GalleryError(f"cannot write the export: {error.strerror}. Free disk space, or set TMPDIR.") from None
        self.size = os.fstat(self._file.fileno()).st_size

    def iterate_chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _CHUNK_BYTES):
            yield os.pread(self._file.fileno(), _CHUNK_BYTES, offset)  # concurrent downloads share the descriptor


class _ExportCache:
    """The exports of the current gallery, whole and as deltas, and the bases of the galleries published before it."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._bases: dict[str, DeltaBase] = {}  # by ETag, oldest first
        self._bases_lock = threading.Lock()
        self._files: dict[str | None, _ExportFile] = {}  # by the ETag of the base

    def get_etag(self) -> str:
        """Return the current ETag. This never waits for the database."""
        snapshot = self._recognizer.get_current_snapshot()
        etag = format_etag(snapshot.content_id)
        with self._bases_lock:
            base = self._bases.pop(etag, None)
            self._bases[etag] = base or DeltaBase.create_from_snapshot(snapshot)
            if len(self._bases) > _MAX_BASE_COUNT:
                del self._bases[next(iter(self._bases))]
        return etag

    def get_file(self, base_etag: str | None) -> _ExportFile:
        """Return the delta from `base_etag` if that is known, or else the whole export. Not thread-safe."""
        etag = self.get_etag()
        self._files = {key: file for key, file in self._files.items() if file.etag == etag}
        base = self._bases.get(base_etag or "")
        key = base_etag if base else None
        if key not in self._files:
            self._files[key] = _ExportFile(self._recognizer.gallery, base)
        return self._files[key]


def create_export_router(recognizer: Recognizer) -> APIRouter:
    router, cache = APIRouter(tags=["gallery"]), _ExportCache(recognizer)
    limiter = CapacityLimiter(1)  # serializes `get_file`; a waiting request holds no thread
    responses: dict[int | str, dict[str, Any]] = {
        226: {"description": f"With `A-IM: {DELTA_ENCODING}`: a delta from the gallery that `If-None-Match` names."},
        304: {"description": "The ETag matches."},
    }

    @router.get(EXPORT_ROUTE, response_class=_ZipResponse, responses=responses)
    async def get_export(if_none_match: Annotated[str, Header()] = "", a_im: Annotated[str, Header()] = "") -> Response:
        """Download the gallery's export. Its ETag holds the gallery id."""
        etag = await to_thread.run_sync(cache.get_etag)
        if {"*", etag.removeprefix("W/")} & {tag.strip().removeprefix("W/") for tag in if_none_match.split(",")}:
            return Response(status_code=304, headers={"ETag": etag})
        base_etag = if_none_match if a_im == DELTA_ENCODING else None
        export = await to_thread.run_sync(cache.get_file, base_etag, limiter=limiter)
        headers = {"ETag": export.etag, "Content-Length": str(export.size)}
        headers |= (
            {"IM": DELTA_ENCODING} if export.is_delta else {"Content-Disposition": "attachment; filename=gallery.zip"}
        )
        return _ZipResponse(export.iterate_chunks(), 226 if export.is_delta else 200, headers)

    return router
