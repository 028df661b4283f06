"""The gallery's warnings, computed once for each revision."""

import logging
import threading

from edgefsl.enrollment.gallery_check import GalleryChecker
from edgefsl.errors import EdgeFSLError
from edgefsl.live.monitor import Monitor
from edgefsl.server.schemas import ClassWarnings

log = logging.getLogger(__name__)


class WarningCache:
    def __init__(self, monitor: Monitor) -> None:
        self.revision: int | None = None  # of the gallery that the cached warnings describe
        self._monitor, self._checker = monitor, GalleryChecker(monitor.recognizer, monitor.detect)
        self._warnings: list[ClassWarnings] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._requested_revision: int | None = None

    def get_warnings(self) -> list[ClassWarnings]:
        """Return the current warnings, computing them if the gallery has changed."""
        with self._lock:
            if (revision := self._monitor.recognizer.gallery.get_revision()) != self.revision:
                self._warnings = [
                    ClassWarnings.model_validate(check, from_attributes=True)
                    for check in self._checker.check_classes()
                    if check.few_views or check.confused_with or check.doubts
                ]
                self.revision = revision
            return self._warnings

    def get_cached_warnings(self) -> list[ClassWarnings]:
        return self._warnings

    def request_update(self) -> None:
        """Compute the warnings on another thread, once the live loop has a new revision. Call it from one thread."""
        revision = self._monitor.revision
        if revision != self._requested_revision and not (self._thread and self._thread.is_alive()):
            self._requested_revision = revision
            self._thread = threading.Thread(target=self._update_warnings, name="gallery check", daemon=True)
            self._thread.start()

    def close(self, timeout: float) -> None:
        """Cancel a check in progress, and wait for it, since it uses the gallery."""
        self._checker.cancel_checks()
        if self._thread:
            self._thread.join(timeout)

    def _update_warnings(self) -> None:
        try:
            self.get_warnings()
        except EdgeFSLError as error:
            if not self._monitor.stopping:
                log.warning("The gallery could not be checked: %s", error)
