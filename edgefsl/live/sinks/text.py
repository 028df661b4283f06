"""Sinks that write one line per event, to standard output or to a file."""

import sys
from collections.abc import Callable
from pathlib import Path

from edgefsl.file_output import append_record, translate_write_errors
from edgefsl.live.events import Event, format_event, serialize_event
from edgefsl.live.sinks.base import Sink


class StdoutSink(Sink):
    """Writes JSON Lines if `json`, and otherwise text. Calls `on_closed` when the reader has closed the pipe."""

    kind = "stdout"
    blocks_shutdown = True

    def __init__(self, json: bool, on_closed: Callable[[], None]) -> None:
        super().__init__("standard output")
        self._format_event, self._on_closed = serialize_event if json else format_event, on_closed
        # Unbuffered: Python aborts at exit if a thread that is blocked on a full pipe holds the buffer's lock.
        self._stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        self._encoding = sys.stdout.encoding

    def _deliver_event(self, event: Event) -> bool:
        try:
            if line := self._format_event(event):
                append_record(self._stream, f"{line}\n".encode(self._encoding, "replace"))
                self._set_error(None)
        except BrokenPipeError:  # as in `edgefsl run | head`, which is not a failure
            self._on_closed()
        except OSError as error:
            self._record_write_error(error)
            return False
        return True


class FileSink(Sink):
    """Appends JSON Lines to `path`. The file is opened for each event, so that logrotate may move it."""

    kind = "log"

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.is_fifo():  # opening a FIFO would block until it has a reader
                path.open("a").close()

    def _deliver_event(self, event: Event) -> bool:
        try:
            with self._path.open("ab", buffering=0) as file:
                append_record(file, f"{serialize_event(event)}\n".encode())
        except OSError as error:
            self._record_write_error(error)
            return False
        self._set_error(None)
        return True
