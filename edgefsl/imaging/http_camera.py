"""HTTP cameras: snapshot URLs (one image per request) and Motion JPEG streams.

FFmpeg treats a snapshot as a one-frame file, and probes a stream for so many frames that a slow camera times out.
"""

import io
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from urllib.parse import unquote, urlsplit

import cv2
import httpx
import numpy as np
from PIL import Image

from edgefsl.errors import InputError, SourceError
from edgefsl.imaging.decoding import convert_pil_image
from edgefsl.imaging.ffmpeg_capture import NETWORK_TIMEOUT, STREAM_ADVICE
from edgefsl.imaging.jpeg_stream import MAX_IMAGE_BYTES, START_OF_IMAGE, split_jpegs

_SNAPSHOT_FPS = 5.0  # maximum request rate
_NOMINAL_STREAM_FPS = 25.0  # Motion JPEG declares no rate
_READ_TIMEOUT = 30.0  # seconds; bounds the frame interval of a slow camera
_PROBE_ATTEMPT_COUNT = 4
_PNG_SIGNATURE = b"\x89PNG"


class _ServerError(SourceError):
    """An HTTP status of 500 or more, which a busy camera returns intermittently."""


class HttpCapture:
    """The part of cv2.VideoCapture's interface that CaptureReader uses, over an iterator of encoded images."""

    def __init__(self, client: httpx.Client, encoded_images: Iterator[bytes], fps: float, name: str) -> None:
        self._client, self._encoded_images, self._fps = client, encoded_images, fps
        self._name, self._encoded_image = name, b""

    def get(self, key: int) -> float:
        return self._fps if key == cv2.CAP_PROP_FPS else 0.0

    def grab(self) -> bool:
        try:
            self._encoded_image = next(self._encoded_images, b"")
        except httpx.HTTPError:
            return False
        return bool(self._encoded_image)

    def retrieve(self) -> tuple[bool, np.ndarray | None]:
        try:  # cv2.imdecode would print libjpeg's warnings, and return a truncated image as valid
            image = Image.open(io.BytesIO(self._encoded_image), formats=("JPEG", "PNG"))
            return True, convert_pil_image(image, source_name=self._name)
        except (OSError, ValueError, SyntaxError, InputError, Image.DecompressionBombError):
            return False, None

    def release(self) -> None:
        self._client.close()


def open_http_camera(url: str, display_name: str) -> HttpCapture | None:
    """Return a capture for a snapshot or Motion JPEG URL, or None to leave `url` to FFmpeg."""
    # Cameras have self-signed certificates. Like FFmpeg, which reads the other streams, this does not verify them.
    timeout = httpx.Timeout(_READ_TIMEOUT, connect=NETWORK_TIMEOUT)
    client, capture = httpx.Client(timeout=timeout, follow_redirects=True, verify=False), None
    try:
        capture = _probe_with_retries(client, url, display_name)
    except (httpx.TimeoutException, httpx.ConnectError):
        raise SourceError(f"{display_name} did not open. {STREAM_ADVICE}") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError):
        return None  # FFmpeg accepts URLs and responses that break the standard
    finally:
        if capture is None:
            client.close()
    return capture


def _probe_with_retries(client: httpx.Client, url: str, display_name: str) -> HttpCapture | None:
    """Retry a dropped connection, a truncated body or a server error.

    Otherwise one failed request would leave a snapshot URL to FFmpeg, whose one frame would end the input.
    """
    for _ in range(_PROBE_ATTEMPT_COUNT - 1):
        with suppress(httpx.RemoteProtocolError, httpx.ReadError, _ServerError):
            return _probe_camera(client, url, display_name)
        time.sleep(1 / _SNAPSHOT_FPS)
    return _probe_camera(client, url, display_name)


def _probe_camera(client: httpx.Client, url: str, display_name: str) -> HttpCapture | None:
    parts = urlsplit(url)
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    response = _send_request(client, address)
    if response.status_code == httpx.codes.UNAUTHORIZED and parts.username is not None:
        response.close()
        uses_digest = "digest" in response.headers.get("WWW-Authenticate", "").lower()
        scheme = httpx.DigestAuth if uses_digest else httpx.BasicAuth
        client.auth = scheme(unquote(parts.username), unquote(parts.password or ""))
        response = _send_request(client, address)
    if response.is_error:
        response.close()
        error_type = _ServerError if response.is_server_error else SourceError
        raise error_type(f"{display_name} did not open: HTTP status {response.status_code}. {STREAM_ADVICE}")
    content_type = response.headers.get("Content-Type", "").lower()
    if content_type.startswith("multipart/"):
        return HttpCapture(client, split_jpegs(response.iter_bytes()), _NOMINAL_STREAM_FPS, display_name)
    first_image = _read_snapshot(response)
    if first_image or (first_image is not None and content_type.startswith(("image/jpeg", "image/png"))):
        return HttpCapture(client, _poll_snapshots(client, address, first_image), _SNAPSHOT_FPS, display_name)
    return None


def _send_request(client: httpx.Client, address: str) -> httpx.Response:
    return client.send(client.build_request("GET", address, headers={"Cache-Control": "no-cache"}), stream=True)


def _read_snapshot(response: httpx.Response) -> bytes | None:
    """Return the body if it is one image, None if it is a stream of images, and b"" if it is anything else."""
    body = bytearray()
    with closing(response):
        for chunk in response.iter_bytes(4096):
            body += chunk
            if b"--" in body[:4] or b"\xff\xd9" + START_OF_IMAGE in body[-len(chunk) - 4 :]:
                # A JPEG may append preview images (MPF), so only the content type tells it from a stream.
                is_image_type = response.headers.get("Content-Type", "").lower().startswith("image/")
                if not (is_image_type and "Content-Length" in response.headers):
                    return None
            if not body.startswith((START_OF_IMAGE, _PNG_SIGNATURE)) or len(body) > MAX_IMAGE_BYTES:
                return b""
    return bytes(body)


def _poll_snapshots(client: httpx.Client, address: str, first_image: bytes) -> Iterator[bytes]:
    """Yield one image per request, and b"" for a request that fails."""
    encoded_image, request_time = first_image, time.monotonic()
    while True:
        yield encoded_image
        time.sleep(max(0.0, request_time + 1 / _SNAPSHOT_FPS - time.monotonic()))
        encoded_image, request_time = b"", time.monotonic()
        with suppress(httpx.HTTPError):
            response = _send_request(client, address)
            body = _read_snapshot(response)
            encoded_image = body if body and response.is_success else b""
