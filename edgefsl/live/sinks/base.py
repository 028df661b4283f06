"""The bounded queue and the delivery thread that every sink has."""

import logging
import threading
import time
from collections import deque

from edgefsl.live.events import Event

QUEUE_LENGTH = 1000

log = logging.getLogger(__name__)


class Sink:
    """Delivers events in order. A full queue drops its oldest event, since the newest describes the current state."""

    kind: str
    blocks_shutdown = False  # whether to wait without a timeout at the end of a file, as for a pager

    def __init__(self, name: str) -> None:
        self.name = name  # contains no credentials
        self.delivered_count = self.dropped_count = 0
        self.delivered_at = 0.0  # time.monotonic()
        self.error_message: str | None = None  # None while deliveries succeed
        self.write_error: str | None = None  # the last failed write to a local file; never cleared
        self._queue: deque[Event] = deque()
        self._event_in_flight: Event | None = None
        self._lock = threading.Lock()
        self._work_available = threading.Event()
        self._shutdown_requested, self._aborted = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run_delivery_loop, name=self.kind, daemon=True)

    @property
    def queued_count(self) -> int:
        return len(self._queue) + (self._event_in_flight is not None)

    def start(self) -> None:
        self._thread.start()

    def send_event(self, event: Event) -> None:
        """Enqueue `event` without blocking."""
        with self._lock:
            if event["event"] == "dropped" and self.error_message:
                return  # a failing sink would drop the report too, which would cause another report
            if len(self._queue) >= QUEUE_LENGTH:
                self._queue.popleft()
                self.dropped_count += 1
            self._queue.append(event)
        self._work_available.set()

    def request_shutdown(self) -> None:
        """End the delivery thread once the queue is empty."""
        self._shutdown_requested.set()
        self._work_available.set()

    def wait_until_drained(self, timeout: float) -> bool:
        """After `request_shutdown`, wait up to `timeout` seconds. Return whether the delivery thread has ended."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def discard_pending_events(self) -> int:
        """Abort delivery, count the pending events as dropped, and return `dropped_count`."""
        with self._lock:
            self._aborted.set()
            self.dropped_count += self.queued_count
            self._queue.clear()
            self._event_in_flight = None
        return self.dropped_count

    def _deliver_event(self, event: Event) -> bool:
        """Deliver `event` on the sink's thread, which may block. Return False if it is lost."""
        raise NotImplementedError

    def _flush_retained_state(self) -> None:
        """Called on the sink's thread whenever the queue has become empty."""

    def _release_resources(self) -> None:
        """Called on the sink's thread just before it ends."""

    def _set_error(self, message: str | None) -> None:
        """Set `error_message`, and log only a change: a new error, or the recovery."""
        if message and message != self.error_message:
            log.warning("%s: %s", self.name, message)
        elif self.error_message and not message:
            log.info("%s works again.", self.name)
        self.error_message = message

    def _record_write_error(self, error: OSError) -> None:
        self.write_error = f"{error.strerror}."
        self._set_error(self.write_error)

    def _run_delivery_loop(self) -> None:
        is_last_iteration = False
        while not is_last_iteration:
            self._work_available.wait()
            self._work_available.clear()
            is_last_iteration = self._shutdown_requested.is_set()
            while event := self._dequeue_event():
                self._record_delivery(self._deliver_event(event))
            self._flush_retained_state()
        self._release_resources()

    def _dequeue_event(self) -> Event | None:
        with self._lock:
            self._event_in_flight = self._queue.popleft() if self._queue else None
            return self._event_in_flight

    def _record_delivery(self, is_delivered: bool) -> None:
        with self._lock:
            if self._event_in_flight is None:  # discard_pending_events has counted it
                return
            self._event_in_flight = None
            if is_delivered:
                self.delivered_count += 1
                self.delivered_at = time.monotonic()
            else:
                self.dropped_count += 1
