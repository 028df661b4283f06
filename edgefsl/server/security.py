"""Middleware that checks each request's Host, Origin, token and body size, and sets the security headers."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgefsl.server.refusal_page import STYLE_SOURCE, render_refusal_page

MAX_IMAGE_BYTES = 100_000_000  # a 200-megapixel JPEG can exceed 50 MB
MAX_JSON_BYTES = 100_000
_UPLOAD_PATH = re.compile(r"/api/(photos|match|detect|batches/\d+/photos)")
_COOKIE_MAX_AGE_SECONDS = 365 * 86_400
_SECURITY_HEADERS = {
    "Content-Security-Policy": f"default-src 'self'; style-src 'self' {STYLE_SOURCE}; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",  # prevents another origin from embedding frames in an <img>
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class SecurityMiddleware:
    """Accepts loopback hosts and `allowed_hosts`; with a `token`, also any IP address and this machine's host name."""

    def __init__(self, app: ASGIApp, token: str | None, allowed_hosts: Collection[str]) -> None:
        self._app, self._token = app, token
        machine_names = [socket.gethostname(), f"{socket.gethostname()}.local"] if token else []
        self._allowed_names = {name.lower() for name in ("localhost", *machine_names, *allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        cookie_name = f"edgefsl-{scope['server'][1]}"  # browsers share a host's cookies between its ports
        max_bytes = MAX_IMAGE_BYTES if _UPLOAD_PATH.fullmatch(scope["path"]) else MAX_JSON_BYTES
        size_error = HTTPException(413, f"the request is over the limit of {max_bytes / 1e6:g} MB. Send a smaller one.")
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > max_bytes:
                raise size_error
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                if scope["path"] == "/" and self._is_valid_token(request.query_params.get("token")):
                    secure = "; Secure" if scope["scheme"] == "https" else ""
                    attributes = f"Max-Age={_COOKIE_MAX_AGE_SECONDS}; Path=/; HttpOnly; SameSite=Strict{secure}"
                    headers.append("Set-Cookie", f"{cookie_name}={self._token}; {attributes}")
            await send(message)

        error = self._check_request(request, cookie_name)
        if not error and int(request.headers.get("content-length", 0)) > max_bytes:
            error = size_error
        if error:
            await _render_refusal(request, error)(scope, receive, send_with_headers)
        else:
            await self._app(scope, receive_within_limit, send_with_headers)

    def _check_request(self, request: HTTPConnection, cookie_name: str) -> HTTPException | None:
        """Return the error with which to reject `request`, or None to accept it."""
        headers, path = request.headers, request.scope["path"]
        host = headers.get("host", "").lower()
        if not self._is_allowed_host(host):  # prevents DNS rebinding
            return HTTPException(403, "this host name is not allowed. Add it to allowed_hosts, under [console].")
        is_cross_origin = headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}")
        is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        is_navigation = path == "/" and headers.get("sec-fetch-dest") == "document"
        if is_cross_origin or (is_cross_site and not is_navigation):
            return HTTPException(403, "cross-origin requests are not allowed.")
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        bearer_token = credentials if scheme.lower() == "bearer" else None
        tokens = request.cookies.get(cookie_name), request.query_params.get("token"), bearer_token
        if self._token and path != "/healthz" and not any(map(self._is_valid_token, tokens)):
            advice = "Open the URL that `edgefsl serve` printed, or send the header Authorization: Bearer TOKEN."
            return HTTPException(401, f"the token is missing or invalid. {advice}", {"WWW-Authenticate": "Bearer"})
        return None

    def _is_valid_token(self, token: str | None) -> bool:
        if not (token and self._token):
            return False
        return hmac.compare_digest(token.encode(errors="replace"), self._token.encode())

    def _is_allowed_host(self, host: str) -> bool:
        with suppress(ValueError):  # malformed, or neither an allowed name nor an IP address
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._allowed_names or ipaddress.ip_address(name).is_loopback or bool(self._token)
        return False


def _render_refusal(request: HTTPConnection, error: HTTPException) -> Response:
    """Return a page for a browser that opens the console, and JSON for any other request."""
    if request.scope["path"] == "/" and "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(render_refusal_page(error.status_code, error.detail), error.status_code, error.headers)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
