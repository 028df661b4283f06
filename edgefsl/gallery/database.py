"""The SQLite file: connections, validation, transactions and locking."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from edgefsl.errors import GalleryError
from edgefsl.gallery.schema import APPLICATION_ID, CREATE_STATEMENTS, FORMAT_VERSION, MIGRATIONS

BUSY_TIMEOUT_SECONDS = 120
_RETRY_INTERVAL_SECONDS = 0.01
_PRAGMAS = ("foreign_keys = ON", "secure_delete = ON", "synchronous = EXTRA", "trusted_schema = OFF")
_ADVICE_BY_SQLITE_MESSAGE = {
    "file is not a database": "It is not an edgefsl gallery. Name another file with --gallery.",
    "malformed": "The file is damaged or cut short. Restore it from a copy or an export.",
    "locked": "Another program holds a lock on it, such as an open query. Close that program, and try again.",
    "full": "Nothing was changed. Free some disk space, and try again.",
    "readonly": "Nothing was changed. Check the permissions of the file and of its directory.",
    "unable to open": "Check the permissions of the file and of its directory: only its owner may read a gallery.",
    "disk I/O": "Free some disk space, and check that the disk is not failing.",
}

_Result = TypeVar("_Result")


class GalleryBusyError(GalleryError):
    """Another connection or thread holds a conflicting lock."""


def retry_while_busy(operation: Callable[[], _Result]) -> _Result:
    """Call `operation` until it raises no GalleryBusyError, for at most BUSY_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
    while True:
        try:
            return operation()
        except GalleryBusyError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_INTERVAL_SECONDS)


