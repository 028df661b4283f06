"""Appending whole records to a file, and reporting a failed write."""

import io
import select
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from edgefsl.errors import EdgeFSLError


def append_record(file: io.RawIOBase | BinaryIO, record: bytes) -> None:
    """Write all of `record` to the unbuffered `file`. On an OSError, remove the partial record from a regular file."""
    written_count = 0
    try:
        while written_count < len(record):
            byte_count = file.write(record[written_count:])
            if byte_count is None:  # a non-blocking pipe is full
                select.select([], [file], [])
            written_count += byte_count or 0
    except OSError:
        if written_count:
            with suppress(OSError):
                file.truncate(file.seek(-written_count, io.SEEK_CUR))
        raise


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Raise an OSError from the block as an EdgeFSLError that names `path`."""
    try:
        yield
    except OSError as error:
        raise EdgeFSLError(
            f"cannot write {path}: {error.strerror}. Check the disk's free space and the directory's permissions."
        ) from error
