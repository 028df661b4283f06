"""Fetching a published export from a file or an HTTP server, if it has changed."""

import os
import re
import ssl
import stat
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import IO

import httpx

from edgefsl.errors import InputError, SourceError
from edgefsl.gallery.export_delta import DELTA_ENCODING
from edgefsl.imaging.source_spec import get_source_id
from edgefsl.live.settings import FollowSettings

EXPORT_ROUTE = "/api/export"
TOKEN_VARIABLE = "EDGEFSL_FOLLOW_TOKEN"

_CHUNK_BYTES = 1 << 20
_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS = 5.0, 60.0
_MIN_BYTES_PER_SECOND = 10_000  # on average, after _READ_TIMEOUT_SECONDS
_MAX_REDIRECT_COUNT = 5
# A file can change again within the resolution of its modification time, so a more recent time identifies no version.
_TIMESTAMP_RESOLUTION_SECONDS = 2.0


class ExportSource:
    """`version` identifies what was fetched last. With None, the next `fetch_export` transfers the file."""

    def __init__(self, name: str, max_bytes: int) -> None:
        self.name = name  # contains no credentials
        self.max_bytes = max_bytes
        self.version: object = None

    def fetch_export(self, file: IO[bytes]) -> bool:
        """Write the export to `file`, or return False if it is still at `version`. Raise SourceError or OSError."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self.max_bytes:
            raise SourceError(f"it is over the limit of {self.max_bytes / 1e6:g} MB. Raise follow.max_megabytes.")

    def _write_chunks(self, chunks: Iterable[bytes], file: IO[bytes]) -> None:
        start_time, byte_count = time.monotonic(), 0
        for chunk in chunks:
            byte_count += len(chunk)
            self._check_size(byte_count)
            if time.monotonic() - start_time > _READ_TIMEOUT_SECONDS + byte_count / _MIN_BYTES_PER_SECOND:
                raise SourceError(f"the transfer was slower than {_MIN_BYTES_PER_SECOND // 1000} kB/s.")
            file.write(chunk)


class FileExportSource(ExportSource):
    def fetch_export(self, file: IO[bytes]) -> bool:
        path = Path(self.name)
        if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would block
            raise SourceError("expected a file that `edgefsl gallery export` wrote, got a directory or a special file.")
        with path.open("rb") as source_file:  # opening makes a network file system refresh the attributes
            status = os.fstat(source_file.fileno())
            version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if version == self.version:
                return False
            self._check_size(status.st_size)
            is_settled = abs(time.time() - status.st_mtime) > _TIMESTAMP_RESOLUTION_SECONDS
            self._write_chunks(iter(partial(source_file.read, _CHUNK_BYTES), b""), file)
        self.version = version if is_settled else None
        return True


class HttpExportSource(ExportSource):
    """`version` is the ETag or, without one, Last-Modified and Content-Length."""

    def __init__(self, url_text: str, token: str | None, max_bytes: int) -> None:
        try:
            url = httpx.URL(url_text)
        except httpx.InvalidURL:  # its message may quote a password
            raise InputError("the URL to follow is not valid. Write http://HOST:PORT/PATH.") from None
        if url.path in ("/", EXPORT_ROUTE):  # as `serve` prints it; a server could repeat a query in a redirect
            token = url.params.get("token", token)
            url = url.copy_remove_param("token").copy_with(path=EXPORT_ROUTE)
        super().__init__(get_source_id(str(url)), max_bytes)
        self._url, headers = url, {"Accept-Encoding": "identity", "Cache-Control": "no-cache"}
        if token:
            if not re.fullmatch(r"[!-~]{1,8000}", token):
                raise InputError("expected the token for --follow to be one word of printable ASCII characters.")
            headers["Authorization"] = f"Bearer {token}"
        timeout = httpx.Timeout(_READ_TIMEOUT_SECONDS, connect=_CONNECT_TIMEOUT_SECONDS)
        # The system's trust store, unlike httpx's bundled one, includes a site's private certificate authority.
        self._client = httpx.Client(headers=headers, timeout=timeout, verify=ssl.create_default_context())

    def fetch_export(self, file: IO[bytes]) -> bool:
        try:
            return self._download_export(file)
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # its text may quote the URL
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise SourceError("its certificate is not trusted.") from None
            raise SourceError(f"no complete answer ({type(error).__name__}).") from None

    def close(self) -> None:
        self._client.close()

    def _download_export(self, file: IO[bytes]) -> bool:
        # Not If-Modified-Since, with which a server would never send a rollback to an older file.
        if isinstance(self.version, tuple):
            with closing(self._send_request("HEAD", {})) as response:
                if response.status_code == 200 and _get_version(response.headers) == self.version:
                    return False
        headers = (
            {b"If-None-Match": self.version, b"A-IM": DELTA_ENCODING.encode()}
            if isinstance(self.version, bytes)
            else {}
        )
        with closing(self._send_request("GET", headers)) as response:
            if response.status_code == 304 and headers:
                response.read()  # keeps the connection open for the next poll
                return False
            if response.status_code == 401:
                raise SourceError(f"it answered 401. Put its token in {TOKEN_VARIABLE}, or set follow.token_file.")
            if response.status_code not in (httpx.codes.OK, httpx.codes.IM_USED):
                raise SourceError(f"it answered {response.status_code}.")
            self._check_size(int(response.headers.get("content-length", 0)))
            self._write_chunks(response.iter_bytes(), file)
        self.version = _get_version(response.headers)
        return True

    def _send_request(self, method: str, headers: dict[bytes, bytes]) -> httpx.Response:
        """Follow redirects without reading their bodies, which are unbounded.

        httpx omits the Authorization header from a request to another origin.
        """
        request = self._client.build_request(method, self._url, headers=headers)
        for _ in range(_MAX_REDIRECT_COUNT + 1):
            response = self._client.send(request, stream=True)
            if response.next_request is None:
                return response
            response.close()
            request = response.next_request
            if self._url.scheme == "https" and request.url.scheme != "https":
                raise SourceError("it redirects from HTTPS to an unencrypted URL.")
        raise SourceError(f"it redirects more than {_MAX_REDIRECT_COUNT} times.")


def create_export_source(settings: FollowSettings) -> ExportSource:
    max_bytes = int(settings.max_megabytes * 1e6)
    if not settings.is_url:
        return FileExportSource(settings.source, max_bytes)
    token = os.environ.get(TOKEN_VARIABLE, "")
    if settings.token_file:
        token = settings.token_file.read_text("utf-8-sig", "replace")
    return HttpExportSource(settings.source, token.strip(), max_bytes)


def format_etag(content_id: str) -> str:
    """Return the ETag of `serve`. It is weak, because equal galleries may differ in the shots' times and origins."""
    return f'W/"{content_id}"'


def _get_version(headers: httpx.Headers) -> bytes | tuple[str, str | None] | None:
    """Return the validator in a response's `headers`, or None if it has none that is reliable."""
    with suppress(KeyError, ValueError, TypeError):  # a date is missing or malformed
        age = parsedate_to_datetime(headers["date"]) - parsedate_to_datetime(headers["last-modified"])
        if abs(age.total_seconds()) <= _TIMESTAMP_RESOLUTION_SECONDS:
            return None  # many servers derive the ETag from the modification time too
    if "etag" in headers:
        return headers["etag"].encode(headers.encoding)
    return (headers["last-modified"], headers.get("content-length")) if "last-modified" in headers else None