@dataclass
class Transaction:
    """An open transaction. It holds its file lock already, so no statement can block."""

    connection: sqlite3.Connection
    format_version: int

    def execute_query(self, sql: str, *parameters: object) -> list[tuple]:
        return self.connection.execute(sql, parameters).fetchall()

    def query_value(self, sql: str, *parameters: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = self.execute_query(sql, *parameters)
        return rows[0][0] if rows else None

    def migrate_schema(self) -> None:
        """Convert the file to FORMAT_VERSION. The migration commits or rolls back with the transaction."""
        while self.format_version < FORMAT_VERSION:
            for statement in MIGRATIONS[self.format_version]:
                self.execute_query(statement)
            self.format_version += 1
            self.execute_query(f"PRAGMA user_version = {self.format_version}")


class Database:
    """Thread-safe access to a gallery file.

    The file uses a rollback journal, not a write-ahead log, so that it is one file at rest: it can be copied, can be
    read from a read-only disk, and retains no deleted data. In that mode, a writer in SQLite's busy handler blocks all
    new readers. The busy handler is therefore off, and a waiting transaction retries without holding any lock.
    """

    def __init__(self, path: Path, create: bool) -> None:
        self.path = path
        if path.is_dir():
            raise GalleryError(f"{path} is a directory. A gallery is a file, such as {path / 'gallery.db'}.")
        if not path.exists():
            if not create:
                raise GalleryError.create_empty_error(f"{path} does not exist yet, so it")
            _create_private_file(path)
        self._main_lock, self._polling_lock = threading.RLock(), threading.RLock()
        with ExitStack() as on_failure:
            # Non-blocking reads have their own connection, so that they never queue behind this process's writes.
            self._main_connection = self._open_connection(on_failure)
            self._polling_connection = self._open_connection(on_failure)
            self._create_schema_if_blank()
            self._validate_file()
            on_failure.pop_all()

    @contextmanager
    def open_transaction(self, *, write: bool, blocking: bool) -> Iterator[Transaction]:
        """Run a block atomically. A write is synced to the disk when the block ends.

        If the file is locked, raise GalleryBusyError: at once, or with `blocking` after BUSY_TIMEOUT_SECONDS.
        """
        with ExitStack() as stack:

            def begin_transaction() -> Transaction:
                return stack.enter_context(self._try_transaction(write, blocking))

            yield retry_while_busy(begin_transaction) if blocking else begin_transaction()

    def poll_value(self, sql: str) -> Any:
        """Return the first value of one query, without a transaction's overhead. Raise GalleryBusyError if locked."""
        with self._polling_lock, self._translate_errors():
            return self._polling_connection.execute(sql).fetchall()[0][0]

    def vacuum_file(self) -> None:
        """Rebuild the file, which erases stale bytes inside its pages. Raise GalleryBusyError if it is locked."""
        with self._main_lock, self._translate_errors():
            self._main_connection.execute("VACUUM")

    def close(self) -> None:
        with self._main_lock, self._polling_lock:
            self._main_connection.close()
            self._polling_connection.close()

    def _open_connection(self, on_failure: ExitStack) -> sqlite3.Connection:
        with self._translate_errors():
            connection = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        on_failure.callback(connection.close)

        def apply_pragmas() -> None:
            with self._translate_errors():
                for pragma in _PRAGMAS:
                    connection.execute(f"PRAGMA {pragma}").fetchall()

        retry_while_busy(apply_pragmas)
        return connection

    @contextmanager
    def _try_transaction(self, write: bool, blocking: bool) -> Iterator[Transaction]:
        if write or blocking:
            connection, lock = self._main_connection, self._main_lock
        else:
            connection, lock = self._polling_connection, self._polling_lock
        if not lock.acquire(blocking=blocking or not write):
            raise GalleryBusyError(f"gallery {self.path}: another thread is using it.")
        try:
            with self._translate_errors(), connection:  # commits, or rolls back on an exception
                connection.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
                ((format_version,),) = connection.execute("PRAGMA user_version")  # acquires a reader's shared lock
                transaction = Transaction(connection, format_version)
                if format_version > FORMAT_VERSION:
                    self._validate_application_id(transaction)
                    raise GalleryError(
                        f"{self.path} has format version {format_version}; this edgefsl reads {FORMAT_VERSION}. "
                        "Upgrade edgefsl."
                    )
                yield transaction
        finally:
            lock.release()

    def _create_schema_if_blank(self) -> None:
        with self.open_transaction(write=False, blocking=True) as transaction:
            if not self._is_blank(transaction):
                return
        with self.open_transaction(write=True, blocking=True) as transaction:
            if self._is_blank(transaction):  # another process may have created it since the first check
                for statement in CREATE_STATEMENTS:
                    transaction.execute_query(statement)

    def _is_blank(self, transaction: Transaction) -> bool:
        return transaction.query_value("PRAGMA schema_version") == 0 and self.path.stat().st_size == 0

    def _validate_file(self) -> None:
        with self.open_transaction(write=False, blocking=True) as transaction:
            self._validate_application_id(transaction)
            # SQLite detects missing pages, but not a truncated last page.
            if self.path.stat().st_size % transaction.query_value("PRAGMA page_size"):
                advice = _ADVICE_BY_SQLITE_MESSAGE["malformed"]
                raise GalleryError(f"gallery {self.path}: its last page is incomplete. {advice}")

    def _validate_application_id(self, transaction: Transaction) -> None:
        if transaction.query_value("PRAGMA application_id") != APPLICATION_ID or transaction.format_version < 1:
            raise GalleryError(f"{self.path} is another program's database. Name another file with --gallery.")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            message = str(error).rstrip(".")
            advice = next((text for key, text in _ADVICE_BY_SQLITE_MESSAGE.items() if key in message), "")
            error_type = GalleryBusyError if "locked" in message else GalleryError
            raise error_type(f"gallery {self.path}: {message}. {advice}".strip()) from error


def _create_private_file(path: Path) -> None:
    """Create an empty file with mode 0600, because shots show a user's home or factory."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
    except OSError as error:
        raise GalleryError(f"cannot create the gallery {path}: {error.strerror}.") from None
