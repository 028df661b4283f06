"""Erasing credentials from the origins that a gallery has stored."""

from edgefsl.gallery.database import Database, Transaction
from edgefsl.gallery.shots import redact_origin

# This table exists between the update and the vacuum, so that an interrupted scrub resumes.
_MARKER_TABLE = "vacuum_pending"


def scrub_origins(database: Database) -> None:
    """Redact every origin, and erase the old bytes. Write nothing if no origin holds a credential. Never block."""
    with database.open_transaction(write=False, blocking=False) as transaction:
        is_vacuum_pending = transaction.query_value("SELECT 1 FROM sqlite_master WHERE name = ?", _MARKER_TABLE)
        if not is_vacuum_pending and not _find_redactions(transaction):
            return
    with database.open_transaction(write=True, blocking=False) as transaction:
        for shot_id, origin in _find_redactions(transaction).items():
            transaction.execute_query("UPDATE shots SET origin = ? WHERE id = ?", origin, shot_id)
        transaction.execute_query(f"CREATE TABLE IF NOT EXISTS {_MARKER_TABLE} (unused)")
    database.vacuum_file()  # secure_delete leaves the copies that page splits made
    with database.open_transaction(write=True, blocking=False) as transaction:
        transaction.execute_query(f"DROP TABLE IF EXISTS {_MARKER_TABLE}")


def _find_redactions(transaction: Transaction) -> dict[int, str]:
    """Return the redacted origin, by shot id, of every shot whose origin holds a credential."""
    rows = transaction.execute_query("SELECT id, origin FROM shots WHERE origin GLOB '*[/!?]*'")
    return {shot_id: redacted for shot_id, origin in rows if (redacted := redact_origin(origin)) != origin}
