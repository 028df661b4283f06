"""Routes that enroll many image files as one change, with one verdict for each class and a result for each file."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import cv2
from anyio import to_thread
from fastapi import APIRouter, HTTPException, Query, Request

from edgefsl.api import Recognizer
from edgefsl.errors import GalleryError
from edgefsl.gallery.following import check_editable
from edgefsl.gallery.shots import SHOT_SIZE, NewShot, decode_shot, encode_shot, shrink_shot
from edgefsl.imaging.conversion import convert_to_bgr
from edgefsl.recognizer.shot_loader import CroppedImage
from edgefsl.server.expiring_store import ExpiringStore, generate_ids
from edgefsl.server.schemas import Batch, BatchFile, BatchReport, Report, Target
from edgefsl.server.uploads import IMAGE_BODY_SCHEMA, UploadQueue

MAX_FILE_COUNT = 1000
_MAX_BATCH_COUNT, _BATCH_LIFETIME_SECONDS = 8, 900.0  # since its last upload

FileIndex = Annotated[int, Query(ge=0, lt=MAX_FILE_COUNT, description="The file's position in the batch.")]
FileName = Annotated[str, Query(max_length=255, description="Stored as the shot's origin.")]


@dataclass(frozen=True)
class _StagedFile:
    class_name: str | None
    file_name: str
    digest: str  # of the shot that it will become
    offset: int
    size: int


class _StagedBatch:
    """Decoded and shrunk images in an unlinked temporary file. Thread-safe."""

    def __init__(self) -> None:
        self._files: dict[int, _StagedFile] = {}  # by index
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._spool.close)

    def add_file(self, index: int, path: Path, class_name: str | None, file_name: str) -> None:
        image = shrink_shot(convert_to_bgr(path, SHOT_SIZE))
        digest, png = NewShot(class_name, encode_shot(image), file_name).digest, cv2.imencode(".png", image)[1]
        with self._lock:
            if staged := self._files.get(index):
                if (staged.class_name, staged.digest) != (class_name, digest):
                    raise HTTPException(409, f"the batch has another file at index {index}. Use a new index.")
                return
            offset = self._spool.seek(0, os.SEEK_END)
            try:
                is_written = self._spool.write(png.tobytes()) == png.size
            except OSError:
                is_written = False
            if not is_written:
                raise GalleryError("cannot write a temporary file. Free disk space, or set TMPDIR.")
            self._files[index] = _StagedFile(class_name, file_name, digest, offset, png.size)

    def enroll_files(self, recognizer: Recognizer) -> BatchReport:
        """Enroll the files in one transaction, except those whose image is in their class already."""
        with self._lock:
            files = dict(sorted(self._files.items()))
        known = {(shot.name, shot.digest) for shot in recognizer.get_embeddings().snapshot.shots}
        new_files: dict[str | None, list[_StagedFile]] = {}
        added_indices = set()
        for index, staged in files.items():
            if (staged.class_name, staged.digest) not in known:
                known.add((staged.class_name, staged.digest))
                new_files.setdefault(staged.class_name, []).append(staged)
                added_indices.add(index)
        images_by_class = {name: self._read_images(class_files) for name, class_files in new_files.items()}
        reports = recognizer.enroll_many(images_by_class) if new_files else []
        shots = recognizer.get_current_snapshot().shots_by_id
        warnings = {
            (report.name, shots[warning.shot].digest): warning.reason
            for report in reports
            for warning in report.doubts
            if warning.shot in shots
        }
        results = [
            BatchFile(index=index, added=index in added_indices, warning=warnings.get((file.class_name, file.digest)))
            for index, file in files.items()
        ]
        return BatchReport(reports=[Report.build_from_report(report) for report in reports], files=results)

    def _read_images(self, files: Sequence[_StagedFile]) -> Iterator[CroppedImage]:
        for staged in files:
            png = os.pread(self._spool.fileno(), staged.size, staged.offset)
            yield CroppedImage(decode_shot(png), staged.file_name)


def create_batch_router(recognizer: Recognizer) -> APIRouter:
    router, batch_ids, uploads = APIRouter(prefix="/api", tags=["teaching"]), generate_ids(), UploadQueue()
    batches: ExpiringStore[int, _StagedBatch] = ExpiringStore(_MAX_BATCH_COUNT, _BATCH_LIFETIME_SECONDS)

    def find_batch(batch_id: int) -> _StagedBatch:
        if (batch := batches.get_value(batch_id)) is None:
            raise HTTPException(404, "this batch has been finished, or has expired. Start another.")
        batches.put_value(batch_id, batch)
        return batch

    @router.post("/batches", status_code=201)
    async def start_batch() -> Batch:
        """Start a batch of image files. Nothing is enrolled until it is finished."""
        check_editable(recognizer.get_current_snapshot().settings)
        batches.put_value(batch_id := next(batch_ids), _StagedBatch())
        return Batch(id=batch_id)

    @router.put("/batches/{batch_id}/photos", status_code=204, openapi_extra=IMAGE_BODY_SCHEMA)
    async def add_batch_image(
        request: Request,
        batch_id: int,
        index: FileIndex,
        name: str | None = None,
        background: bool = False,
        filename: FileName = "the upload",
    ) -> None:
        """Add the image in the request body, for the class `name` or the background. Repeating this adds nothing."""
        batch, class_name = find_batch(batch_id), Target(name=name, background=background).get_class_name()
        await uploads.process_upload(request, lambda path: batch.add_file(index, path, class_name, filename))

    @router.post("/batches/{batch_id}/finish")
    async def finish_batch(batch_id: int) -> BatchReport:
        """Enroll the batch's images as one change, except those that their class has already."""
        batch = find_batch(batch_id)
        batches.remove_value(batch_id)
        return await to_thread.run_sync(batch.enroll_files, recognizer)

    return router
