"""The access token's file."""

import os
import re
import secrets
from pathlib import Path

from edgefsl.errors import InputError
from edgefsl.filesystem import write_atomically


def load_token(path: Path) -> str:
    """Return the token in `path`, generating one if the file is missing. Set the file's mode to 0600."""
    if not path.exists():
        with write_atomically(path) as temporary_path:
            temporary_path.touch(0o600)
            temporary_path.write_text(secrets.token_urlsafe(24) + "\n")
    token = path.read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"[A-Za-z0-9_-]{20,200}", token):
        raise InputError(f"{path} must contain 20 to 200 letters, digits, - or _. Delete it to generate a new token.")
    if os.name == "posix" and path.stat().st_mode & 0o077:
        path.chmod(0o600)
    return token
