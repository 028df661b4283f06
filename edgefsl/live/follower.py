"""Keeping a service's gallery equal to a published export, on a thread of its own."""

import hashlib
import logging
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import IO

from edgefsl.api import Recognizer, load_model
from edgefsl.errors import EdgeFSLError, GalleryError, InputError
from edgefsl.gallery.archive import export_gallery
from edgefsl.gallery.export_reader import ExportReader
from edgefsl.gallery.following import SOURCE_KEY, UPDATE_TIME_KEY, check_editable
from edgefsl.gallery.shots import Shot, sanitize_text
from edgefsl.live.export_sources import create_export_source, format_etag
from edgefsl.live.settings import FollowSettings
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer.replacement import replace_gallery

_MAX_RETRY_POLL_COUNT = 64  # between two attempts at an export that could not be applied and has not changed
_MAX_PROBLEM_LENGTH = 500  # characters; a message may quote the export

log = logging.getLogger(__name__)


class _StoppedError(Exception):
    """Cancels an update at shutdown."""


class GalleryFollower:
    """Polls the source of `settings`. `overrides_model` says whether an option fixes the model of `recognizer`."""

    def __init__(self, recognizer: Recognizer, settings: FollowSettings, overrides_model: bool = False) -> None:
        self._recognizer, self._gallery, self._interval = recognizer, recognizer.gallery, settings.interval
        self._overrides_model = overrides_model
        self._source = create_export_source(settings)
        self.source_name = self._source.name
        self.poll_count = self.failure_count = 0  # completed polls, and those that ended with a problem
        self.problem: str | None = None  # why the last poll left the gallery possibly out of date
        self.success_time: float | None = None  # Unix time of the last poll without a problem
        self._digest: bytes | None = None  # of the last file that an update was attempted with
        self._update_problem: str | None = None  # why that update failed
        self._retry_poll_count, self._next_retry_poll = 1, 0
        self._stopping, self._first_poll_done = threading.Event(), threading.Event()
        self._update_lock = threading.Lock()  # held while the thread uses the recognizer

    @contextmanager
    def run_in_background(self) -> Iterator["GalleryFollower"]:
        """Mark the gallery as following, and poll until the block exits. The mark stays if an update was applied."""
        snapshot = self._recognizer.get_current_snapshot()
        previous_state = snapshot.settings
        if previous_state.get(SOURCE_KEY) != self.source_name:
            self._gallery.set_follow_state({SOURCE_KEY: self.source_name})
        elif UPDATE_TIME_KEY in previous_state:  # spares a restart the download, if the source is a `serve`
            self._source.version = format_etag(snapshot.content_id).encode()
        threading.Thread(target=self._run_polling_loop, name="follower", daemon=True).start()
        try:
            yield self
        finally:
            self._stopping.set()
            with self._update_lock, suppress(GalleryError):  # a transfer may hang, so the thread is not joined
                state = self._recognizer.get_current_snapshot().settings
                if state.get(SOURCE_KEY) == self.source_name and UPDATE_TIME_KEY not in state:
                    self._gallery.set_follow_state(previous_state)

    def wait_for_first_poll(self) -> None:
        self._first_poll_done.wait()

    def _run_polling_loop(self) -> None:
        with closing(self._source), suppress(_StoppedError):
            while not self._stopping.is_set():
                next_poll_time = time.monotonic() + self._interval
                self._record_poll(self._poll_source())
                self._stopping.wait(max(0, next_poll_time - time.monotonic()))

    def _poll_source(self) -> str | None:
        """Fetch and apply a changed export. Return the problem, or None if the gallery is up to date."""
        if self._update_problem and self.poll_count >= self._next_retry_poll:
            self._source.version = None
        try:
            with self._lock_recognizer():
                check_editable(self._recognizer.get_current_snapshot().settings, self.source_name)
            # Unnamed, so that a kill leaves nothing behind; beside the gallery, since /tmp may be in memory.
            with tempfile.TemporaryFile(dir=self._gallery.path.absolute().parent) as file:
                if self._source.fetch_export(file):
                    self._handle_file(file)
        except _StoppedError:
            raise
        except Exception as error:  # the thread must outlive any failure
            return _describe_error(error)
        return self._update_problem

    def _handle_file(self, file: IO[bytes]) -> None:
        """Apply `file` if it is new. One that failed is tried again after 1, 2, 4, ... polls."""
        digest = _compute_digest(file)
        if digest != self._digest:
            self._digest, self._retry_poll_count = digest, 1
        elif self._update_problem is None or self.poll_count < self._next_retry_poll:
            return
        try:
            with self._lock_recognizer(), closing(ExportReader(file, "the export", self._source.max_bytes)) as export:
                self._apply_export(export)
            self._update_problem = None
        except _StoppedError:
            raise
        except Exception as error:
            self._update_problem = _describe_error(error)
            self._next_retry_poll = self.poll_count + self._retry_poll_count
            self._retry_poll_count = min(2 * self._retry_poll_count, _MAX_RETRY_POLL_COUNT)

    def _apply_export(self, export: ExportReader) -> None:
        recognizer = self._recognizer
        is_blank = not (export.shots or export.settings.model_dump(exclude_none=True))
        if is_blank and recognizer.get_current_snapshot().shots:
            raise InputError("nothing was ever enrolled in the published gallery. Check the publisher's --gallery.")
        with recognizer.fit_pin.pin_fits():
            plan = replace_gallery(
                self._gallery,
                export,
                self._load_model,
                self._back_up_local_shots,
                model_directory=recognizer.model.reference if self._overrides_model else None,
                followed_source=self.source_name,
                progress=lambda done, total: self._check_running(),
            )
            if plan.has_changes:
                content_id = recognizer.get_embeddings().snapshot.content_id  # unlike a refit, this waits for a lock
                log.info("Updated the gallery to %s: %s.", content_id, plan.describe_changes())

    def _load_model(self, model_spec: str) -> EmbeddingModel | None:
        model = self._recognizer.model
        if model_spec == model.reference:
            return model
        return None if self._overrides_model else load_model(model_spec, model.engine_name)

    def _back_up_local_shots(self, lost_shots: Sequence[Shot]) -> None:
        """Export the gallery before the first update deletes `lost_shots`. Later ones delete only published shots."""
        snapshot, gallery_path = self._gallery.read_snapshot(), self._gallery.path
        if UPDATE_TIME_KEY not in snapshot.settings:
            path = gallery_path.with_name(f"{gallery_path.stem}-before-follow-{snapshot.content_id}.zip")
            export_gallery(self._gallery, path, overwrite=True)
            log.warning(
                "The published gallery lacks %d of the shots here, so the local gallery was saved as %s. "
                "To keep them, import that file on the publisher.",
                len(lost_shots),
                path,
            )

    def _record_poll(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("Cannot update from %s, so the current gallery stays in use: %s", self.source_name, problem)
        elif self.problem and not problem:
            log.info("The gallery is up to date with %s again.", self.source_name)
        if problem:
            self.failure_count += 1
        else:
            self.success_time = time.time()
        self.problem = problem
        self.poll_count += 1
        self._first_poll_done.set()

    @contextmanager
    def _lock_recognizer(self) -> Iterator[None]:
        with self._update_lock:
            self._check_running()
            yield

    def _check_running(self) -> None:
        if self._stopping.is_set():
            raise _StoppedError


def _compute_digest(file: IO[bytes]) -> bytes:
    digest = hashlib.sha256()
    file.seek(0)
    for chunk in iter(partial(file.read, 1 << 20), b""):
        digest.update(chunk)
    return digest.digest()


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}."
    else:
        message = str(error) if isinstance(error, EdgeFSLError) else f"{type(error).__name__}: {error}"
    return sanitize_text(message[:_MAX_PROBLEM_LENGTH])
