"""Refitting the detector on another thread, so that the live loop misses no object while the gallery is edited."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from edgefsl.api import Recognizer
from edgefsl.recognizer.detector import FittedDetector


class DetectorRefitter:
    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._detector: FittedDetector | None = None
        self._refit: Future[FittedDetector] | None = None
        self._executor, self._lock = ThreadPoolExecutor(1, "refit"), threading.Lock()
        self._is_closed = False

    def get_detector(self) -> FittedDetector:
        """Return the latest detector, and start a refit if the gallery has changed. Only the first call waits."""
        with self._lock:
            if self._refit and self._refit.done():
                self._detector, self._refit = self._refit.result(), None
            if self._detector is None:
                self._detector = self._recognizer.get_detector()
            is_outdated = self._detector.snapshot is not self._recognizer.get_current_snapshot()
            if is_outdated and not (self._refit or self._is_closed):
                self._refit = self._executor.submit(self._recognizer.get_detector)
            return self._detector

    def close(self) -> None:
        """Wait for a refit in progress, which uses the gallery."""
        with self._lock:
            self._is_closed = True
        self._executor.shutdown()
