"""The edits that can still be undone: one for each request with an idempotency key that changed something."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Request

from edgefsl.gallery.store import Gallery
from edgefsl.gallery.undo import Change
from edgefsl.live.events import get_utc_timestamp
from edgefsl.server.expiring_store import ExpiringStore
from edgefsl.server.schemas import EditSummary, UndoRequest

UNDO_SECONDS = 120.0
EDIT_SCOPE_KEY = "edgefsl.edit"
_MAX_EDIT_COUNT = 200


@dataclass
class Edit:
    key: str
    changes: list[Change]  # to the gallery
    revert_steps: list[Callable[[], None]] = field(default_factory=list)  # for the server's own state
    summary: str = ""
    time: str = ""
    is_undone: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def revert_edit(self, gallery: Gallery) -> None:
        """Revert the edit, unless that has been done."""
        with self._lock:
            if self.changes:
                gallery.revert_changes(self.changes)
            for revert_step in self.revert_steps:
                revert_step()
            self.changes, self.revert_steps, self.is_undone = [], [], True


def add_revert_step(request: Request, revert_step: Callable[[], None], summary: str = "") -> None:
    """Make undoing `request` call `revert_step`. `summary` describes an edit that leaves the gallery unchanged."""
    if edit := request.scope.get(EDIT_SCOPE_KEY):
        edit.revert_steps.append(revert_step)
        edit.summary = summary


class EditLog:
    """Use it on the event loop only."""

    def __init__(self) -> None:
        self.revision = 0
        self._edits: ExpiringStore[str, Edit] = ExpiringStore(_MAX_EDIT_COUNT, UNDO_SECONDS, self._increment_revision)

    def add_edit(self, edit: Edit) -> None:
        """Complete the summary of `edit`, and keep it. An edit that changed nothing keeps an empty summary."""
        if edit.changes:
            edit.summary = edit.changes[-1].describe_change()
        if edit.summary:
            edit.time = get_utc_timestamp()
            self._edits.put_value(edit.key, edit)

    def create_router(self, gallery: Gallery) -> APIRouter:
        router = APIRouter(prefix="/api", tags=["gallery"])

        @router.get("/edits")
        async def list_edits() -> list[EditSummary]:
            """List the recent changes that were requested with an `Idempotency-Key`, newest first."""
            return [
                EditSummary(key=edit.key, summary=edit.summary, time=edit.time, undone=edit.is_undone)
                for edit in self._edits.list_values()
            ]

        @router.post("/undo", status_code=204)
        async def undo_edit(body: UndoRequest) -> None:
            """Revert the request that had the idempotency key `key`. Repeating this changes nothing."""
            if (edit := self._edits.get_value(body.key)) is None:
                raise HTTPException(
                    404, f"this change cannot be undone: undo expires after {UNDO_SECONDS:g} s, and at a restart."
                )
            await to_thread.run_sync(edit.revert_edit, gallery)
            self._increment_revision()

        return router

    def _increment_revision(self) -> None:
        self.revision += 1
