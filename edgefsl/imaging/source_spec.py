"""Classifying the text that specifies a source, without opening it."""

import functools
import hashlib
import os
import re

from edgefsl.errors import InputError
from edgefsl.imaging.camera_mode import CameraMode
from edgefsl.imaging.gstreamer import CSI_PIXEL_FORMAT
from edgefsl.imaging.redaction import redact_credentials

_URL = r"[A-Za-z][\w+.-]*://"
_SOURCE_ID = re.compile(rf"camera \d+|(pipeline|{_URL}[^/?#@]*)#[0-9a-f]{{8}}")
_CREDENTIAL_NAME = (
    r"(?i)(?<![a-z])(?:user(?:name)?|usr|login(?:use|pas)?|pass(?:word|wd|phrase)?|pwd?|token|auth|api_?key|secret)="
)
# Some recorders separate the parameters in a path with underscores: /user=admin_password=x_channel=1.
_PATH_CREDENTIAL = re.compile(rf"{_CREDENTIAL_NAME}.*?(?=[&;/]|_[a-z]+=|$)")
_QUERY_CREDENTIAL = re.compile(rf"{_CREDENTIAL_NAME}.*?(?=&|;[a-z]+=|$)")


def is_file(spec: str) -> bool:
    return os.path.isfile(spec)  # noqa: PTH113  (Path.is_file raises on a long pipeline)


def parse_camera_index(spec: str) -> int | None:
    """Return N for `N`, `/dev/videoN` or a symbolic link to it in /dev."""
    match = re.fullmatch(r"(?:/dev/video)?(\d{1,4})", os.path.realpath(spec) if spec.startswith("/dev/") else spec)
    return int(match[1]) if match else None


def parse_csi_sensor_id(spec: str) -> int | None:
    match = re.fullmatch(r"csi://(\d{1,4})", spec)
    return int(match[1]) if match else None


def is_local_camera(spec: str) -> bool:
    """Return whether `spec` has a selectable mode. A link in /dev/v4l counts while its camera is unplugged."""
    return parse_camera_index(spec) is not None or parse_csi_sensor_id(spec) is not None or spec.startswith("/dev/v4l/")


def validate_mode(spec: str, mode: CameraMode | None) -> None:
    """Raise InputError if `mode` cannot apply to the source `spec`."""
    if mode is None:
        return
    if not is_local_camera(spec):
        raise InputError(
            "resolution, fps and pixel format apply only to a camera number, /dev/videoN or csi://N, "
            "not to a file, a URL or a pipeline. Remove them; set a stream's mode on its camera, "
            "and a pipeline's in its caps."
        )
    if parse_csi_sensor_id(spec) is not None and mode.pixel_format not in (None, CSI_PIXEL_FORMAT):
        raise InputError(
            f"expected pixel format {CSI_PIXEL_FORMAT} for {spec}, got {mode.pixel_format}. "
            "A CSI camera has no other: remove the pixel format."
        )


def get_source_id(spec: int | str | os.PathLike[str]) -> str:
    """Return a stable identifier of the source `spec` that is safe to store and show. An identifier maps to itself.

    It is `camera N`, `csi://N`, a link in /dev/v4l, a file's absolute path, `scheme://host:port#DIGEST` or
    `pipeline#DIGEST`. DIGEST covers paths and queries, which select a recorder's channel, without their credentials.
    """
    if isinstance(spec, int):
        return f"camera {spec}"
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"expected a source to be a camera index, a URL or a path, got {type(spec).__name__}.")
    text = os.fspath(spec)
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):  # the other surrogates stand for a file name's bytes
        raise InputError("the source has a NUL character, or is not valid Unicode. Check its spelling.")
    if not is_file(text):
        # A link in /dev/v4l identifies a device whose index can change between boots.
        if _SOURCE_ID.fullmatch(text) or text.startswith("/dev/v4l/") or parse_csi_sensor_id(text) is not None:
            return text
        if (camera_index := parse_camera_index(text)) is not None:
            return f"camera {camera_index}"
        if re.match(_URL, text) and not text.startswith("file://"):
            url = _strip_credentials(text)
            address = redact_credentials(text if "@" in url else url)  # a remaining @ may end a password
            return f"{address}#{_compute_digest(url)}"
        if "!" in text and not text.startswith(("/", "file://")):
            urls = [_strip_credentials(url) for url in re.findall(rf"""{_URL}[^\s"']+""", text)]
            elements = redact_credentials(re.sub(rf"""{_URL}[^\s"']+""", "URL", text)).split()
            return f"pipeline#{_compute_digest(' '.join(elements + urls))}"
    path = os.path.realpath(text.removeprefix("file://"))
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in path)


def _strip_credentials(url: str) -> str:
    """Remove the user info and the credential parameters from `url`, and convert its scheme and host to lower case."""
    scheme, _, remainder = url.partition("://")
    # Unless the text starts with host[:port], it starts with user info, whose password may hold / ? # or @.
    if not re.match(r"(\[[^]]*\]|[^/?#@:]*)(:\d+)?([/?#]|$)", remainder):
        remainder = re.sub(r"^[^@]*@(?:[^@/?]*@)*", "", remainder)
    address, _, query = remainder.partition("?")
    authority, _, path = address.partition("/")
    path, query = _PATH_CREDENTIAL.sub("", path), _QUERY_CREDENTIAL.sub("", query)
    return f"{scheme.lower()}://{authority.lower()}/{path}?{query}"


@functools.lru_cache(maxsize=256)
def _compute_digest(text: str) -> str:
    """Return 8 hexadecimal digits. The hash is slow and short, because `text` may still hold an unlabeled token."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(text), b"edgefsl source id", 50_000, dklen=4).hex()
