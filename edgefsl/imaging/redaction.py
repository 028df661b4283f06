"""Removing credentials from a source before it is shown or stored. A URL's path and query may hold them too."""

import re

_SCHEME = r"[A-Za-z][\w+.-]*://"
_QUOTED_VALUE = r""""(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?"""
_PROPERTY = re.compile(rf"([\w-]+)(\s*=\s*)((?:{_QUOTED_VALUE}|\\.|\S)+)")
_SECRET_PROPERTY_NAME = re.compile(r"user|pass|-pw|pwd|token|secret|key$|auth|cookie|header|streamid|proxy", re.I)
_HOST_AND_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]*)(:\d{1,5})?")


def redact_credentials(spec: str) -> str:
    """Reduce a URL to scheme, host and port. In a GStreamer pipeline, also mask the values of credential properties."""
    if re.match(_SCHEME, spec):
        return _redact_url(spec)
    masked = _PROPERTY.sub(_redact_property, spec) if "!" in spec or "://" in spec else spec
    return re.sub(rf"{_SCHEME}\S+", lambda match: _redact_url(match[0]), masked)


def _redact_property(match: re.Match[str]) -> str:
    name, separator, value = match.groups()
    if _SECRET_PROPERTY_NAME.search(name):
        return f"{name}{separator}***"
    url = re.search(f"{_SCHEME}.*", value.strip("\"'"), re.DOTALL)
    return f"{name}{separator}{_redact_url(url[0])}" if url else match[0]


def _redact_url(url: str) -> str:
    scheme, _, remainder = url.partition("://")
    if scheme == "file":
        return url
    authority = re.split(r"[/?#]", remainder, maxsplit=1)[0]
    address = _HOST_AND_PORT.fullmatch(authority.rpartition("@")[2])
    # A later @ may end a password with an unescaped / ? or #, whose beginning then parses as the host.
    is_ambiguous = "@" in remainder[len(authority) :] and ":" in authority
    if address is None or (is_ambiguous and not re.fullmatch(r"\d+(\.\d+){3}|\[.*|localhost", address[1])):
        return f"{scheme}://***"
    return f"{scheme}://{address[0]}"
