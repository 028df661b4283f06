"""Receiving an image file as a request body."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import Request

from edgefsl.errors import InputError

IMAGE_BODY_SCHEMA = {
    "requestBody": {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
}
_FILE_NAME = "the upload"  # appears in error messages, and as a shot's origin

_Result = TypeVar("_Result")


class UploadQueue:
    """Processes one upload at a time, which bounds the memory of decoded images. A queued upload holds no thread."""

    def __init__(self) -> None:
        self._limiter = CapacityLimiter(1)

    async def process_upload(self, request: Request, process_file: Callable[[Path], _Result]) -> _Result:
        """Write the body of `request` to a temporary file, and call `process_file` on it in a worker thread."""
        with tempfile.TemporaryDirectory(prefix="edgefsl-") as directory:
            path = Path(directory, _FILE_NAME)
            with path.open("wb") as file:
                async for chunk in request.stream():
                    file.write(chunk)
            try:
                return await to_thread.run_sync(process_file, path, limiter=self._limiter)
            except InputError as error:
                raise InputError(str(error).replace(str(path), _FILE_NAME)) from None
