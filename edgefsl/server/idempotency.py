"""Middleware that runs a write with an `Idempotency-Key` at most once, and records it for undo."""

import asyncio
import hashlib
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgefsl.gallery.undo import record_changes
from edgefsl.server.edits import EDIT_SCOPE_KEY, Edit, EditLog
from edgefsl.server.expiring_store import ExpiringStore

_KEY_PATTERN = re.compile(r"[!-~]{1,128}")
_MAX_REPLY_COUNT, _REPLY_LIFETIME_SECONDS = 2000, 3600.0
_DUPLICATE_WAIT_SECONDS = 2.0  # for the first request's reply; shorter than a proxy's idle timeout
_CHUNK_BYTES = 1 << 20


@dataclass
class _Reply:
    request_digest: bytes
    messages: list[Message] = field(default_factory=list)
    is_complete: asyncio.Event = field(default_factory=asyncio.Event)


class IdempotencyMiddleware:
    """Also rejects a write whose `Server-Instance` header is not `instance`: keys and ids end with the process."""

    def __init__(self, app: ASGIApp, edit_log: EditLog, instance: str) -> None:
        self._app, self._edit_log, self._instance = app, edit_log, instance
        self._replies: ExpiringStore[str, _Reply] = ExpiringStore(_MAX_REPLY_COUNT, _REPLY_LIFETIME_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        key, is_write = request.headers.get("idempotency-key"), request.method not in ("GET", "HEAD")
        try:
            if is_write and request.headers.get("server-instance", self._instance) != self._instance:
                raise HTTPException(412, "the server has restarted since this request was prepared. Try again.")
            if not is_write or key is None:
                return await self._app(scope, receive, send)
            for message in await self._get_reply(request, key):
                await send(dict(message))  # outer middleware replaces the headers
        except HTTPException as error:
            await JSONResponse({"detail": error.detail}, error.status_code, error.headers)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _get_reply(self, request: Request, key: str) -> list[Message]:
        if not _KEY_PATTERN.fullmatch(key):
            raise HTTPException(422, "expected an Idempotency-Key of 1 to 128 printable ASCII characters.")
        # The whole body comes first, so that an upload that breaks off does not claim the key.
        with tempfile.SpooledTemporaryFile(_CHUNK_BYTES) as body:
            digest = hashlib.sha256(repr([request.scope[part] for part in ("method", "path", "query_string")]).encode())
            async for chunk in request.stream():
                digest.update(chunk)
                body.write(chunk)
            if (reply := self._replies.get_value(key)) is None:
                self._replies.put_value(key, reply := _Reply(digest.digest()))
                await self._run_request(request.scope, body, key, reply)
        if reply.request_digest != digest.digest():
            raise HTTPException(422, "this Idempotency-Key was used for another request. Use a new key for each.")
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(reply.is_complete.wait(), _DUPLICATE_WAIT_SECONDS)
        if not reply.is_complete.is_set():
            raise HTTPException(409, "the request with this Idempotency-Key is in progress.", {"Retry-After": "1"})
        if not reply.messages:
            raise HTTPException(500, "the request with this Idempotency-Key failed. See the server's output.")
        return reply.messages

    async def _run_request(self, scope: Scope, body: IO[bytes], key: str, reply: _Reply) -> None:
        async def receive_body() -> Message:
            chunk = body.read(_CHUNK_BYTES)
            return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

        async def store_message(message: Message) -> None:
            reply.messages.append(message)

        body.seek(0)
        with record_changes() as changes:
            edit = scope[EDIT_SCOPE_KEY] = Edit(key, changes)
            try:
                await self._app(scope, receive_body, store_message)
            finally:
                del scope[EDIT_SCOPE_KEY]  # a connection keeps its last scope, and must not keep deleted shots
                self._edit_log.add_edit(edit)
                reply.is_complete.set()
        if edit.summary:
            MutableHeaders(scope=reply.messages[0])["Edit-Summary"] = quote(edit.summary)
